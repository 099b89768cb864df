"""Formats that a library of their own reads and writes. Each is imported at its first use."""
