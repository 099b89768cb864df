"""The public names for neural networks, random numbers and custom ops."""

from farhand import nn, random
from farhand._custom_ops import register_op

__all__ = ["nn", "random", "register_op"]
