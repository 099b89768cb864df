"""Looking at a worker must not disturb it."""

import concurrent.futures
import threading

import farhand as fh
from farhand_core.net.transport import Dialer
from farhand_protos.v1.insight_pb2 import InspectRequest
from farhand_protos.v1.worker_pb2_grpc import WorkerStub
from tests.support import W0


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
