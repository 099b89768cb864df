"""Daemons as the children of Ray actors. This is the only module that imports Ray."""

from __future__ import annotations

import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farhand._cluster import processes
from farhand._cluster.processes import Daemon
from farhand_core import errors
from farhand_core.net.addresses import Address
from farhand_server.config import WorkerConfig
from farhand_server.hardware import machine

log = logging.getLogger("farhand.ray")

_RETRY_SECONDS = 1.0
_STOP_SECONDS = 5.0
_POLL = 0.1

_FOR_EVER = -1


class Location(NamedTuple):
    pid: int
    address: Address


class Keeper:
    """The actor. It lives exactly as long as its daemon, so Ray restarts the two together."""

    def __init__(self, start: Callable[[], Daemon]) -> None:
        self._is_stopping = False
        self._daemon = start()
        self._outcome: Location | errors.FarhandError
        try:
            address = processes.wait_until_ready([self._daemon])[self._daemon]
        except errors.FarhandError as error:
            self._daemon.kill()
            self._outcome = error
            if ray.get_runtime_context().was_current_actor_reconstructed:
                # These settings have worked before. The last daemon may still hold its port.
                log.warning("%s; trying again", error)
                time.sleep(_RETRY_SECONDS)
                self._have_ray_restart()
        else:
            self._outcome = Location(self._daemon.pid, address)
            threading.Thread(target=self._watch, name="farhand-keeper", daemon=True).start()

    def locate(self) -> Location | errors.FarhandError:
        """Returns any error as a value, since Ray would wrap one that was raised."""
        if isinstance(self._outcome, Location) and not self._daemon.is_running:
            self._have_ray_restart()  # and ask the next keeper
        return self._outcome

    def stop(self) -> None:
        self._is_stopping = True
        processes.stop([self._daemon])

    def _watch(self) -> None:
        while self._daemon.is_running:
            time.sleep(_POLL)
        if not self._is_stopping:
            self._have_ray_restart()

    def _have_ray_restart(self) -> NoReturn:
        os._exit(1)  # Ray takes an orderly exit to be final


def start_worker(config: WorkerConfig) -> Daemon:
    """Starts a worker on the calling actor's node, with that actor's share of it."""
    context = ray.get_runtime_context()
    assigned = context.get_assigned_resources()
    cpus = assigned.get("CPU", 1)
    limit = config.memory_limit
    if limit is None and assigned.get("memory"):
        limit = machine.default_memory_limit(int(assigned["memory"]))
    elif limit is None:
        (node,) = (node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        share = min(1, cpus / node["Resources"].get("CPU", machine.core_count()))
        # Ray's "memory" is what the node has left beside the object store.
        limit = int(machine.default_memory_limit(int(node["Resources"].get("memory", 0))) * share)
    config = dataclasses.replace(
        config,
        listen=str(Address(ray.util.get_node_ip_address(), 0)),
        threads=config.threads or max(1, int(cpus)),
        memory_limit=limit,
    )
    # Ray hides no card from an actor that asked for none, or when it is told to set no variable.
    cards = ",".join(context.get_accelerator_ids().get("GPU", ()))
    is_confined = cards and os.environ.get("HIP_VISIBLE_DEVICES") == cards  # AMD's would nest
    variables = {} if is_confined else {"CUDA_VISIBLE_DEVICES": cards}
    if 0 < (gpus := assigned.get("GPU", 0)) < 1 and "CUPY_GPU_MEMORY_LIMIT" not in os.environ:
        variables["CUPY_GPU_MEMORY_LIMIT"] = f"{100 * gpus:g}%"
    return processes.start_worker(config, variables)


class Placed:
    """The caller's hold on a daemon, wherever Ray has put it and however often."""

    def __init__(
        self, name: str, start: Callable[[], Daemon], options: Mapping[str, Any], timeout: float
    ) -> None:
        self._name = name
        self._options = options
        self._timeout = timeout
        self._job = _current_job()
        self._is_killed = False
        keeper: Any = ray.remote(Keeper)
        restarts = {"max_restarts": _FOR_EVER, "max_task_retries": _FOR_EVER}
        try:
            self._actor = keeper.options(**{**restarts, **options}).remote(start)
        except (TypeError, ValueError) as error:
            raise errors.InvalidArgumentError(
                f"Ray refused the options for {name}: {error}"
            ) from None

    @property
    def pid(self) -> int:
        return self.locate().pid

    def locate(self, deadline: float | None = None) -> Location:
        """Returns where the daemon is now, after waiting for any start that is under way."""
        if not self._is_held:
            raise errors.FailedPreconditionError(f"{self._name} was stopped, or Ray was shut down")
        seconds = self._timeout if deadline is None else max(0.0, deadline - time.monotonic())
        try:
            outcome: Location | errors.FarhandError = ray.get(
                self._actor.locate.remote(), timeout=seconds
            )
        except ray.exceptions.GetTimeoutError:
            raise errors.DeadlineExceededError(
                f"Ray didn't start {self._name} within {self._timeout:g} s. It needs "
                f"{self._options}, and Ray has free {ray.available_resources()}. "
                "Ask for less, or raise start_timeout"
            ) from None
        except ray.exceptions.RayError as error:
            raise errors.UnavailableError(f"Ray couldn't run {self._name}: {error}") from None
        if isinstance(outcome, errors.FarhandError):
            raise outcome
        return outcome

    def kill(self) -> None:
        if self._is_held:
            self._is_killed = True
            ray.kill(self._actor)

    @property
    def _is_held(self) -> bool:
        # Actors end with their Ray job. A call after that would start a new Ray on this machine.
        return not self._is_killed and self._job == _current_job()


def ask_to_stop(daemons: Sequence[Placed]) -> None:
    """Gives the daemons a few seconds in which to say goodbye to their clients."""
    if calls := [daemon._actor.stop.remote() for daemon in daemons if daemon._is_held]:
        ray.wait(calls, num_returns=len(calls), timeout=_STOP_SECONDS)


def join() -> str:
    """Connects to a running Ray unless that is done, and returns this node's address."""
    if not ray.is_initialized():
        try:
            ray.init(address="auto")
        except ConnectionError as error:
            raise errors.UnavailableError(
                f"RayCluster needs a running Ray: use `ray start` or `ray.init` first. {error}"
            ) from None
    if ray.util.client.ray.is_connected():
        raise errors.FailedPreconditionError(
            "RayCluster can't work through ray://, since a client dials the workers directly: "
            "run this on a node of the cluster, for one with `ray job submit`"
        )
    return str(ray.util.get_node_ip_address())


def on_this_node() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def _current_job() -> str | None:
    return ray.get_runtime_context().get_job_id() if ray.is_initialized() else None
