"""The order of the passes, which of them are on, and the plugins that run among them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from farhand_core.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    InvalidTypeError,
    NotFoundError,
    translate,
)
from farhand_core.graphs import checks, fusion, ir, passes
from farhand_core.graphs.ir import Graph, Node
from farhand_core.mutexes import RLock

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

OPTIMIZER_API_VERSION = (1, 0, 0)
"""The major number changes when a plugin could break, the minor when there is more to use."""

ENTRY_POINT_GROUP = "farhand.optimizers"

Pass: TypeAlias = Callable[[Graph], Graph]
Setting: TypeAlias = Literal["default", "on", "off"]

_SIMPLIFYING: dict[str, Pass] = {
    "constant_folding": passes.fold_constants,
    "algebra": passes.simplify_algebra,
    "common_subexpressions": passes.merge_common_subexpressions,
    "dead_code": passes.remove_dead_code,
}
_FINISHING: dict[str, Pass] = {
    "fusion": fusion.fuse_elementwise,
    "buffer_reuse": passes.reuse_buffers,
}
PASSES = (*_SIMPLIFYING, *_FINISHING)
"""The names of the built-in passes, in the order in which they run."""


@dataclass(frozen=True)
class _Plugin:
    name: str
    optimize: Pass
    settings: Mapping[str, Setting]


_plugins: dict[str, _Plugin] = {}  # by device type
_loading = RLock()


def register_optimizer(
    name: str,
    optimize: Pass,
    *,
    api_version: tuple[int, int, int],
    device_type: str = "CPU",
    passes: Mapping[str, Setting] | None = None,
) -> None:
    """Adds a graph pass for traced functions. For training, see `farhand.optim` instead.

    It applies to the functions, and parts of them, that first run after this call.

    Args:
        optimize: Takes a `Graph` and returns one with the same parameters, outputs and effects.
        api_version: The `farhand.graphs.OPTIMIZER_API_VERSION` that the plugin was written for.
        device_type: Such as "CPU" or "GPU". Each type has at most one plugin.
        passes: "on", "off" or "default" for any of `farhand.graphs.PASSES`.
    """
    if not isinstance(name, str) or not name:
        raise InvalidArgumentError(f"an optimiser needs a name, not {name!r}")
    _check_version(name, api_version)
    if not callable(optimize):
        raise InvalidTypeError(f"the optimiser {name!r} needs a function, not {optimize!r}")
    if not isinstance(device_type, str) or not device_type.isidentifier():
        raise InvalidArgumentError(
            f"the optimiser {name!r} needs a device type such as 'CPU', not {device_type!r}"
        )
    settings = dict(passes or {})
    check_pass_names(settings)
    if wrong := [value for value in settings.values() if value not in get_args(Setting)]:
        raise InvalidArgumentError(f"a pass is 'on', 'off' or 'default', not {wrong[0]!r}")
    plugin = _Plugin(name, optimize, settings)
    if (other := _plugins.setdefault(device_type.upper(), plugin)) is not plugin:
        raise AlreadyExistsError(
            f"can't register the optimiser {name!r}: {device_type.upper()} has one already, "
            f"{other.name!r}. Remove that with farhand.unregister_optimizer"
        )


def unregister_optimizer(name: str) -> None:
    """Removes a graph pass, for every device type that has one of this name."""
    kinds = [kind for kind, plugin in _plugins.items() if plugin.name == name]
    if not kinds:
        raise NotFoundError(f"no optimiser named {name!r} is registered")
    for kind in kinds:
        del _plugins[kind]


def check_pass_names(names: Collection[str]) -> None:
    if unknown := [name for name in names if name not in PASSES]:
        raise InvalidArgumentError(f"there is no pass {unknown[0]!r}; the passes are {PASSES}")


class Optimizer:
    """The passes and plugins for one function on devices of some types.

    A pass runs unless the user, or the plugin of any of those types, turns it off.
    """

    def __init__(self, device_types: Collection[str], choices: Mapping[str, bool]) -> None:
        with _loading:
            _load_entry_points()
        self._plugins = {kind: _plugins[kind] for kind in device_types if kind in _plugins}
        self._enabled = {name for name in PASSES if self._is_on(name) and choices.get(name, True)}

    def simplify(self, graph: Graph) -> Graph:
        """Runs the passes that suit any device, and a graph that spans several."""
        return self._run(_SIMPLIFYING, _throughout(graph, _without_custom_gradients))

    def finish(self, graph: Graph, device_type: str) -> Graph:
        """Runs the plugin, and then the last passes, on a graph for one device."""
        if plugin := self._plugins.get(device_type):
            graph = self._run(_SIMPLIFYING, _throughout(graph, functools.partial(_apply, plugin)))
        return self._run(_FINISHING, graph)

    def _run(self, stage: Mapping[str, Pass], graph: Graph) -> Graph:
        for name, run in stage.items():
            if name in self._enabled:
                graph = _throughout(graph, run)
        return graph

    def _is_on(self, name: str) -> bool:
        wishes = {plugin.settings.get(name): plugin.name for plugin in self._plugins.values()}
        if "on" in wishes and "off" in wishes:
            warnings.warn(
                f"the optimiser {wishes['on']!r} wants the pass {name!r} on, "
                f"but {wishes['off']!r} turns it off",
                stacklevel=2,
            )
        return "off" not in wishes


def _throughout(graph: Graph, run: Pass) -> Graph:
    """Runs a pass on each branch and loop body, and then on the graph itself."""

    def visited(node: Node) -> Node:
        if node.op not in (ir.COND, ir.WHILE_LOOP):
            return node
        return node.replace(bodies=tuple(_throughout(body, run) for body in node.bodies))

    return run(graph.with_nodes(map(visited, graph.nodes)))


def _without_custom_gradients(graph: Graph) -> Graph:
    return graph.with_nodes(node for node in graph.nodes if node.op != ir.CUSTOM_GRADIENT)


def _apply(plugin: _Plugin, graph: Graph) -> Graph:
    try:
        result = plugin.optimize(graph)
    except Exception as error:
        raise translate(error, f"the optimiser {plugin.name!r} failed on {graph.name!r}") from error
    try:
        _check_replacement(graph, result)
    except Exception as error:
        raise InvalidArgumentError(
            f"the optimiser {plugin.name!r} returned an invalid graph: {error}"
        ) from None
    return result


def _check_replacement(old: Graph, new: Graph) -> None:
    if not isinstance(new, Graph):
        raise InvalidTypeError(f"it is a {type(new).__name__}, not a Graph")
    checks.check(new)
    for part, describe in _KEPT.items():
        if describe(old) != describe(new):
            raise InvalidArgumentError(f"its {part} are {describe(new)}, not {describe(old)}")


_KEPT: dict[str, Callable[[Graph], list[object]]] = {
    "parameters": lambda graph: [(value.spec, value.is_variable) for value in graph.parameters],
    "outputs": lambda graph: [value.spec for value in graph.outputs],
    "effects": lambda graph: [node.op for node in graph.nodes if node.has_effects],
}


def _check_version(name: str, version: tuple[int, int, int]) -> None:
    if not isinstance(version, tuple) or [type(number) for number in version] != [int] * 3:
        raise InvalidTypeError(f"api_version is (major, minor, patch), not {version!r}")
    if version[0] != OPTIMIZER_API_VERSION[0] or version[1] > OPTIMIZER_API_VERSION[1]:
        theirs, ours = (".".join(map(str, v)) for v in (version, OPTIMIZER_API_VERSION))
        raise FailedPreconditionError(
            f"the optimiser {name!r} is for version {theirs} of the plugin API, but this is "
            f"version {ours}. The major versions must agree, and its minor one can't be newer"
        )


_loaded: set[str] = set()


def _load_entry_points() -> None:
    """Calls each entry point once. One that fails is tried, and reported, every time."""
    for entry in _entry_points():
        if entry.value not in _loaded:
            try:
                entry.load()()
            except Exception as error:
                raise FailedPreconditionError(
                    f"the optimiser {entry.name!r} (the entry point {entry.value}) failed to "
                    f"load: {type(error).__name__}: {error}"
                ) from error
            _loaded.add(entry.value)


@functools.cache
def _entry_points() -> list[EntryPoint]:
    from importlib import metadata  # slow to import

    return list(metadata.entry_points(group=ENTRY_POINT_GROUP))
