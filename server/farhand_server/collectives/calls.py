"""What stays the same when a collective is repeated, and whether its ranks fit together."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.registry import Attrs
from farhand_core.ops.collectives import Pattern, describe, disagreement, key_and_label, pattern_of
from farhand_core.specs import TensorSpec
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb

_MAX_AGREEMENTS = 1024
_NONE_HINT = "For zeros in place of None, take gradients with unconnected_gradients='zero'"


class Agreement(NamedTuple):
    """What the ranks are to do, with the operand and the result of each."""

    pattern: Pattern
    operands: list[TensorSpec]
    results: list[TensorSpec]


class Call:
    """A collective with its attributes and its group.

    Attributes:
        text: The op, its attributes and what the tensor is, as the ranks compare them.
        ranks: The process that holds each rank. A process may hold several.
        names: How errors speak of each rank.
        members: Each process, by its first rank.
    """

    def __init__(
        self, name: str, attrs: Attrs, ranks: Sequence[pb.Peer], labels: Sequence[int] = ()
    ) -> None:
        """`labels` are the numbers by which users know the ranks, if not their places."""
        self.name = name
        self.attrs = {attr: attrs[attr] for attr in sorted(attrs) if attr not in ("group", "key")}
        arguments = ", ".join(f"{attr}={value!r}" for attr, value in self.attrs.items())
        _, label = key_and_label(attrs)
        self.text = f"{name}({arguments})" + (label and f" as {label}")
        self.ranks = ranks
        labelled = zip(labels or range(len(ranks)), ranks, strict=True)
        self.names = [f"rank {label} ({peer.task})" for label, peer in labelled]
        first: dict[str, int] = {}
        self.member_of = [first.setdefault(peer.session, rank) for rank, peer in enumerate(ranks)]
        self.members = list(first.values())
        self._agreements: dict[object, Agreement] = {}

    def agree(self, entries: Sequence[pb.Note.Entry]) -> Agreement:
        """Takes every rank's entry, in order. Raises on all members alike, or on none."""
        sent = tuple([(entry.call, entry.tensor.dtype, *entry.tensor.shape) for entry in entries])
        if agreement := self._agreements.get(sent):
            return agreement
        specs = [wire.decode_spec(entry.tensor) for entry in entries]
        if any(entry.call != self.text for entry in entries):
            pairs = zip(specs, entries, strict=True)
            error = disagreement([f"{describe(s)} to {e.call}" for s, e in pairs], self.names)
            has_none = any("]=None" in entry.call for entry in entries)
            raise InvalidArgumentError(f"{error}\n{_NONE_HINT}") if has_none else error
        pattern = pattern_of(self.name, self.attrs)
        agreement = Agreement(pattern, specs, pattern.results(specs, self.names))
        if len(self._agreements) >= _MAX_AGREEMENTS:
            self._agreements.clear()
        self._agreements[sent] = agreement
        return agreement


@functools.lru_cache(maxsize=64)
def read_plan(serialised: bytes) -> Call:
    plan = pb.CollectivePlan.FromString(serialised)
    attrs = {name: wire.decode_attribute(value) for name, value in plan.attrs.items()}
    return Call(plan.op, attrs, list(plan.ranks))
