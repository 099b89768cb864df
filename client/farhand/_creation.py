"""The name by which tensors that 0.1.0 pickled find their constructor."""

from farhand._array.creation import asarray

__all__ = ["asarray"]
