"""Tensors on the wire: in messages, in chunks and on the bulk lane."""
