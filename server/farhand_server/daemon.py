"""Starts a worker, keeps it registered, and stops it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import logging
import math
import queue
import socket
import sys
import threading
from collections.abc import Callable

import grpc
import threadpoolctl
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from farhand_coordination.agent import Agent
from farhand_coordination.claims import Claim
from farhand_coordination.members import Member
from farhand_core import plugins
from farhand_core.daemon import lifetime
from farhand_core.errors import AbortedError, FarhandError, InvalidArgumentError
from farhand_core.files import access
from farhand_core.files.cache import BlockCache, default_budget
from farhand_core.memory.recycling import RECYCLER
from farhand_core.memory.sizes import parse_budget, parse_size
from farhand_core.names import TaskName, check_job
from farhand_core.net import auth, descriptors, transport
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Credentials
from farhand_core.net.waits import wait_for
from farhand_core.ops import blocks
from farhand_core.ops.base import blas
from farhand_core.ops.base.threads import set_thread_count
from farhand_server.config import WorkerConfig
from farhand_server.hardware import devices, machine
from farhand_server.hardware.disk import Disk
from farhand_server.serving import inspection
from farhand_server.serving.service import SERVICE_NAME, TokenCheck, WorkerService
from farhand_server.serving.succession import Succession
from farhand_server.serving.wills import Register
from farhand_server.serving.worker import Worker
from farhand_server.transfer.directory import Directory

log = logging.getLogger("farhand.worker")

# With the default of 5 ms, one busy session starves the threads that serve the others.
_SWITCH_INTERVAL = 0.0002

# Every open call holds a thread, and they are made only as needed. Past this, calls are refused.
_MAX_CALLS = 8192

_GOODBYE_SECONDS = 0.5


def serve(
    config: WorkerConfig,
    ready: Callable[[Address], None],
    named: Callable[[TaskName], None] = lambda task: None,
) -> None:
    """Runs a worker until SIGTERM or SIGINT. Calls `named`, then `ready`, once it can be found."""
    descriptors.look_after(log)
    outcomes: queue.SimpleQueue[FarhandError | None] = queue.SimpleQueue()
    lifetime.on_stop_signal(lambda: outcomes.put(None))
    if config.allow_code and config.no_auth:
        raise InvalidArgumentError(
            "--allow-code can't be combined with --no-auth: whoever reaches the port could run "
            "any program here"
        )
    listen = Address.parse(config.listen)
    token = auth.server_token(listen, config.token, no_auth=config.no_auth)
    heartbeat_timeout = transport.check_seconds("heartbeat_timeout", config.heartbeat_timeout)
    dialer = transport.Dialer(
        config.token if token else auth.NO_TOKEN, config.tls, heartbeat_timeout
    )
    directory = Directory()
    worker = _make_worker(config, dialer, directory)

    grace = transport.check_seconds("grace", config.grace)
    succession = Succession(worker, heartbeat_timeout, grace, lambda: outcomes.put(None))
    service = WorkerService(worker, succession)
    server, checks = _make_server(service, token, heartbeat_timeout)
    credentials = Credentials.of_server(config.tls, token)
    bound = transport.listen(server, listen, credentials)
    service.lane.start(bound, credentials, config.lane_port, _mapped_lane_ports(config, bound))
    if config.coordinator:
        member = _member(worker, config, bound)
        _warn_if_hidden(member, config.coordinator)
        directory.agent = Agent(
            config.coordinator,
            dialer,
            member=member,
            claim=Claim(any_number=config.any_task),
            on_superseded=lambda: outcomes.put(_superseded(worker.task)),
            on_refusal=functools.partial(_report_refusal, checks),
        )

    cluster = f"{token} {config.coordinator or bound}"
    worker.vault.look_after(cluster)

    def announce() -> None:
        try:
            if directory.agent:
                log.info("registering as %s with %s", member.address, config.coordinator)
                directory.agent._start(timeout=None)
        except FarhandError as error:
            outcomes.put(error)
        else:
            if directory.agent:
                arrive(directory.agent.task or worker.task)
            _set_health(checks, is_serving=True)
            ready(bound)

    def arrive(task: TaskName) -> None:
        named(task)
        succession.arrive(task, Register(directory.agent), cluster)

    if not directory.agent:
        arrive(worker.task)
    try:
        with _metrics(worker, config):
            server.start()
            threading.Thread(target=announce, name="farhand-announce", daemon=True).start()
            if error := wait_for(outcomes):
                raise error
            if not lifetime.is_deserted():  # or else the whole cluster is ending
                checks.enter_graceful_shutdown()
                lifetime.on_impatience(succession.hurry)
                succession.leave()
    finally:
        checks.enter_graceful_shutdown()
        worker.shut_down(is_for_good=lifetime.is_deserted())
        stopped = server.stop(_GOODBYE_SECONDS)
        if directory.agent:
            directory.agent.close()
        stopped.wait(2 * _GOODBYE_SECONDS)


def _set_health(checks: health.HealthServicer, *, is_serving: bool) -> None:
    answers = health_pb2.HealthCheckResponse
    for name in ("", SERVICE_NAME):
        checks.set(name, answers.SERVING if is_serving else answers.NOT_SERVING)


def _report_refusal(checks: health.HealthServicer, reason: str | None) -> None:
    """A coordinator that is down is no fault of the worker's. One that turns it away is."""
    if reason:
        log.warning("no new client can find this worker, since it is refused: %s", reason)
    _set_health(checks, is_serving=reason is None)


def _superseded(task: TaskName) -> FarhandError:
    return AbortedError(f"another process has registered as {task} while this one was out of reach")


def _make_worker(config: WorkerConfig, dialer: transport.Dialer, directory: Directory) -> Worker:
    task = TaskName.parse(str(TaskName(check_job(config.job), config.replica, config.task)))
    for name in ("threads", "max_sessions", "workers_per_host"):
        if (count := getattr(config, name)) is not None and count < 1:
            raise InvalidArgumentError(f"{name} is 1 or more, not {count}")
    limit, shares = config.memory_limit, config.workers_per_host
    memory_limit = machine.default_memory_limit() // shares if limit is None else parse_size(limit)
    spill_limit = None if config.spill_limit is None else parse_budget(config.spill_limit)
    disk = Disk(config.spill_dir, spill_limit)
    cap, lease = config.session_memory_limit, config.max_lease
    ration = None if cap is None else parse_size(cap)
    max_lease = math.inf if lease is None else transport.check_seconds("max_lease", lease)
    plugins.load_plugins(config.plugins)
    plugins.sends_tracebacks, blocks.is_code_allowed = True, config.allow_code
    if config.data_root is not None:
        size = default_budget(memory_limit) if config.cache_size is None else config.cache_size
        budget = parse_budget(size)
        cache = BlockCache(parse_size(config.cache_block_size), budget, config.cache_staleness)
        access.set_root(config.data_root, cache)
        access.max_chunk_bytes = max(memory_limit // 4, 16 << 20)
    sys.setswitchinterval(_SWITCH_INTERVAL)
    machine.keep_freed_memory()
    RECYCLER.start(memory_limit // 16)
    threads = config.threads or max(1, machine.core_count() // shares)
    set_thread_count(threads)
    if not machine.blas_threads_are_set():
        for pool in threadpoolctl.ThreadpoolController().lib_controllers:
            # A library's own count ignores quotas, but may be wiser about hyperthreads.
            pool.set_num_threads(config.threads or min(threads, pool.num_threads))
    blas.ration_threads()
    found = devices.discover(task, memory_limit, disk, ration)
    return Worker(task, found, dialer, directory, config.max_sessions, max_lease)


def _make_server(
    service: WorkerService, token: str | None, heartbeat_timeout: float
) -> tuple[grpc.Server, health.HealthServicer]:
    server = grpc.server(
        concurrent.futures.ThreadPoolExecutor(_MAX_CALLS, thread_name_prefix="farhand-call"),
        handlers=service.handlers(),
        interceptors=[TokenCheck(token)],
        options=transport.server_options(heartbeat_timeout),
        maximum_concurrent_rpcs=_MAX_CALLS,
    )
    checks = health.HealthServicer()
    checks.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    services = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(services, server)
    return server, checks


def _metrics(worker: Worker, config: WorkerConfig) -> contextlib.AbstractContextManager[None]:
    if not config.metrics:
        return contextlib.nullcontext()
    from farhand_core.daemon import metrics, web

    guard = web.Access(config.token, config.no_auth, config.tls)
    return metrics.serving(config.metrics, lambda: inspection.figures(worker), guard)


def _member(worker: Worker, config: WorkerConfig, bound: Address) -> Member:
    own = bound._replace(host=socket.gethostname()) if bound.is_wildcard else bound
    external = config.advertise_external
    return Member(
        task=worker.task,
        incarnation=worker.incarnation,
        address=_advertised(config.advertise, bound) if config.advertise else own,
        external_address=_advertised(external, bound) if external else None,
        devices=tuple(device.name for device in worker.describe().devices),
    )


def _warn_if_hidden(member: Member, coordinators: str) -> None:
    is_near = all(Address.parse(each).is_loopback for each in coordinators.split(","))
    if member.address and member.address.is_loopback and not (is_near or member.external_address):
        log.warning(
            "only this machine can reach %s; to serve others, pass --listen 0.0.0.0:PORT",
            member.address,
        )


def _mapped_lane_ports(config: WorkerConfig, bound: Address) -> dict[Address, int]:
    ports = {}
    for flag, address, port in (
        ("--advertise", config.advertise, config.advertise_lane_port),
        ("--advertise-external", config.advertise_external, config.advertise_external_lane_port),
    ):
        if port is not None:
            if not address:
                raise InvalidArgumentError(f"{flag}-lane-port needs {flag}, for the host")
            ports[_advertised(address, bound)] = port
    return ports


def _advertised(text: str, bound: Address) -> Address:
    address = Address.parse(text)
    if address.is_wildcard:
        raise InvalidArgumentError(f"nobody can dial {address}: advertise a name or an interface")
    return address._replace(port=address.port or bound.port)
