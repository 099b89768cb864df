"""What a checkpoint holds: variables by name, their optimiser's state, and random streams."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from farhand import random
from farhand._array import streams
from farhand._base.trees import fold, is_container, is_sequence, keys_of
from farhand._cluster import launch
from farhand._cluster.session import Session
from farhand._runtime import scope
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable
from farhand.optim import _Optimizer
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.files.manifests import Entry, Stream

_MAX_NAME_LENGTH = 65_536


class Item(NamedTuple):
    """A variable in a checkpoint, or a tensor that is restored in place.

    Attributes:
        position: Its name, with the fields of named tuples as numbers.
        identity: The same for all names of one variable.
        is_implied: Whether it holds zeros where the checkpoint that is restored lacks it.
    """

    name: str
    position: str
    variable: Tensor
    identity: Hashable
    is_implied: bool = False

    def stored_name(self, entry: Entry) -> str:
        """Returns what a checkpoint calls it. One of version 1, or of a list, has no fields."""
        is_numbered = self.name not in entry.variables and self.position in entry.variables
        return self.position if is_numbered else self.name

    def read(self) -> Tensor:
        return Tensor(self.variable.handle)

    def assign(self, value: Tensor | int) -> None:
        if isinstance(self.variable, Variable):
            self.variable.assign(value)
        else:
            self.variable[...] = value


def listed(tree: Any) -> list[Item]:
    """Returns the variables and tensors that nested dicts, lists and tuples hold now."""
    return _distinct([_item(*x) for x in _leaves(tree) if not isinstance(x[2], random.Generator)])


def generators(tree: Any) -> dict[str, random.Generator]:
    found = [
        ("/".join(names), x) for names, _, x in _leaves(tree) if isinstance(x, random.Generator)
    ]
    by_name = dict(found)
    for name, generator in found:
        if by_name[name] is not generator:
            raise InvalidArgumentError(f"two generators of the checkpoint are both named {name!r}")
    return by_name


def to_save(model: list[Item], optimizer: _Optimizer | None) -> list[Item]:
    if optimizer is None:
        return model
    slots = [slot for item in model for slot in _slots(item, optimizer)]
    return _distinct([*model, *slots, *_settings(optimizer)])


def to_restore(model: list[Item], optimizer: _Optimizer | None, entry: Entry) -> list[Item]:
    """Like `to_save`, but the optimiser's settings may not be what they were when it saved."""
    if optimizer is None:
        return model
    others = entry.variables.keys() - {item.stored_name(entry) for item in model}
    owners = {name.rpartition(":")[0] for name in others}
    is_alike = entry.optimizer == kind(optimizer)
    slots = []
    for item in model:
        has_state = item.stored_name(entry) in owners
        for slot in _slots(item, optimizer, even_unused=has_state and is_alike):
            slots.append(slot._replace(is_implied=is_alike and not has_state))
    settings = [item for item in _settings(optimizer) if item.name in entry.variables]
    return _distinct([*model, *slots, *settings])


def is_whole(entry: Entry, items: list[Item]) -> bool:
    """Tells whether the items are all of a checkpoint, but for its optimiser's settings."""
    others = entry.variables.keys() - {item.stored_name(entry) for item in items}
    return all(name.startswith(":") for name in others)


def kind(optimizer: _Optimizer | None) -> str | None:
    return None if optimizer is None else type(optimizer).__name__


def changed_numbers(optimizer: _Optimizer | None) -> dict[str, tuple[float, float]]:
    """Returns the first and the present value of each plain setting that has been changed."""
    arguments = {} if optimizer is None else optimizer._arguments
    pairs = {name: (first, getattr(optimizer, name)) for name, first in arguments.items()}
    plain = {n: pair for n, pair in pairs.items() if all(isinstance(x, float | int) for x in pair)}
    return {name: (first, last) for name, (first, last) in plain.items() if first != last}


def resume_numbers(optimizer: _Optimizer | None, entry: Entry) -> None:
    """Repeats a run's changes of settings, but for those to which this program gives new values."""
    if entry.optimizer == kind(optimizer):
        for name, (first, last) in entry.settings.items():
            if isinstance(own := getattr(optimizer, name, None), float | int) and own == first:
                setattr(optimizer, name, last)


def stream_of(generator: random.Generator | None = None) -> Stream:
    """Returns how far a generator has got, or else the process's own."""
    session = scope.default_session()
    joined = session._agent.task if isinstance(session, Session) and session._agent else None
    task = joined or launch.own_name(None, heed_slurm=True)[0]
    return Stream(*(generator or streams.default)._state, rank=task.task if task else 0)


def resume(stream: Stream, generator: random.Generator | None = None) -> None:
    """Another rank goes on as far into its own stream, or all ranks would then draw the same."""
    own = stream_of(generator)
    key = (stream if stream.rank == own.rank else own).key
    (generator or streams.default)._state = key, stream.draws


def _leaves(tree: Any) -> list[tuple[tuple[str, ...], tuple[str, ...], Any]]:
    found: list[Any] = fold(lambda leaf: [((), (), leaf)], _prefixed, tree, _is_branch)
    return found


def _is_branch(value: Any) -> bool:
    return is_container(value) or isinstance(value, Mapping)


def _prefixed(node: Any, branches: list[Any]) -> list[Any]:
    """Puts a container's keys before the names and the positions of the leaves in it."""
    fields = list(map(str, keys_of(node)))
    keys = map(str, range(len(node))) if is_sequence(node) else fields
    return [
        ((field, *names), (key, *positions), leaf)
        for field, key, branch in zip(fields, keys, branches, strict=True)
        for names, positions, leaf in branch
    ]


def _item(names: tuple[str, ...], positions: tuple[str, ...], leaf: Any) -> Item:
    name = "/".join(names) or "variable"
    if not isinstance(leaf, Tensor):
        raise InvalidTypeError(
            f"a checkpoint holds variables, tensors and generators, but {name!r} is a "
            f"{type(leaf).__name__}"
        )
    if not isinstance(leaf, Variable) and not leaf.flags.writeable:
        raise InvalidTypeError(f"{name!r} can't be written to, so no checkpoint could restore it")
    if "#" in name:
        raise InvalidArgumentError(f"a name in a checkpoint can't have a '#', as {name!r} does")
    if len(name) > _MAX_NAME_LENGTH:
        raise InvalidArgumentError(
            f"a name in a checkpoint has at most {_MAX_NAME_LENGTH} characters, not {len(name)}"
        )
    return Item(name, "/".join(positions) or name, leaf, _identity(leaf))


def _identity(variable: Tensor) -> Hashable:
    name = variable.shared_name if isinstance(variable, Variable) else None
    return (variable.device, name) if name else id(variable)


def _slots(item: Item, optimizer: _Optimizer, *, even_unused: bool = False) -> list[Item]:
    if not isinstance(item.variable, Variable) or item.variable.dtype.kind in "biu":
        return []
    return [
        Item(f"{item.name}:{slot}", f"{item.position}:{slot}", variable, (item.identity, slot))
        for slot, variable in optimizer._state(item.variable, even_unused=even_unused).items()
    ]


def _settings(optimizer: _Optimizer) -> list[Item]:
    own = {f":{name}": x for name, x in vars(optimizer).items() if isinstance(x, Variable)}
    return [Item(name, name, variable, _identity(variable)) for name, variable in own.items()]


def _distinct(items: list[Item]) -> list[Item]:
    by_name: dict[str, Item] = {}
    for item in items:
        if by_name.setdefault(item.name, item).variable is not item.variable:
            raise InvalidArgumentError(
                f"two variables of the checkpoint are both named {item.name!r}"
            )
    return list(by_name.values())
