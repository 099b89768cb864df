"""The coordinator daemon's life, from start to signal."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Sequence

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from farhand_coordination.config import CoordinatorConfig
from farhand_coordination.limits import MAX_MEMBERS
from farhand_coordination.link import NO_BANDWIDTH_PROBES
from farhand_coordination.service import Service, Term, TokenCheck, first_of
from farhand_coordination.stores import Deposed, Store
from farhand_core import platforms
from farhand_core.daemon import lifetime
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError
from farhand_core.names import TaskName
from farhand_core.net import auth, descriptors, transport
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Credentials
from farhand_protos.v1 import coordination_pb2, coordination_pb2_grpc

SERVICE_NAME = coordination_pb2.DESCRIPTOR.services_by_name["Coordinator"].full_name

_STOP_SECONDS = 1.0
# gRPC drops calls that wait to be taken up, past 1,000 or after 30 s. Each then costs a second
# handshake, just when there is no time for one.
_ROOM_FOR_ALL = [
    ("grpc.server.max_pending_requests", 2 * MAX_MEMBERS),
    ("grpc.server.max_pending_requests_hard_limit", 4 * MAX_MEMBERS),
    ("grpc.server_max_unrequested_time_in_server", 3600),
]

_Health = health_pb2.HealthCheckResponse
_log = logging.getLogger("farhand.coordinator")


def serve(config: CoordinatorConfig, ready: Callable[[Address], None]) -> None:
    """Runs a coordinator on the main thread until a signal stops it.

    Calls `ready` with the bound address once agents can connect. Raises a `FarhandError` for a
    bad configuration, a taken port or a store that can't be used.
    """
    platforms.require_daemons()
    descriptors.look_after(_log)
    asyncio.run(_until_signal(config, ready))


async def _until_signal(config: CoordinatorConfig, ready: Callable[[Address], None]) -> None:
    stop = asyncio.Event()
    for number in lifetime.stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await first_of(_serve(config, ready), stop.wait())


async def _serve(config: CoordinatorConfig, ready: Callable[[Address], None]) -> None:
    listen = Address.parse(config.listen)
    heartbeat_timeout = transport.check_seconds("heartbeat_timeout", config.heartbeat_timeout)
    token = auth.server_token(listen, config.token, no_auth=config.no_auth)
    store = _choose_store(config)
    begin_term = functools.partial(_begin_term, store, heartbeat_timeout, _expected_tasks(config))

    service, checks = Service(store), health.aio.HealthServicer()
    options = [*transport.server_options(heartbeat_timeout), NO_BANDWIDTH_PROBES, *_ROOM_FOR_ALL]
    server = grpc.aio.server(interceptors=[TokenCheck(token)], options=options)
    coordination_pb2_grpc.add_CoordinatorServicer_to_server(service, server)  # type: ignore[arg-type]
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)

    async with contextlib.AsyncExitStack() as cleanup:
        address = transport.listen(server, listen, Credentials.of_server(config.tls, token))
        cleanup.push_async_callback(store.aclose)
        await store.open()
        if config.dashboard or config.metrics:
            from farhand_coordination import pages

            await cleanup.enter_async_context(pages.serving(config, service))

        async def set_term(term: Term | None) -> None:
            # The process is healthy as a standby too. The service's own name tells who leads.
            service.term = term
            await checks.set(SERVICE_NAME, _Health.SERVING if term else _Health.NOT_SERVING)

        # A sole writer loads its state first, so that it is never ready and then found damaged.
        await set_term(None if store.is_shared else await begin_term())
        await server.start()
        # Agents have been hung up on by then. Stopping with no grace would make their gRPC log.
        cleanup.push_async_callback(server.stop, _STOP_SECONDS)
        ready(address)
        while True:
            term = service.term or await begin_term()
            await set_term(term)
            try:
                await term.run()
            except Deposed as reason:
                _log.info("standing by: %s", reason)
            finally:
                await set_term(None)


async def _begin_term(store: Store, heartbeat_timeout: float, expected: Sequence[TaskName]) -> Term:
    records = await store.lead()
    try:
        term = Term(store, records, heartbeat_timeout, expected)
    except (DecodeError, InvalidArgumentError) as error:
        raise FailedPreconditionError(
            f"the coordinator's stored state is damaged: {error}"
        ) from None
    _log.info("leading, with %d stored records", len(records))
    return term


def _choose_store(config: CoordinatorConfig) -> Store:
    if config.state_dir and config.store:
        raise InvalidArgumentError("give --state-dir or --store, not both")
    if config.state_dir:
        from farhand_coordination.stores.sqlite import SqliteStore

        _log.info("keeping state in %s", config.state_dir)
        return SqliteStore(config.state_dir)
    if config.store and config.store != "memory":
        from farhand_coordination.stores.etcd import EtcdStore

        tls = config.store_tls or config.tls or None
        return EtcdStore(config.store, tls, config.heartbeat_timeout)
    _log.info("keeping keys in memory only; --state-dir would keep them across restarts")
    return Store()


def _expected_tasks(config: CoordinatorConfig) -> list[TaskName]:
    if not config.cluster_spec:
        return []
    from farhand_core.cluster.spec import ClusterSpec

    return list(ClusterSpec.from_file(config.cluster_spec).tasks)
