"""Collectives between workers when something goes wrong, or when everything happens at once."""

import concurrent.futures
import itertools
import random
import sys

import numpy as np
import pytest

import farhand as fh
from farhand import collectives, errors
from farhand._remote import spanning
from tests.collectives.support import placed, start_with_lane_relay, worker
from tests.faults.rig import GRACE, HOUR, SHORT, Rig, full_name, large, within
from tests.support import make_certificates

WORKERS = [worker(task) for task in range(3)]
LENGTHS = pytest.mark.parametrize("length", [4, 100_000], ids=["small", "large"])


@pytest.fixture(scope="module", params=["lane", "grpc"])
def _lasting(request):
    with Rig() as rig:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FARHAND_BULK", request.param)
            rig.start(3, memory_limit="64MiB", spill_limit=0)
        yield rig.spec


@pytest.fixture
def three(_lasting, rig):
    """A session with three workers, for a test that leaves them running."""
    return rig.connect_when_empty(_lasting)


def ones(length, devices=WORKERS):
    return [fh.ones(length, device=device) for device in devices]


def assert_works(length=4, devices=WORKERS):
    for total in fh.fetch(collectives.all_reduce(ones(length, devices))):
        np.testing.assert_array_equal(total, np.full(length, len(devices)))


@LENGTHS
def test_a_failed_input_is_named_to_every_rank(three, length):
    ranks = ones(length)
    ranks[1] = fh.take(ranks[1], fh.full(length, length, device=WORKERS[1]))
    for result in collectives.all_reduce(collectives.all_reduce(ranks)):
        named = rf"(?s)^rank 1 \({full_name(1)}\) has a failed input: index.*test_failures.py:"
        with pytest.raises(IndexError, match=named):
            result.numpy()
    three.sync()  # it was one failure, and has been read
    assert_works(length)


def test_a_rank_without_room_is_named_to_every_rank(three):
    ballast = fh.ones(50 << 17, device=WORKERS[2])
    for result in collectives.all_reduce(ones(10 << 17)):
        with pytest.raises(MemoryError, match=rf"rank 2 \({full_name(2)}\) failed: .*memory limit"):
            result.handle.wait()
    three.sync()
    del ballast
    assert_works(10 << 17)


def test_a_failure_that_nobody_reads_is_raised_once(three):
    ballast = fh.ones(50 << 17, device=WORKERS[2])
    collectives.all_reduce(ones(10 << 17))
    with pytest.raises(MemoryError, match=r"(?s)in all_reduce on .*test_failures.py:") as raised:
        three.sync()
    assert not hasattr(raised.value, "__notes__")
    assert ballast.size


@pytest.mark.sampled
def test_results_are_freed_as_a_queue_of_collectives_runs(three):
    ranks = ones(8 << 17)
    for _ in range(12):
        ranks = collectives.all_reduce(ranks, "mean")
    assert [float(x[-1]) for x in ranks] == [1, 1, 1]


@LENGTHS
def test_cancel_frees_the_ranks_that_wait(three, gate, length):
    ranks = ones(length)
    ranks[2] = gate(ranks[2])
    results = collectives.all_reduce(ranks)
    gate.wait_until_reached()
    three.cancel()
    for result in results[:2]:
        with pytest.raises(errors.CancelledError):
            result.numpy()
    gate.open()
    with pytest.raises(errors.CancelledError):
        results[2].numpy()
    assert_works(length)


def test_a_cancel_that_reaches_one_rank_frees_the_others(three, gate):
    ranks = ones(4)
    ranks[2] = gate(ranks[2])
    results = collectives.all_reduce(ranks)
    gate.wait_until_reached()
    ranks[2].device._link.cancel()
    gate.open()
    for result in results:
        try:
            assert result.numpy().tolist() == [3] * 4  # its note may have got out
        except errors.CancelledError:
            continue
    assert_works()


@pytest.mark.slow
def test_collectives_and_opposing_copies_from_many_threads(three):
    def work(seed):
        rng = random.Random(seed)
        for _ in range(25):
            length, devices = rng.choice([3, 40_000]), rng.sample(WORKERS, rng.choice([2, 3]))
            ranks = [fh.full(length, float(seed), device=device) for device in devices]
            swapped = [x.to_device(d) for x, d in zip(ranks, reversed(devices), strict=True)]
            totals = collectives.all_reduce(swapped)
            last = totals[0].to_device(devices[0])
        return float(last[-1]) / len(devices)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            assert list(pool.map(work, range(6))) == list(range(6))
    finally:
        sys.setswitchinterval(interval)
    three.sync(timeout=30)


def test_ctrl_c_at_any_point_leaves_no_rank_waiting(three):
    ranks = ones(4)

    def interrupt_at(step):
        """Raises where a signal's handler could run: as a call begins, or as one into C ends."""
        steps = itertools.count()

        def profile(frame, event, argument):
            is_entering = frame.f_code.co_filename == spanning.__file__ or (
                frame.f_code.co_name == "stage"
            )
            if is_entering and event in ("call", "c_return") and next(steps) == step:
                raise KeyboardInterrupt

        return profile

    for step in itertools.count():
        try:
            sys.setprofile(interrupt_at(step))
            collectives.all_reduce(ranks)
            break
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
            three.sync(timeout=30)
    assert step > 10
    assert_works()


@pytest.mark.final_losses
@pytest.mark.parametrize("harm", ["kill", "freeze"])
def test_a_lost_rank_is_named_to_the_others(rig, bulk, gate, harm):
    timeout = SHORT if harm == "freeze" else HOUR
    victim = rig.start(3, heartbeat_timeout=timeout)[1]
    rig.connect(heartbeat_timeout=timeout)
    assert_works()
    spare, ranks = ones(4), ones(100_000)
    ranks[1] = gate(ranks[1])
    waiting = collectives.all_reduce(ranks)
    gate.wait_until_reached()
    getattr(victim, harm)()
    with within(timeout + GRACE):
        for result in waiting:
            with pytest.raises(errors.WorkerLostError, match=full_name(1)):
                result.numpy()
    for result in collectives.all_reduce(spare):
        with pytest.raises(errors.WorkerLostError, match=full_name(1)):
            result.numpy()
    assert_works(100_000, WORKERS[::2])


@pytest.mark.final_losses
def test_a_rank_that_dies_in_the_middle_is_named(rig):
    lanes = [start_with_lane_relay(rig) for _ in range(3)]
    rig.connect()
    ranks = ones(2 << 20)
    lanes[1].after(3 << 20, rig.workers[1].kill)
    for result in collectives.all_reduce(ranks):
        with pytest.raises(errors.WorkerLostError, match=full_name(1)):
            result.numpy()


@pytest.mark.slow
def test_a_busy_rank_is_waited_for(rig, bulk):
    rig.start(2, heartbeat_timeout=SHORT)
    rig.connect(heartbeat_timeout=SHORT)
    assert_works(100_000, WORKERS[:2])
    ranks = ones(100_000, WORKERS[:2])
    ranks[1] = fh.apply_op("hog", ranks[1], seconds=2 * SHORT)
    assert [float(total[-1]) for total in collectives.all_reduce(ranks)] == [2, 2]


def test_cuts_change_no_result(rig, bulk):
    lanes = [start_with_lane_relay(rig) for _ in range(2)]
    relay = lanes[0] if bulk == "lane" else rig.workers[0].relay
    rig.connect()
    arrays = [large(), 2 * large()]
    ranks = placed(arrays, WORKERS[:2])
    for nbytes in (1, 1_000_003, 5_000_001):  # in a note, in the reduction, and in the gather
        cuts = []
        relay.after(nbytes, lambda: cuts.append(relay.cut()))  # noqa: B023
        totals = collectives.all_reduce(ranks)
        assert all(bool(fh.all(total == 3 * ranks[0])) for total in totals[:1])
        np.testing.assert_array_equal(totals[1].numpy(), sum(arrays))
        assert cuts == [True]


def test_an_all_reduce_sends_no_more_than_it_must(rig):
    lanes = [start_with_lane_relay(rig) for _ in range(3)]
    session = rig.connect()
    collectives.all_reduce(ones(3 << 18))
    session.sync()
    for lane, process in zip(lanes, rig.workers, strict=True):
        assert lane.moved == pytest.approx(2 * (2 / 3) * (6 << 20), rel=0.01)
        assert process.relay.moved < 50_000  # nothing went through the client


def test_under_mutual_tls(rig, bulk, tmp_path):
    files = make_certificates(tmp_path)
    tls = fh.TLS(ca=files.ca, cert=files.cert, key=files.key, mutual=True)
    lanes = [start_with_lane_relay(rig, tls=tls) for _ in range(2)]
    rig.connect(tls=tls)
    for length in (4, 4, 1 << 20):
        assert_works(length, WORKERS[:2])
    assert all((lane.moved > 8 << 20) == (bulk == "lane") for lane in lanes)
