"""Stages that run at the same time on several workers, and so must stop together."""

from __future__ import annotations

from collections.abc import Sequence

from farhand._remote.handles import RemoteHandle
from farhand._runtime.device import TensorHandle
from farhand_protos.v1 import worker_pb2 as pb


def tie(stages: Sequence[Sequence[TensorHandle]]) -> None:
    """Has a failure in any of the stages that gave these results end the others."""
    remote = [
        (first.device._link, first.id, last.id)
        for first, last in ((results[0], results[-1]) for results in stages)
        if isinstance(first, RemoteHandle) and isinstance(last, RemoteHandle)
    ]

    def abort(failure: pb.Failure) -> None:
        for link, origin, last in remote:
            if origin != failure.origin:
                link.interrupt(pb.Command(abort=pb.Abort(id=last, failure=failure)))

    for link, origin, _ in remote:
        link.failures.watch(origin, abort)
