"""Building a function step by step, and the table of functions by name."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Self

from farhand._array.creation import asarray
from farhand._functions.graph_function import GraphFunction
from farhand._functions.probes import standing_alone
from farhand._functions.signatures import identifier
from farhand._functions.tracer import Tracer
from farhand._runtime.scope import Block, Scope
from farhand._tensor.tensor import Tensor
from farhand_core import errors
from farhand_core.graphs import checks, encoding
from farhand_core.mutexes import Lock
from farhand_core.specs import TensorSpec


class FunctionBuilder(Block):
    """Records the ops of its `with` blocks, until `finalize` makes a function of them.

    >>> with FunctionBuilder("double") as builder:
    ...     x = builder.add_parameter(farhand.TensorSpec((None,), farhand.float64), "x")
    ...     y = x + x
    >>> builder.finalize(y)([1.0, 2.0])[0].tolist()
    [2.0, 4.0]
    """

    def __init__(self, name: str) -> None:
        self._tracer = Tracer(checks.check_name(name))

    def add_parameter(self, spec: TensorSpec, name: str = "x") -> Tensor:
        """Returns a tensor that stands for the next argument. Its name is made plain and unique."""
        self._check_open()
        if not isinstance(spec, TensorSpec):
            raise errors.InvalidTypeError(f"add_parameter: needs a TensorSpec, not {spec!r}")
        plain = re.sub(r"^_+(?=[a-z])", "", identifier(name).lower())
        return Tensor(self._tracer.add_argument(spec, f"x{plain}" if plain[0] == "_" else plain))

    def finalize(self, *outputs: Any) -> GraphFunction:
        """Returns the function that gives `outputs`. The builder and its tensors are then spent."""
        self._check_open()
        with self._tracer.active():
            handles = [asarray(output).handle for output in outputs]
        function = GraphFunction._of(self._tracer.definition(handles, {}))
        self._tracer.close()
        return standing_alone(function)

    def __enter__(self) -> Self:
        self._check_open()
        super().__enter__()
        return self

    def _begin(self, scope: Scope) -> None:
        self._tracer.take_over(scope)

    def _check_open(self) -> None:
        if self._tracer.has_ended:
            raise errors.FailedPreconditionError(f"{self._tracer.name} has been finalized")


@dataclass
class _Entry:
    function: GraphFunction
    count: int = 0


_entries: dict[str, _Entry] = {}
_lock = Lock()


def register(function: GraphFunction) -> None:
    """Makes a function callable by its name. A worker is sent it when it first has to run it.

    The same function can be registered again, and must then be removed as often.
    """
    if not isinstance(function, GraphFunction):
        raise errors.InvalidTypeError(
            f"register: needs a GraphFunction, not a {type(function).__name__}; "
            "a traced function gives one with .trace(...)"
        )
    with _lock:
        entry = _entries.setdefault(function.name, _Entry(function))
        if not _is_same(entry.function, function):
            raise errors.AlreadyExistsError(
                f"a different function is registered as {function.name!r}"
            )
        entry.count += 1


def registered() -> list[str]:
    """Returns the names of the registered functions, sorted."""
    return sorted(_entries)


def call(name: str, /, *arguments: Any) -> tuple[Tensor, ...]:
    """Calls a registered function."""
    return _find(name).function(*arguments)


def remove(name: str) -> None:
    """Undoes one `register`. The last time, the workers drop the function too."""
    with _lock:
        entry = _find(name)
        entry.count -= 1
        if not entry.count:
            del _entries[name]
            entry.function._ready.clear()


def _find(name: str) -> _Entry:
    if (entry := _entries.get(name)) is None:
        raise errors.NotFoundError(f"no function named {name!r} is registered")
    return entry


def _is_same(first: GraphFunction, second: GraphFunction) -> bool:
    return first is second or (
        (first._captures, first._settings, first._streams)
        == (second._captures, second._settings, second._streams)
        and encoding.encode(first.graph) == encoding.encode(second.graph)
    )
