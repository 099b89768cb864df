"""Connections between processes: addresses, tokens, TLS and gRPC."""
