"""The public names for seeing where time goes."""

from farhand._profiling import profile

__all__ = ["profile"]
