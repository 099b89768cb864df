"""Tracing Python functions into graphs, and calling those."""
