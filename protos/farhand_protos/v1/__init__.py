"""Version 1 of the wire protocol, protobuf package `farhand.v1`."""
