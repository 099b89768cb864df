"""The public names for files, checkpoints and scheduling."""

from farhand import io
from farhand._files.checkpoint import Checkpoint
from farhand._scheduling.scheduler import Scheduler

__all__ = ["Checkpoint", "Scheduler", "io"]
