"""The stated limits of the data path. Past each, a request gets a `LimitExceededError`."""

MAX_RANK = 64
"""Axes of a tensor. This is NumPy's own limit."""

MAX_OPERANDS = 65_536
"""Operands of one op, and results of one op."""

MAX_ATTRIBUTE_BYTES = 4 << 20
"""The attributes of one op, as a client sends them. With this, every batch fits in a message."""

MAX_MESSAGE_BYTES = 64 << 20
"""One gRPC message, such as a batch of ops. Tensors are not bound by it: they go in chunks."""

MAX_TEMPLATES = 65_536
"""Distinct ops, with their attributes, that one session may have defined on a worker at once."""

MAX_SESSIONS = 256
"""Sessions on one worker, unless `--max-sessions` says otherwise."""

MAX_QUEUED_BYTES = 256 << 20
"""Batches that one session has sent and a worker has not run. Clients stay far below it."""

MAX_GRAPH_NODES = 100_000
"""Nodes of one function, those in its branches and loops included."""

MAX_GRAPH_DEPTH = 16
"""Branches and loops inside one another."""

MAX_FUNCTION_BYTES = 16 << 20
"""A function as it is sent to a worker. Its captured tensors are not part of that."""
