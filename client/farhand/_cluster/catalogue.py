"""Data that workers keep under names, beyond any session.

Only the workers know of it, so it needs no coordinator, and what they list is what there is.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import grpc

from farhand._base import background
from farhand._base.call_sites import call_site
from farhand._cluster.descriptions import Described, Rebuilt, Tile, tile_count
from farhand._remote import moves
from farhand._remote.connections import Connections
from farhand._remote.device import RemoteDevice
from farhand._remote.handles import RemoteHandle
from farhand._remote.link import Link
from farhand._runtime import scope
from farhand._tensor.variable import Variable
from farhand_core import dtypes
from farhand_core.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    FarhandError,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
    WorkerLostError,
    from_proto,
)
from farhand_core.net import transport
from farhand_core.ops.base.shelf import VARIABLE, check_name
from farhand_core.specs import TensorSpec
from farhand_core.transfer import wire
from farhand_protos.v1 import sharing_pb2 as pb
from farhand_protos.v1 import worker_pb2

_TRIES = 5  # for a name that keeps being replaced, or a worker that keeps being
_RANDOM_BITS = 32  # of a version. The rest counts its forerunners.
_SUGGESTED = 5
_HANDOVER_SECONDS = 30.0
_LOOK_SECONDS = 0.05

Workers: TypeAlias = Mapping[Link, Sequence[RemoteDevice]]
Reports: TypeAlias = list[tuple[Link, pb.NameReport]]


class Catalogue:
    """One session's way to it."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    def names(self) -> list[str]:
        reports = _survey(self._settled_workers(), "")
        return sorted({x.name for _, x in reports if x.version != VARIABLE and not x.is_staged})

    def variables(self) -> list[tuple[str, str]]:
        """Returns the task and the name of each shared variable."""
        reports = _survey(self._workers(), "")
        return [(link.task, x.name) for link, x in reports if x.version == VARIABLE]

    def publish(self, name: str, tree: Any, overwrite: bool) -> None:
        check_name(name)
        self._connections.check_open()
        described = Described(tree, self._connections.owner)
        moves.wait_for_all(handle for _, handle in described.tiles)
        workers = self._settled_workers()
        reports = _survey(workers, name)
        if any(report.version == VARIABLE for _, report in reports):
            raise AlreadyExistsError(f"{name!r} is the name of a shared variable")
        latest = max((report.version for _, report in reports), default=0)
        version = (latest >> _RANDOM_BITS) + 1 << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
        staging = pb.Staging(
            name=name, version=version, description=described.text, overwrite=overwrite
        )
        self._connections.see_through(functools.partial(_publish, staging, described, [*workers]))

    def unpublish(self, name: str) -> None:
        check_name(name)
        workers = self._settled_workers()
        answers = _ask_all(workers, "Remove", pb.Removal(name=name))
        if not any(answer.found for answer in answers.values()):
            if _survey(workers, name):
                raise NotFoundError(f"{name!r} is a shared variable: open it, and call delete()")
            raise self._absence(workers, name, self._known(workers))

    def open(self, name: str) -> Any:
        check_name(name)
        with contextlib.suppress(_Changed, NotFoundError):  # most names need no handover to end
            return self._open(name, self._workers())
        for _ in range(_TRIES - 2):
            with contextlib.suppress(_Changed):
                return self._open(name, self._settled_workers())
        try:
            return self._open(name, self._workers())
        except _Changed as changed:
            raise changed.error from None

    def _open(self, name: str, workers: Workers) -> Any:
        reports = _survey(workers, name)
        # A version is staged everywhere before it is committed anywhere.
        version = max((x.version for _, x in reports if not x.is_staged), default=None)
        if version is None:
            known = self._known(workers)
            error = self._absence(workers, name, known)
            raise _Changed(error) if name in known else error
        shares = [(link, x) for link, x in reports if x.version == version]
        if version == VARIABLE:
            return _open_variable(name, [(workers[link][x.tiles[0]], x) for link, x in shares])
        places: dict[int, list[RemoteDevice]] = {}
        for link, share in shares:
            for number, device in share.tiles.items():
                places.setdefault(number, []).append(workers[link][device])
        text = shares[0][1].description
        if missing := tile_count(text) - len(places):
            raise _Changed(
                WorkerLostError(
                    f"{name!r} lacks {missing} of its {tile_count(text)} parts, since a worker has "
                    f"been lost or is out of reach. Publish it again, with overwrite=True"
                    + self._silence(workers)
                )
            )
        rebuilt = Rebuilt(text, places, [workers[link][0] for link, _ in shares])
        _fill(rebuilt.tiles, name, version)
        return rebuilt.tree

    def _workers(self) -> Workers:
        """Returns a link to each process that is up, and its devices."""
        workers: dict[Link, list[RemoteDevice]] = {}
        for device in self._connections.all_devices():
            workers.setdefault(device._link, []).append(device)
        at_home = {link.info.incarnation for link in workers if not link.is_away}
        return {
            link: devices
            for link, devices in workers.items()
            if not (link.is_away and link.info.incarnation in at_home)
        }

    def _settled_workers(self) -> Workers:
        """Waits out a handover, during which none of the workers would list what is on its way.

        Its sign is a process that is up, and with which this session has no link.
        """
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while True:
            workers = self._workers()
            at_home = {link.task for link in workers if not link.is_away}
            if time.monotonic() > deadline or not self._connections.has_others(at_home):
                return workers
            background.pause(_LOOK_SECONDS)

    def _known(self, workers: Workers) -> list[str]:
        return sorted({x.name for _, x in _survey(workers, "") if not x.is_staged})

    def _absence(self, workers: Workers, name: str, known: list[str]) -> NotFoundError:
        if near := difflib.get_close_matches(name, known, _SUGGESTED):
            hint = f"Did you mean {' or '.join(map(repr, near))}?"
        else:
            more = f" and {len(known) - _SUGGESTED} more" if len(known) > _SUGGESTED else ""
            hint = (
                f"The workers have {', '.join(map(repr, known[:_SUGGESTED])) or 'no names'}{more}"
            )
        return NotFoundError(
            f"no published data or shared variable is named {name!r}. {hint}"
            + self._silence(workers)
        )

    def _silence(self, workers: Workers) -> str:
        asked = {link.route.task for link in workers}
        silent = [str(task) for task in self._connections.members() if str(task) not in asked]
        return f"\n  No answer came from {', '.join(silent[:_SUGGESTED])}" if silent else ""


class _Changed(Exception):
    """A name is not as its workers said a moment ago. Another look may find its new version."""

    def __init__(self, error: FarhandError) -> None:
        self.error = error


def _publish(staging: pb.Staging, described: Described, others: Sequence[Link]) -> None:
    """Stages on every worker, and so meets any rival. The first of them decides between two.

    The first commit settles it: should this process die, the other workers follow that one.
    """
    tiles: dict[Link, dict[int, int]] = {device._link: {} for device in described.devices}
    for number, handle in described.tiles:
        tiles[handle.device._link][number] = handle.id
    links = sorted({*others, *tiles}, key=lambda link: link.task)
    if not links:
        raise FailedPreconditionError("publish: no worker is running")
    keepers = {link.info.incarnation for link in tiles or links}
    first, *rest = [link for link in links if link.info.incarnation in keepers]

    def stage(link: Link) -> None:
        for tries_left in reversed(range(_TRIES)):
            request = pb.Staging(session=link.peer.session, tiles=tiles.get(link, {}))
            request.MergeFrom(staging)
            request.is_bystander = link.info.incarnation not in keepers
            decider, peer = request.decider, first.peer
            decider.task, decider.address = peer.task, peer.address
            decider.incarnation = peer.incarnation
            try:
                _call(link, "Stage", request)
                return
            except (FailedPreconditionError, UnavailableError):
                if link not in tiles:  # it is no worse off than one that was down before
                    return
                if not tries_left:
                    raise
            if link.sync()() is None:  # which waits for a session that is being rebuilt
                raise link.error()

    def commit(link: Link) -> None:
        is_bystander = link.info.incarnation not in keepers
        request = pb.Commitment(name=name, version=version, is_bystander=is_bystander)
        try:
            is_kept = _call(link, "Commit", request).found
        except UnavailableError:
            if not is_bystander:
                raise
            return
        if not (is_kept or is_bystander or is_outdated()):
            _ask_all(links, "Remove", pb.Removal(name=name, version=version))
            raise AbortedError(
                f"{name!r} was not published: {link.task} dropped its part meanwhile. Try again"
            )

    def is_outdated() -> bool:
        return any(report.version > version for _, report in _survey(links, name))

    name, version = staging.name, staging.version
    try:
        stage(links[0])
        _on_each(stage, links[1:])
    except FarhandError:
        _ask_all(links, "Remove", pb.Removal(name=name, version=version))
        raise
    # The old version leaves the other workers only once the new one can be found.
    _on_each(commit, [first])
    _on_each(commit, rest)
    _on_each(commit, [link for link in links if link.info.incarnation not in keepers])


def _open_variable(name: str, found: list[tuple[RemoteDevice, pb.NameReport]]) -> Variable:
    asked = scope.current_scope().name
    if len(found) > 1 and asked is not None:
        found = [x for x in found if asked.matches_task(x[0].task)] or found
    if len(found) > 1:
        raise InvalidArgumentError(
            f"{' and '.join(str(device.task) for device, _ in found)} each have a shared variable "
            f"{name!r}; open it in the `device` scope of one"
        )
    ((device, report),) = found
    device._share_variables()
    cell = RemoteHandle(device, TensorSpec(report.shape, dtypes.from_name(report.dtype)))
    _fill([Tile(0, cell)], name, VARIABLE)
    variable = object.__new__(Variable)
    variable._hold(cell, name)
    return variable


def _fill(tiles: Sequence[Tile], name: str, version: int) -> None:
    site = call_site(0)
    for number, handle in tiles:
        spec = wire.encode_spec(handle.spec)
        command = worker_pb2.Open(
            id=handle.id, site=site, name=name, version=version, tile=number, tensor=spec
        )
        handle.device._link.submit(worker_pb2.Command(open=command))
    try:
        moves.wait_for_all(handle for _, handle in tiles)
    except NotFoundError as error:
        for _, handle in tiles:  # so that no failure among them is left unread
            with contextlib.suppress(NotFoundError):
                handle.wait()
        raise _Changed(error) from None


def _survey(links: Iterable[Link], name: str) -> Reports:
    answers = _ask_all(links, "List", pb.ListRequest(name=name))
    return [(link, report) for link, answer in answers.items() for report in answer.names]


def _ask_all(links: Iterable[Link], method: str, request: Any) -> dict[Link, pb.Names]:
    """Leaves out the workers that can't be reached."""
    answers: dict[Link, pb.Names] = {}

    def ask(link: Link) -> None:
        with contextlib.suppress(UnavailableError):
            answers[link] = _call(link, method, request)

    _on_each(ask, links := list(links))
    return {link: answers[link] for link in links if link in answers}


def _on_each(work: Callable[[Link], None], links: Iterable[Link]) -> None:
    """Lets all finish before it raises."""
    errors = []
    for wait in background.start_each(work, links):
        try:
            wait()
        except FarhandError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _call(link: Link, method: str, request: Any) -> pb.Names:
    route = link.route
    try:
        call: Any = route.channel.unary_unary(f"/farhand.v1.Worker/{method}")
        answer = pb.Names.FromString(call(request.SerializeToString(), metadata=route.metadata))
    except grpc.RpcError as error:
        raise transport.explain(error, route.address) from None
    except ValueError:  # the channel was closed under it
        raise WorkerLostError(f"{route.task} is lost", task=route.task) from None
    if answer.HasField("error"):
        raise from_proto(answer.error)
    return answer
