"""How many bytes of work and tensors this process has moved.

Any thread may count without a lock: CPython never switches threads within `+=` on two ints.
"""

import collections

sent = 0
received = 0

to_peers = 0
"""Of tensors alone, and each byte once. So is `to_clients`."""

to_clients = 0
messages_to_peers = 0

from_peers = collections.defaultdict[str, int](int)
"""Of tensors alone, by the task that they came from. A sender is not told who reads from it."""


def count_sent(nbytes: int) -> None:
    global sent
    sent += nbytes


def count_received(nbytes: int) -> None:
    global received
    received += nbytes
