"""The ops, one module to a family. Importing this package registers them all."""

from farhand_core.ops import copies, elementwise, views

__all__ = ["copies", "elementwise", "views"]
