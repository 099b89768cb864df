"""What a coordinator serves over HTTP: the dashboard, and metrics."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from farhand_coordination import dashboard
from farhand_coordination.config import CoordinatorConfig
from farhand_coordination.dashboard.monitor import Monitor
from farhand_coordination.members import TaskState
from farhand_coordination.service import Service
from farhand_core.daemon import metrics, web
from farhand_core.daemon.metrics import Figure
from farhand_core.errors import UnavailableError
from farhand_core.net import auth
from farhand_core.net.transport import Dialer
from farhand_protos.v1 import coordination_pb2 as pb

Result = TypeVar("Result")

_ANSWER_SECONDS = 10.0


@contextlib.asynccontextmanager
async def serving(config: CoordinatorConfig, service: Service) -> AsyncIterator[None]:
    """Serves whichever of them `config` asks for."""
    loop = asyncio.get_running_loop()
    access = web.Access(config.token, config.no_auth, config.tls)

    def on_loop(read: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """Pages are served by threads, and the coordinator's state belongs to its event loop."""
        try:
            return asyncio.run_coroutine_threadsafe(read(), loop).result(_ANSWER_SECONDS)
        except TimeoutError:
            raise UnavailableError("the coordinator is too busy to answer") from None

    with contextlib.ExitStack() as cleanup:
        if config.metrics:
            cleanup.enter_context(
                metrics.serving(config.metrics, lambda: _figures(on_loop(service.Survey)), access)
            )
        if config.dashboard:
            token = auth.NO_TOKEN if config.no_auth else config.token
            dialer = Dialer(token, config.tls, config.heartbeat_timeout)
            monitor = Monitor(service.Survey, dialer)
            cleanup.callback(asyncio.create_task(monitor.run()).cancel)
            pages = dashboard.pages(lambda: on_loop(monitor.snapshot))
            cleanup.enter_context(web.serving("the dashboard", config.dashboard, pages, access))
        yield


def _figures(info: pb.CoordinatorInfo) -> list[Figure]:
    states = collections.Counter(pb.Member.State.Name(member.state) for member in info.members)
    tasks = {state.value: states[state.name] for state in TaskState}
    kinds = {number: name.lower() for name, number in pb.TaskEvent.Kind.items() if number}
    events = dict.fromkeys(kinds.values(), 0)
    for event in info.events:
        events[kinds[event.kind]] += event.count
    longest = max((barrier.age_seconds for barrier in info.barriers), default=0)
    return [
        Figure("gauge", "farhand_coordinator_leading", "1, or 0 on standby.", info.leading),
        Figure("gauge", "farhand_coordinator_tasks", "Tasks in each state.", tasks, "state"),
        Figure("counter", "farhand_coordinator_events_total", "What befell tasks.", events, "kind"),
        Figure("gauge", "farhand_coordinator_agents", "Connected tasks and clients.", info.agents),
        Figure("gauge", "farhand_coordinator_keys", "Keys in the store.", info.keys),
        Figure("gauge", "farhand_coordinator_barriers", "Barriers waited at.", len(info.barriers)),
        Figure("gauge", "farhand_coordinator_barrier_wait_seconds", "The longest wait.", longest),
    ]
