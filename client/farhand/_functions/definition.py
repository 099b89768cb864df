"""A graph, and what each of its parameters stands for."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from farhand._runtime.device import Device, TensorHandle
from farhand._runtime.tracing import Tunable
from farhand._tensor.variable import variable_of
from farhand_core.graphs.ir import Graph, Value

if TYPE_CHECKING:
    from farhand._array.streams import Source


class Setting(NamedTuple):
    """A number, such as a learning rate, that each call reads anew."""

    owner: Tunable
    name: str


class Draw(NamedTuple):
    """The parameters for the position of one random draw."""

    stream: Source
    key: Value
    number: Value


@dataclass(frozen=True, eq=False)
class Definition:
    """The graph takes the arguments, the captures, the settings and then the draws.

    Attributes:
        devices: Those that nodes name, as far as they are known.
        passes: The user's choices.
        sources: For each source of a gradient, the parameters that it comes from.
        watched: The parameters that a tape or an accumulator inside follows as they are.
        hides_ops: Whether some ops are hidden from those, in a way that would fool any other.
    """

    graph: Graph
    captures: Mapping[Value, TensorHandle] = field(default_factory=dict)
    settings: Mapping[Value, Setting] = field(default_factory=dict)
    draws: Sequence[Draw] = ()
    devices: Mapping[str, Device] = field(default_factory=dict)
    passes: Mapping[str, bool] = field(default_factory=dict)
    sources: Sequence[Collection[Value]] = ()
    watched: Collection[Value] = ()
    hides_ops: bool = False

    @property
    def arguments(self) -> tuple[Value, ...]:
        supplied = len(self.captures) + len(self.settings) + 2 * len(self.draws)
        return self.graph.parameters[: len(self.graph.parameters) - supplied]


def state_key(cell: Hashable) -> Hashable:
    """Returns the same for all cells of one variable. A shared one may have several."""
    variable = variable_of(cell)
    if variable is None or variable.shared_name is None:
        return cell
    return str(variable.device), variable.shared_name
