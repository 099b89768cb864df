"""Calls on whichever worker is free, while workers come and go."""

import concurrent.futures
import itertools
import os
import signal
import sys

import numpy as np
import pytest

import farhand as fh
import farhand.testing
from farhand.errors import FailedPreconditionError, WorkerLostError
from tests.faults.rig import SHORT
from tests.support import PS, W0, W1, wait_until


def spin(turns):
    """Keeps a worker busy for that many turns, and returns their number."""
    return fh.while_loop(lambda i: i < turns, lambda i: i + 1, [turns * 0])[0]


def task_number(scheduler):
    return scheduler.per_worker(fh.asarray)


def with_workers(count, **options):
    scheduler = fh.Scheduler(**options)
    wait_until(lambda: len(scheduler.workers()) == count)
    return scheduler


def test_calls_spread_over_the_workers_and_each_update_lands_once(session):
    total = fh.Variable(0, device=PS)

    def add(amount, number):
        total.assign_add(amount * 2)
        return {"amount": amount, "worker": number}

    with with_workers(2) as scheduler:
        number = task_number(scheduler)
        futures = [scheduler.submit(add, np.int64(i), number=number) for i in range(100)]
    results = [future.result(0) for future in futures]
    assert [result["amount"] for result in results] == list(range(100))
    assert {int(result["worker"]) for result in results} == {0, 1}
    assert int(total) == 9900


def test_a_call_with_no_results_has_run_when_its_future_is_done(session, cluster):
    shared = fh.Variable(0, device=PS, shared_name="scheduled")

    def add(turns):
        shared.assign_add(spin(turns))

    with fh.Scheduler() as scheduler, fh.connect(cluster):
        same = fh.Variable(0, device=PS, shared_name="scheduled")
        assert scheduler.submit(add, np.int64(5000)).result() is None
        assert int(same) == 5000
        same.delete()


def test_a_slow_worker_holds_up_no_other_at_the_ps(session):
    total = fh.Variable(0, device=PS)

    def add(turns):
        total.assign_add(spin(turns + total * 0))

    with with_workers(2) as scheduler:
        endless = scheduler.submit(add, np.int64(10**15))
        wait_until(endless.running)
        try:
            for future in [scheduler.submit(add, np.int64(1)) for _ in range(20)]:
                future.result(20)
            assert int(total) == 20
        finally:
            wait_until(lambda: session.cancel() or endless.done())
        with pytest.raises(fh.errors.CancelledError):
            scheduler.join()


def test_per_worker_values_are_made_once_on_each_worker(session, folder):
    np.save(folder / "x.npy", np.arange(4))
    made = []

    def shard(number):
        made.append(fh.io.load(f"{folder.name}/x.npy", rows=slice(number, None, 2)))
        return made[-1]

    with with_workers(2) as scheduler:
        data = scheduler.per_worker(shard)
        batches = scheduler.per_worker(lambda _: map(fh.asarray, itertools.count()))
        both = fh.function(lambda x, batch: (fh.sum(x), batch))
        futures = [scheduler.submit(both, data, batches) for _ in range(60)]
    assert {tensor.device for tensor in made} == {fh.find_device(W0), fh.find_device(W1)}
    assert len(made) == 2
    for wanted in (2, 4):
        seen = [batch for total, batch in (each.result() for each in futures) if total == wanted]
        assert seen == list(range(len(seen)))


def test_an_error_stays_with_its_call_and_join_raises_it_once(session):
    def pick(index):
        return fh.arange(3)[index]

    with fh.Scheduler() as scheduler:
        futures = [scheduler.submit(pick, np.array([i])) for i in (0, 7, 8, 2)]
        ended = scheduler.submit(pick, scheduler.per_worker(lambda _: iter([])))
        with pytest.raises(IndexError, match="7"):
            scheduler.join()
        scheduler.join()
    assert [type(future.exception()).__name__ for future in futures[1:3]] == ["OutOfRangeError"] * 2
    assert futures[3].result() == [2] and scheduler.reruns == 0
    assert "iterator" in str(ended.exception())


def test_arguments_are_as_they_were_when_submitted(session):
    array, tensor = np.zeros(2), fh.zeros(2, device=PS)
    with fh.Scheduler() as scheduler:
        future = scheduler.submit(fh.add, array, tensor)
        array += 1
        tensor += 1
    assert future.result().tolist() == [0, 0]


@pytest.mark.final_losses
def test_with_no_worker_calls_can_be_cancelled_or_time_out(session):
    scheduler = fh.Scheduler("absent")
    futures = [scheduler.submit(fh.ones, 1) for _ in range(2)]
    assert futures[0].cancel()
    with pytest.raises(TimeoutError, match="unfinished"):
        scheduler.join(timeout=0.05)
    scheduler.close()
    assert not concurrent.futures.wait(futures, 20).not_done and futures[1].cancelled()
    with pytest.raises(FailedPreconditionError, match="closed"):
        scheduler.submit(fh.ones, 1)
    with (
        pytest.raises(WorkerLostError, match="'absent' has had no worker"),
        fh.Scheduler("absent", worker_timeout=0.2) as scheduler,
    ):
        scheduler.submit(fh.ones, 1)


def test_join_does_not_wait_for_a_cancelled_call(session):
    with fh.Scheduler("absent") as scheduler:
        assert scheduler.submit(fh.ones, 1).cancel()
        scheduler.join(timeout=20)


def test_a_make_that_exits_ends_its_call_and_no_other(session):
    with fh.Scheduler() as scheduler:
        scheduler.submit(fh.sum, scheduler.per_worker(sys.exit))
        with pytest.raises(SystemExit):
            scheduler.join(timeout=60)
        assert scheduler.submit(fh.ones, 1).result() == [1]


def test_closing_the_session_ends_the_calls_that_no_worker_will_take(cluster):
    with pytest.raises(RuntimeError, match="'absent' never had a worker"), fh.connect(cluster):
        future = fh.Scheduler("absent").submit(fh.ones, 1)
    assert "session is closed" in str(future.exception(20))


def stop_under_a_call(scheduler, cluster, task, submit):
    """Stops a worker, and returns 20 futures once all but the one that it holds are done."""
    os.kill(cluster.pid(task), signal.SIGSTOP)
    futures = [submit() for _ in range(20)]
    wait_until(lambda: sum(future.done() for future in futures) >= 19)
    return futures


@pytest.mark.final_losses
@pytest.mark.parametrize("has_coordinator", [True, False])
@pytest.mark.sampled
def test_workers_die_and_join_and_then_the_ps_dies(has_coordinator):
    with fh.LocalCluster({"worker": 2, "ps": 1}, auto_restart=False) as cluster:
        target = cluster if has_coordinator else cluster.spec
        with fh.connect(target, token=cluster.token) as session, with_workers(2) as scheduler:
            total, number = fh.Variable(0, device=PS), task_number(scheduler)

            @fh.function
            def add(number):
                total.assign_add(number * 0 + 1)
                return number

            def submit():
                return scheduler.submit(add, number)

            def workers_used():
                return {int(future.result()) for future in [submit() for _ in range(20)]}

            futures = stop_under_a_call(scheduler, cluster, W0, submit)
            os.kill(cluster.pid(W0), signal.SIGKILL)
            assert [future.result() for future in futures] == [1] * 20
            assert (scheduler.reruns, int(total)) == (1, 20)
            session.sync()  # the loss has been dealt with, so there is nothing to raise

            cluster.restart(W0)
            wait_until(lambda: 0 in workers_used())
            if has_coordinator:
                cluster.add_worker()
                wait_until(lambda: 2 in workers_used())

            os.kill(cluster.pid(PS), signal.SIGKILL)
            futures = [submit() for _ in range(10)]
            with pytest.raises(WorkerLostError, match="/job:ps"):
                scheduler.join()
            assert {future.exception().task for future in futures} == {"/job:ps/replica:0/task:0"}
            assert scheduler.reruns == 1


@pytest.mark.final_losses
def test_a_loss_that_only_the_scheduler_has_seen_still_shows_in_the_update_that_it_cost():
    with fh.LocalCluster({"worker": 2, "ps": 1}) as cluster, fh.connect(cluster):
        total, lost = fh.Variable(0.0, device=PS), fh.ones((), device=W0)
        with with_workers(2) as scheduler:
            stop_under_a_call(scheduler, cluster, W0, lambda: scheduler.submit(fh.ones, 1))
            total += lost
            os.kill(cluster.pid(W0), signal.SIGKILL)
        assert scheduler.reruns == 1
        with pytest.raises(WorkerLostError, match="update was skipped"):
            float(total)
        assert float(total) == 0


@pytest.mark.final_losses
@pytest.mark.slow
def test_a_frozen_workers_call_runs_elsewhere_and_a_deadly_call_is_given_up():
    with (
        fh.LocalCluster(3, heartbeat_timeout=SHORT, auto_restart=False) as cluster,
        fh.connect(cluster),
    ):
        with with_workers(3) as scheduler:
            futures = stop_under_a_call(
                scheduler, cluster, W0, lambda: scheduler.submit(fh.ones, 1)
            )
        os.kill(cluster.pid(W0), signal.SIGKILL)
        assert [future.result() for future in futures] == [1] * 20

        def kill(number):
            os.kill(cluster.pid(f"/job:worker/task:{number}"), signal.SIGKILL)
            return fh.ones(1)

        with (
            pytest.raises(WorkerLostError, match="lost 2 workers"),
            with_workers(2, retries=1) as scheduler,
        ):
            scheduler.submit(fh.sum, scheduler.per_worker(kill))


@pytest.mark.parametrize("recover", [True, False])
def test_a_lost_worker_repeats_no_update_and_no_item(recover):
    cluster = farhand.testing.Cluster({"worker": 1, "ps": 1})
    with cluster, fh.connect(cluster, recover=recover), with_workers(1) as scheduler:
        total = fh.Variable(0, device=PS)
        items = scheduler.per_worker(lambda _: map(np.int64, itertools.count()))

        @fh.function
        def step(item):
            total.assign_add(1)
            return item + 0

        seen = [scheduler.submit(step, items).result() for _ in range(2)]
        cluster.freeze(W0)
        caught = scheduler.submit(step, items)
        wait_until(lambda: int(total) == 3)
        cluster.restart(W0)
        seen += [scheduler.submit(step, items).result() for _ in range(2)]
        assert (seen, int(total), scheduler.reruns) == ([0, 1, 3, 4], 5, 0)
        if recover:
            assert caught.result() == 2
        else:
            with pytest.raises(WorkerLostError, match="not run again"):
                scheduler.join()
