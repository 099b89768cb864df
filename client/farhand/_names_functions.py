"""The public names of traced functions."""

from farhand import graphs
from farhand._functions.flow import cond, while_loop
from farhand._functions.function import function
from farhand_core.graphs.optimizer import register_optimizer

__all__ = ["cond", "function", "graphs", "register_optimizer", "while_loop"]
