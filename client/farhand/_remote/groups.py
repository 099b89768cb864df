"""Starting a collective whose ranks are on several workers."""

from __future__ import annotations

import functools
from typing import Any

from farhand._base.call_sites import call_site
from farhand._remote import spanning
from farhand._remote.handles import RemoteHandle
from farhand._remote.ids import new_id
from farhand._remote.link import Link
from farhand_core.ops.base.registry import OpDef
from farhand_core.specs import TensorSpec
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb

_Attrs = tuple[tuple[str, Any], ...]
_COMMAND_BYTES = 256


def submit(
    op: OpDef, sources: list[RemoteHandle], attrs: _Attrs, specs: list[TensorSpec]
) -> list[RemoteHandle]:
    outputs = [RemoteHandle(x.device, spec) for x, spec in zip(sources, specs, strict=True)]
    ranks: dict[Link, list[int]] = {}
    for rank, source in enumerate(sources):
        ranks.setdefault(source.device._link, []).append(rank)
    if lost := next((link for link in ranks if link.failure is not None), None):
        failure = lost.cause()
        for output in outputs:
            output.device._link.submit(pb.Command(fail=pb.Fail(id=output.id, failure=failure)))
        lost.failures.report(failure)
    else:
        for link in ranks:
            spanning.acquaint(sources[0].device._link, link)
        plan = _plan(op.name, attrs, tuple([_peer(x) for x in sources]))
        site = call_site(0)
        parts: list[spanning.Part] = []
        with spanning.lock:
            number = new_id()  # under the lock, so that every worker sees the numbers rise
            for link, own in ranks.items():
                collective = pb.Collective(
                    plan=plan,
                    number=number,
                    site=site,
                    ranks=own,
                    sources=[sources[rank].id for rank in own],
                    ids=[outputs[rank].id for rank in own],
                )
                command = pb.Command(collective=collective)
                parts.append((link, command, len(plan) + _COMMAND_BYTES))
            spanning.submit_together(parts)
    for link in ranks:
        link.flush()  # all of them first, since attending to one may wait for the others
    for link in ranks:
        link.attend()
    return outputs


def _peer(rank: RemoteHandle) -> bytes:
    return rank.device._link.peer.SerializeToString()


@functools.lru_cache(maxsize=256)
def _plan(name: str, attrs: _Attrs, peers: tuple[bytes, ...]) -> bytes:
    plan = pb.CollectivePlan(
        op=name.removesuffix("_group"),
        attrs={attr: wire.encode_attribute(value) for attr, value in attrs},
        ranks=map(pb.Peer.FromString, peers),
    )
    return plan.SerializeToString()
