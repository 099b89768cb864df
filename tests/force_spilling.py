"""A plugin with which a worker spills all that it can before each large op."""

from farhand_server.hardware.memory import Memory

_reserved = Memory.reserved


def reserved(memory, *args):
    memory.spill()
    return _reserved(memory, *args)


Memory.reserved = reserved
