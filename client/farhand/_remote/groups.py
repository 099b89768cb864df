"""Starting a collective whose ranks are on several devices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from farhand._base.call_sites import call_site
from farhand._remote import spanning
from farhand._remote.device import RemoteDevice
from farhand._remote.handles import RemoteHandle
from farhand._remote.ids import new_id
from farhand._remote.link import Link
from farhand._runtime.device import Device, TensorHandle
from farhand._runtime.local import LOCAL
from farhand_core.errors import translate
from farhand_core.ops.base.registry import Attrs
from farhand_core.ops.collectives import GroupOp, pattern_of
from farhand_core.specs import TensorSpec
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb

_Attrs = tuple[tuple[str, Any], ...]
_COMMAND_BYTES = 256


def execute_group(
    op: GroupOp, handles: Sequence[TensorHandle], attrs: Attrs
) -> tuple[TensorHandle, ...]:
    """Returns each rank's result, on that rank's device.

    Workers exchange data between their CPUs. A rank that is anywhere else, such as in this
    process, is copied to the first of the workers and back.
    """
    devices = [handle.device for handle in handles]
    if all(device is devices[0] for device in devices):
        return tuple(devices[0]._execute(op, list(handles), attrs, False))
    plain = [_plain(handle) for handle in handles]
    specs, names = tuple([x.spec for x in plain]), tuple([device._name for device in devices])
    results = _results(op, tuple(attrs.items()), specs, names)
    first = next((x.device for x in plain if isinstance(x.device, RemoteDevice)), None)
    staged: list[Any] = [_on(_meeting_place(x.device, first), x) for x in plain]
    if all(x.device is staged[0].device for x in staged):
        outputs = staged[0].device._execute(op, staged, attrs, False)
    else:
        outputs = _submit(op, staged, tuple(attrs.items()), results)
    return tuple(map(_on, devices, outputs))


def _submit(
    op: GroupOp, sources: list[RemoteHandle], attrs: _Attrs, specs: list[TensorSpec]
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
        plan = _plan(op.name, attrs, tuple([_peer(source.device) for source in sources]))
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
                parts.append((link, command, len(plan) + _COMMAND_BYTES, None))
            spanning.submit_together(parts)
    for link in ranks:
        link.flush()  # all of them first, since attending to one may wait for the others
    for link in ranks:
        link.attend()
    return outputs


@functools.lru_cache(maxsize=1024)
def _results(
    op: GroupOp, attrs: _Attrs, specs: tuple[TensorSpec, ...], devices: tuple[object, ...]
) -> list[TensorSpec]:
    try:
        names = [f"rank {rank} ({device})" for rank, device in enumerate(devices)]
        return pattern_of(op.name, dict(attrs)).results(specs, names)
    except Exception as error:
        raise translate(error, op.label) from None


def _peer(device: RemoteDevice) -> tuple[str, str, str, int]:
    link = device._link
    return link.route.task, device._peer_address, link.session, link.info.incarnation


@functools.lru_cache(maxsize=256)
def _plan(name: str, attrs: _Attrs, peers: tuple[tuple[str, str, str, int], ...]) -> bytes:
    plan = pb.CollectivePlan(
        op=name.removesuffix("_group"),
        attrs={attr: wire.encode_attribute(value) for attr, value in attrs},
    )
    for task, address, session, incarnation in peers:
        plan.ranks.add(task=task, address=address, session=session, incarnation=incarnation)
    return plan.SerializeToString()


def _plain(handle: TensorHandle) -> TensorHandle:
    """Takes a value off any custom device that it is on."""
    while handle.device._is_custom:
        handle = handle.device._copy_off(handle)  # type: ignore[attr-defined]
    return handle


def _meeting_place(device: Device, first: RemoteDevice | None) -> Device:
    if first is None:
        return LOCAL
    is_peer = isinstance(device, RemoteDevice) and device._owner is first._owner
    return device._cpu if isinstance(device, RemoteDevice) and is_peer else first._cpu


def _on(device: Device, handle: TensorHandle) -> TensorHandle:
    return handle if handle.device is device else device._copy_in(handle)
