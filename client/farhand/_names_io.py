"""The public names for files, checkpoints and scheduling."""

from farhand import io
from farhand._files.checkpoint import Checkpoint

__all__ = ["Checkpoint", "io"]
