"""State in etcd, shared by coordinators that elect a leader.

Under the store's prefix, `format` holds the format version, `state/` the records, and `leader` is
tied to the leader's lease. Every write is a transaction that first checks `leader`, so a
coordinator that has been replaced can't write, whatever it believes.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from farhand_coordination.machines.instructions import Change, Erase, Save, Write
from farhand_coordination.stores import FORMAT_VERSION, Deposed, Store, check_format
from farhand_core.errors import InvalidArgumentError, UnavailableError, UnsupportedError
from farhand_core.net import transport
from farhand_core.net.addresses import Address
from farhand_core.net.tls import TLS, Credentials

try:
    # Only the package's stubs are used: its client has no TLS, and takes a single address.
    from aetcd import rpc
except ImportError:
    raise UnsupportedError("an etcd store needs aetcd: install Farhand's extra `etcd`") from None

_log = logging.getLogger("farhand.coordinator")

_URL = re.compile(r"(?P<scheme>etcds?)://(?P<addresses>[^/@]+)(?P<prefix>/[!-~]*)?")
_POLL_SECONDS = 0.2
_OPEN_SECONDS = 10.0
_LOAD_SECONDS = 60.0
_PAGE_BYTES = 8 << 20
_PAGE_RECORDS = range(8, 4097)
_SHORTEST_LEASE_SECONDS = 2
# Under etcd's own defaults, which are 128 operations and 1.5 MiB.
_TRANSACTION_CHANGES = 100
_TRANSACTION_BYTES = 1 << 20


class _Full(UnavailableError):
    """etcd has reached its quota, and takes no write until someone has made room."""


class EtcdStore(Store):
    is_shared = True

    def __init__(self, url: str, tls: TLS | None, heartbeat_timeout: float) -> None:
        match = _URL.fullmatch(url.strip())
        if match is None:
            shown = re.sub(r"[^/]*@", "...@", url)
            raise InvalidArgumentError(
                f"{shown!r} is not a store; write 'etcd://host:2379[,host:2379...][/prefix]', or "
                "'etcds://' for TLS. To authenticate, use a client certificate"
            )
        self._url = url
        self._prefix = (match["prefix"] or "").rstrip("/") or "/farhand"
        self._leader_key = f"{self._prefix}/leader".encode()
        self._lease_seconds = max(_SHORTEST_LEASE_SECONDS, math.ceil(heartbeat_timeout / 2))
        self._etcd = _Endpoints(
            [Address.parse(each) for each in match["addresses"].split(",")],
            (tls or TLS()) if match["scheme"] == "etcds" else None,
        )
        self._lease = 0
        self._leads_until = 0.0
        self._elected_at = 0
        self._renewal: asyncio.Task[None] | None = None

    async def open(self) -> None:
        key = f"{self._prefix}/format".encode()
        write = [{"request_put": {"key": key, "value": str(FORMAT_VERSION).encode()}}]
        upgrade = rpc.TxnRequest(
            compare=[rpc.Compare(key=key, target="VALUE", result="EQUAL", value=b"1")],
            success=write,
        )
        settle = rpc.TxnRequest(
            compare=[_created_at(key, 0)],
            success=write,
            failure=[{"request_range": {"key": key}}, {"request_txn": upgrade}],
        )
        deadline = time.monotonic() + _OPEN_SECONDS
        while True:
            try:
                reply = await self._etcd.transact(settle, self._lease_seconds)
                break
            except UnavailableError as error:
                if isinstance(error, _Full) or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_POLL_SECONDS)
        if not reply.succeeded:
            stored = reply.responses[0].response_range.kvs[0].value
            check_format(stored.decode(errors="replace"), self._url)

    async def lead(self) -> dict[str, bytes]:
        while True:
            try:
                await self._resign()
                has_won = await self._campaign()
                self.obstacle = None
                if has_won:
                    self._renewal = asyncio.create_task(self._renew())
                    return await self._load()
            except UnavailableError as error:
                self._note(error)
            await asyncio.sleep(_POLL_SECONDS)

    async def keep_leading(self) -> None:
        assert self._renewal is not None
        await self._renewal
        raise Deposed("the lease in etcd has ended")

    async def commit(self, saves: Sequence[Save]) -> None:
        try:
            for changes in _transactions(saves):
                if not await self._write(changes, self._lease_seconds):
                    raise Deposed("another coordinator leads")
        except UnavailableError as error:
            self._note(error)
            # The write may have landed or not. Leading afresh, from what etcd holds, settles it.
            raise Deposed(str(error)) from None
        if time.monotonic() >= self._leads_until:
            raise Deposed("the lease in etcd has ended")

    async def aclose(self) -> None:
        with contextlib.suppress(UnavailableError):
            await self._resign()
        await self._etcd.aclose()

    def _note(self, obstacle: UnavailableError) -> None:
        if type(obstacle) is not type(self.obstacle):
            _log.warning("waiting for the store: %s", obstacle)
        self.obstacle = obstacle

    async def _campaign(self) -> bool:
        timeout = self._lease_seconds
        rivals = (await self._etcd.read(rpc.RangeRequest(key=self._leader_key), timeout)).kvs
        self.leader = rivals[0].value.decode(errors="replace") if rivals else ""
        if rivals:
            return False
        asked = time.monotonic()
        lease = await self._etcd.grant(self._lease_seconds, timeout)
        self._lease, self._leads_until = lease.ID, asked + lease.TTL
        name = f"{socket.gethostname()}, process {os.getpid()}".encode()
        claim = rpc.TxnRequest(
            compare=[_created_at(self._leader_key, 0)],
            success=[{"request_put": {"key": self._leader_key, "value": name, "lease": lease.ID}}],
        )
        reply = await self._etcd.transact(claim, timeout)
        self._elected_at = reply.header.revision
        return bool(reply.succeeded)

    async def _renew(self) -> None:
        """Returns when this coordinator can no longer be sure that it leads."""
        interval = self._lease_seconds / 4
        while (asked := time.monotonic()) < self._leads_until:
            try:
                seconds = await self._etcd.keep_alive(self._lease, interval)
                if seconds <= 0 or not await self._write([], interval):
                    break
                self._leads_until = asked + seconds
                await asyncio.sleep(interval)
            except UnavailableError:
                await asyncio.sleep(_POLL_SECONDS)
        self._leads_until = 0.0

    async def _resign(self) -> None:
        if self._renewal is not None:
            self._renewal.cancel()
        self._leads_until = 0.0
        if self._lease:
            await self._etcd.revoke(self._lease, 1.0)
            self._lease = 0

    async def _load(self) -> dict[str, bytes]:
        """Reads in pages, since etcd builds each reply whole. Nobody else can write meanwhile."""
        start, end = (bound.encode() for bound in Erase.under(f"{self._prefix}/state"))
        request = rpc.RangeRequest(key=start, range_end=end, limit=_PAGE_RECORDS[0])
        records: dict[str, bytes] = {}
        while True:
            page = await self._etcd.read(request, _LOAD_SECONDS)
            records |= {pair.key.removeprefix(start).decode(): pair.value for pair in page.kvs}
            if not page.more:
                return records
            request.key = page.kvs[-1].key + b"\0"
            fitting = len(page.kvs) * _PAGE_BYTES // page.ByteSize()
            largest = min(fitting, 2 * request.limit, _PAGE_RECORDS[-1])
            request.limit = max(_PAGE_RECORDS[0], largest)

    async def _write(self, changes: Sequence[Change], timeout: float) -> bool:
        """Applies `changes` if this coordinator's election is still the latest."""
        request = rpc.TxnRequest(compare=[_created_at(self._leader_key, self._elected_at)])
        for change in changes:
            if isinstance(change, Write):
                put = {"key": self._key(change.key), "value": change.record}
                request.success.add(request_put=put)
            else:
                span = {"key": self._key(change.start), "range_end": self._key(change.end)}
                request.success.add(request_delete_range=span)
        return bool((await self._etcd.transact(request, timeout)).succeeded)

    def _key(self, key: str) -> bytes:
        return f"{self._prefix}/state/{key}".encode()


class _Endpoints:
    """The members of an etcd cluster. A failed call raises, and the next goes to another member."""

    def __init__(self, addresses: Sequence[Address], tls: TLS | None) -> None:
        settings = dict(transport.Dialer().options()) | {
            # etcd hangs up on pings as frequent as a cluster's own.
            "grpc.keepalive_time_ms": 10_000,
            "grpc.keepalive_permit_without_calls": 0,
            "grpc.max_receive_message_length": -1,
        }
        credentials, options = Credentials.of_caller(tls, None), list(settings.items())
        self._addresses = addresses
        self._channels = [
            transport.open_channel(grpc.aio, address, credentials, options) for address in addresses
        ]
        self._current = 0

    async def read(self, request: Any, timeout: float) -> Any:
        with self._channel() as channel:
            return await rpc.KVStub(channel).Range(request, timeout=timeout)

    async def transact(self, request: Any, timeout: float) -> Any:
        with self._channel() as channel:
            return await rpc.KVStub(channel).Txn(request, timeout=timeout)

    async def grant(self, seconds: int, timeout: float) -> Any:
        request = rpc.LeaseGrantRequest(TTL=seconds)
        with self._channel() as channel:
            return await rpc.LeaseStub(channel).LeaseGrant(request, timeout=timeout)

    async def keep_alive(self, lease: int, timeout: float) -> int:
        """Renews a lease and returns its seconds, which are 0 if it had ended."""
        requests = [rpc.LeaseKeepAliveRequest(ID=lease)]
        with self._channel() as channel:
            replies = rpc.LeaseStub(channel).LeaseKeepAlive(requests, timeout=timeout)
            return max([int(reply.TTL) async for reply in replies], default=0)

    async def revoke(self, lease: int, timeout: float) -> None:
        request = rpc.LeaseRevokeRequest(ID=lease)
        with self._channel() as channel:
            try:
                await rpc.LeaseStub(channel).LeaseRevoke(request, timeout=timeout)
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.NOT_FOUND:
                    raise

    async def aclose(self) -> None:
        for channel in self._channels:
            await channel.close(None)

    @contextlib.contextmanager
    def _channel(self) -> Iterator[grpc.aio.Channel]:
        index = self._current
        try:
            yield self._channels[index]
        except grpc.aio.AioRpcError as error:
            self._current = (index + 1) % len(self._channels)
            reason = (error.details() or error.code().name).rpartition("last error: ")[2]
            if "database space exceeded" in reason:
                raise _Full(
                    f"etcd at {self._addresses[index]} is full (NOSPACE). Make room with `etcdctl "
                    "compact` and `defrag`, or raise its --quota-backend-bytes, and then run "
                    "`etcdctl alarm disarm`. --auto-compaction-retention keeps it from filling"
                ) from None
            raise UnavailableError(f"etcd at {self._addresses[index]} failed: {reason}") from None


def _created_at(key: bytes, revision: int) -> Any:
    """Returns the condition that `key` was created at `revision`, or for 0 that it is absent."""
    return rpc.Compare(key=key, target="CREATE", result="EQUAL", create_revision=revision)


def _transactions(saves: Sequence[Save]) -> Iterator[list[Change]]:
    """Packs whole saves into as few transactions as etcd accepts."""
    packed: list[Change] = []
    for save in saves:
        together = [*packed, *save.changes]
        if packed and (
            len(together) > _TRANSACTION_CHANGES
            or sum(len(key) + len(rest) for key, rest in together) > _TRANSACTION_BYTES
            or any(_collide(earlier, later) for earlier in packed for later in save.changes)
        ):
            yield packed
            packed = []
        packed += save.changes
    if packed:
        yield packed


def _collide(first: Change, second: Change) -> bool:
    """Tells whether one change writes a key that the other touches, which etcd refuses."""
    if isinstance(first, Erase):
        return isinstance(second, Write) and first.start <= second.key < first.end
    return first.key == second.key if isinstance(second, Write) else _collide(second, first)
