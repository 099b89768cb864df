"""The calls that publish data, list names, and remove names or sessions.

They are outside every session's stream, so no replay repeats one.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import grpc

from farhand_core.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    FarhandError,
    InvalidArgumentError,
    NotFoundError,
    to_proto,
)
from farhand_core.ops.base.shelf import VARIABLE, Item, Share, check_name, shelf
from farhand_protos.v1 import sharing_pb2 as pb
from farhand_protos.v1.worker_pb2 import Peer
from farhand_server.execution.session import log
from farhand_server.recovery.snapshots import device_of
from farhand_server.serving.holdings import size_of
from farhand_server.serving.worker import Worker

_PAUSES = 0.01, 0.03, 0.1, 0.3, 1.0  # while the decider has yet to see its own session end
_SECONDS = 10.0  # for its answer


class Publishing:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def methods(self) -> dict[str, Any]:
        calls: dict[str, tuple[Any, Callable[[Any], pb.Names]]] = {
            "List": (pb.ListRequest, self.list),
            "Stage": (pb.Staging, self.stage),
            "Commit": (pb.Commitment, self.commit),
            "Remove": (pb.Removal, self.remove),
        }
        return {
            name: grpc.unary_unary_rpc_method_handler(
                functools.partial(_answer, call), request.FromString, pb.Names.SerializeToString
            )
            for name, (request, call) in calls.items()
        }

    def list(self, request: pb.ListRequest) -> pb.Names:
        if not request.name:
            return pb.Names(names=map(outline, shelf.items()))
        return pb.Names(names=map(self._details, shelf.items(request.name)))

    def stage(self, staging: pb.Staging) -> pb.Names:
        check_name(name := staging.name)
        if (version := staging.version) <= VARIABLE:
            raise InvalidArgumentError(f"a version is above 0, not {version}")
        session = self._worker.find(staging.session, self._worker.incarnation)
        tiles = {number: session.executor.finished(id) for number, id in staging.tiles.items()}
        if any(tile is None for tile in tiles.values()):
            raise FailedPreconditionError("only finished tensors can be published")
        with shelf.lock:
            versions = {item.version for item in shelf.items(name)} - {version}
            if VARIABLE in versions:
                raise AlreadyExistsError(f"{name!r} is the name of a shared variable")
            if versions and not staging.overwrite:
                raise AlreadyExistsError(
                    f"{name!r} is published already; pass overwrite=True to replace it"
                )
            share = Share(staging.description, {})
            item = shelf.add(Item(name, version, share, session.owner, session=staging.session))
            item.thing.tiles.update(tiles)  # a worker that stands in for another has two shares
            if staging.decider.incarnation not in (0, self._worker.incarnation):
                item.settle = functools.partial(self._settle, staging)
            session.staged.add(name)
        if staging.session not in self._worker.sessions():  # it has ended meanwhile
            shelf.orphan(name, staging.session)
        return pb.Names()

    def commit(self, commitment: pb.Commitment) -> pb.Names:
        name, version = commitment.name, commitment.version
        with shelf.lock:
            item = shelf.find(name, version)
            if item or commitment.is_bystander:  # or else nothing would take the old one's place
                shelf.remove(name, lambda each: VARIABLE < each.version < version)
            if item:
                item.session = item.settle = None
                if commitment.is_bystander and not item.thing.tiles:
                    shelf.remove(name, lambda each: each is item)
        return pb.Names(found=item is not None)

    def remove(self, removal: pb.Removal) -> pb.Names:
        if removal.WhichOneof("kind") == "session":
            return pb.Names(found=self._worker.evict(removal.session))
        name, version = removal.name, removal.version
        found = shelf.remove(name, lambda x: x.version != VARIABLE and version in (0, x.version))
        if removal.variables and (variable := shelf.find(name, VARIABLE)):
            with contextlib.suppress(NotFoundError):  # somebody else was quicker
                variable.thing.delete()
            found = True
        if found and not version:
            log.info("the name %r was deleted", name)
        return pb.Names(found=found)

    def _settle(self, staging: pb.Staging) -> None:
        """Does with a staged version what its decider does, since the client may be dead."""
        name, version, decider = staging.name, staging.version, staging.decider
        peer = Peer(task=decider.task, address=decider.address, incarnation=decider.incarnation)
        request = pb.ListRequest(name=name).SerializeToString()
        with (
            contextlib.suppress(FarhandError, grpc.RpcError),
            contextlib.closing(self._worker.dial(peer)) as route,
        ):
            ask: Any = route.channel.unary_unary("/farhand.v1.Worker/List")
            for pause in itertools.chain(_PAUSES, itertools.repeat(_PAUSES[-1])):
                answer = ask(
                    request, metadata=route.metadata, wait_for_ready=True, timeout=_SECONDS
                )
                fates = [
                    x.is_staged for x in pb.Names.FromString(answer).names if x.version == version
                ]
                if fates == [False]:
                    self.commit(
                        pb.Commitment(name=name, version=version, is_bystander=staging.is_bystander)
                    )
                if fates != [True]:
                    break
                time.sleep(pause)
        shelf.remove(name, lambda item: item.version == version and item.session is not None)

    def _details(self, item: Item) -> pb.NameReport:
        report, thing = outline(item), item.thing
        if item.version == VARIABLE:
            report.tiles[0] = [x.memory for x in self._worker.devices].index(thing.ledger)
            report.dtype, report.shape[:] = thing.dtype.name, thing.shape
        else:
            report.description = thing.description
            report.tiles.update({n: device_of(tile) for n, tile in thing.tiles.copy().items()})
        return report


def outline(item: Item) -> pb.NameReport:
    return pb.NameReport(
        name=item.name,
        version=item.version,
        owner=item.owner,
        age_seconds=time.monotonic() - item.since,
        nbytes=size_of(item),
        is_staged=item.session is not None,
    )


def _answer(call: Callable[[Any], pb.Names], request: Any, context: object) -> pb.Names:
    try:
        return call(request)
    except FarhandError as error:
        return pb.Names(error=to_proto(error))
