"""The session's say in a download that the program has not asked for by name."""

from __future__ import annotations

import collections
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from farhand._base.callers import callers
from farhand_core.errors import FetchWarning, InvalidArgumentError, OutOfMemoryError
from farhand_core.memory.sizes import format_size

QUIET_BYTES = 16 << 20

_PLOTTING = ("matplotlib.", "xarray.plot.")

_warned = weakref.WeakKeyDictionary[Any, set[tuple[str, int]]]()  # the lines, for each session


def admit(tensors: Iterable[Any], name: str) -> None:
    """Warns or raises before the function `name` fetches `tensors`. A lone number may pass."""
    sizes: collections.Counter[Any] = collections.Counter()
    for tensor in tensors:
        if (session := tensor.device._owner) is not None and tensor.ndim and tensor._spec.known:
            sizes[session] += tensor.nbytes
    for session, nbytes in sizes.items():
        _admit(session, session.fetch_policy, nbytes, name)


def admit_to_numpy(tensor: Any) -> None:
    """The same for `to_numpy`, which users call, and libraries too."""
    session = tensor.device._owner
    if session is None or (tensor.nbytes <= QUIET_BYTES and session.fetch_policy != "explicit"):
        return
    functions = callers().functions
    if any(name.startswith(_PLOTTING) for name in functions):  # to draw values is to ask for them
        policy = "silent" if session.fetch_policy == "silent" else "warn"
        _admit(session, policy, tensor.nbytes, "to_numpy")
    elif functions and not functions[0].endswith((".to_numpy", ".as_numpy")):
        admit([tensor], "to_numpy")


def _admit(session: Any, policy: str, nbytes: int, name: str) -> None:
    if nbytes <= QUIET_BYTES and policy != "explicit":
        return
    line, level, functions = callers()
    name = f"{functions[0]}, through {name}," if functions else name
    text = f"{name} needs {format_size(nbytes)} of tensors in this process"
    advice = "Use a function that runs on the device, or fetch on purpose with .numpy()"
    if policy == "explicit":
        raise InvalidArgumentError(f"{text}, and fetch_policy is 'explicit'. {advice}")
    if nbytes > (room := free_memory()):
        raise OutOfMemoryError(f"{text}, which has room for {format_size(room)}")
    if policy == "warn" and line not in (warned := _warned.setdefault(session, set())):
        warnings.warn(f"{text}, so they are fetched. {advice}", FetchWarning, stacklevel=level)
        warned.add(line)


def free_memory() -> int:
    """Returns what this process may still take, of the machine's memory and of its cgroups'."""
    import psutil

    from farhand_server.hardware.machine import cgroup_limits

    used = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(x - used for x in cgroup_limits())]))
