"""A plugin with which a worker runs every op by itself."""

from farhand_server.execution.backlog import Backlog

Backlog.open_at = lambda backlog, operands: None
