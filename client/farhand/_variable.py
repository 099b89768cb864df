"""The name by which variables that 0.1.0 pickled find their class."""

from farhand._tensor.variable import Variable

__all__ = ["Variable"]
