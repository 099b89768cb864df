"""Looking at a worker must not disturb it."""

import asyncio
import concurrent.futures
import math
import threading

import farhand as fh
from farhand_coordination.dashboard.watch import Watch
from farhand_core.net.transport import Dialer
from farhand_protos.v1.insight_pb2 import InspectRequest
from farhand_protos.v1.worker_pb2_grpc import WorkerStub
from farhand_server.execution.shapes import Shapes
from tests.support import W0, wait_until


def test_the_shapes_of_tensors_that_have_gone_are_forgotten():
    shapes = Shapes()
    for first in range(1, 50_000, 1000):
        shapes.note([word for id in range(first, first + 1000) for word in (id, 2, id, 3)], {7})
    assert (shapes.by_id[7], shapes.by_id[49_000]) == ((7, 3), (49_000, 3))
    assert len(shapes.by_id) < 10_000


def test_a_census_holds_no_tensor_and_survives_their_coming_and_going(watched):
    address, dialer = next(iter(watched.spec.tasks.values())), Dialer(watched.token)
    done = threading.Event()

    def look_without_pause(stub):
        largest = 0
        while not done.is_set():
            report = stub.Inspect(InspectRequest(tensors=10), metadata=dialer.metadata(address))
            largest = max(largest, report.tensors[0].nbytes)
        return largest

    with (
        fh.connect(watched),
        fh.device(W0),
        dialer.channel(address) as channel,
        concurrent.futures.ThreadPoolExecutor(1) as thread,
    ):
        x = fh.zeros(5 << 20)  # there is no room for a second, so each write must be in place
        others = [fh.ones(2) for _ in range(2000)]
        x.handle.wait()
        looking = thread.submit(look_without_pause, WorkerStub(channel))
        try:
            for index in range(5000):
                x[index] = 1
                others[index % 2000] = fh.ones(2)
            assert fh.sum(x).numpy() == 5000
        finally:
            done.set()
        assert looking.result() == 40 << 20


def test_a_watch_shows_no_freed_tensor_while_a_census_is_not_due(watched):
    (task, address), dialer = next(iter(watched.spec.tasks.items())), Dialer(watched.token)
    with fh.connect(watched) as session, dialer.channel(address) as channel:
        watch = Watch(session.manager.coordination_agent.members()[task], dialer)

        async def inspect(request):
            return WorkerStub(channel).Inspect(request, metadata=dialer.metadata(address))

        def sizes(shown=()):
            assert asyncio.run(watch._ask(inspect, address, shown))
            return watch.census and [tensor.nbytes for tensor in watch.census.tensors]

        held = [fh.ones(size, device=W0) for size in (300, 200)]
        session.sync()
        wait_until(lambda: sizes() == [2400, 1600])
        watch._next_census = math.inf
        held[0] = fh.ones(100, device=W0)
        session.sync()
        assert sizes() == [1600]
        assert sizes(shown=None) is None  # so whoever opens the page next sees nothing old
        assert sizes() == [1600, 800]
