"""Awaiting, time limits, and reads that go ahead of the queue."""

import asyncio
import contextlib
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import farhand as fh
from farhand._base import background
from farhand.errors import DeadlineExceededError, InvalidArgumentError
from tests.faults.rig import TOKEN, when_blocked
from tests.support import W0, W1, wait_until

LARGE = 200_000


def test_awaiting_gives_what_reading_does(session):
    values = np.arange(LARGE * 2.0)
    mesh = fh.Mesh(session.devices(), min_shard_bytes=0)
    x, sharded = fh.asarray(values, device=W0), mesh.shard(values, "all")
    tree = {
        "small": x[:3] + 1,
        "large": [x, sharded * 2, fh.asarray(values)],
        "others": (x[x < 5], fh.Variable(x[:2]), sharded.sum(), "text"),
    }

    async def main():
        return await fh.fetch_async(tree), await x[7]

    fetched, element = asyncio.run(main())
    np.testing.assert_equal(fetched, fh.fetch(tree))
    assert_array_equal(fetched["large"][1], values * 2)
    assert element == 7


def test_an_awaited_failure_is_raised_and_counts_as_read(session):
    async def main():
        x = fh.ones(3, device=W0)
        with pytest.raises(IndexError, match="test_waits"):
            await x[fh.asarray([7], device=W0)]
        await session.sync_async()

    asyncio.run(main())


def test_many_waits_take_no_threads_and_leave_the_loop_free(session, gate):
    async def main():
        held = gate(fh.ones(LARGE, device=W0))
        await asyncio.to_thread(gate.wait_until_reached)
        threads = threading.active_count()
        reads = [fh.fetch_async(held[: 1 if n % 10 else None] * n) for n in range(100)]
        waiting = asyncio.gather(session.sync_async(), *reads)
        assert await fh.full((), 5, device=W1) == 5
        assert not waiting.done()
        assert threading.active_count() <= threads + 2
        gate.open()
        assert [values[-1] for values in (await waiting)[1:]] == list(range(100))

    asyncio.run(main())


def test_uploads_leave_the_loop_free(session, gate):
    values, mesh = np.arange(LARGE * 2.0), fh.Mesh(session.devices(), min_shard_bytes=0)

    async def main():
        gate(fh.ones(1, device=W0))
        with fh.device(W0):
            uploads = [fh.asarray_async(values), mesh.shard_async(values, "all")]
            tasks = list(map(asyncio.create_task, uploads))
        await asyncio.sleep(0)
        assert await fh.full((), 5, device=W1) == 5
        assert not any(task.done() for task in tasks)
        gate.open()
        return await asyncio.gather(*tasks)

    plain, sharded = asyncio.run(main())
    assert plain.device == W0 and mesh.layout(sharded) == ("all",)
    np.testing.assert_equal(fh.fetch([plain, sharded]), [values, values])


def test_file_ops_leave_the_loop_free(session, gate, tmp_path):
    path = tmp_path / "x.npy"

    async def main():
        held = gate(fh.arange(3, device=W0))
        saving = asyncio.create_task(fh.io.save_async(path, held, device="/job:localhost"))
        await asyncio.sleep(0)
        assert await fh.full((), 5, device=W1) == 5
        assert not saving.done()
        gate.open()
        await saving
        assert (await fh.io.describe_async(path)).shape == (3,)
        with pytest.raises(FileNotFoundError):
            await fh.io.load_async(tmp_path / "y.npy")
        return await fh.io.load_async(path)

    assert asyncio.run(main()).tolist() == [0, 1, 2]


def test_awaited_checkpoints_are_whole_and_in_order_while_training_goes_on(tmp_path):
    variables = [fh.Variable(0), fh.Variable(0)]
    checkpoint = fh.Checkpoint(tmp_path, variables, keep=None)

    async def main():
        assert await checkpoint.restore_async() is None
        saves = []
        with checkpoint._lock:  # as another thread's save would hold it
            for step in range(4):
                saves.append(asyncio.create_task(checkpoint.save_async(step)))
                await asyncio.sleep(0)
                for variable in variables:
                    variable.assign_add(1)
        assert await asyncio.gather(*saves) == checkpoint.steps() == [0, 1, 2, 3]
        restoring = asyncio.create_task(checkpoint.restore_async(2))
        while not restoring.done():
            assert fh.fetch(variables) in ([4, 4], [2, 2])
            await asyncio.sleep(0.001)
        assert restoring.result() == 2 and fh.fetch(variables) == [2, 2]

    asyncio.run(main())


def abandon(saving):
    """Cancels a save whose thread then stands still until this one waits."""
    go, start = threading.Event(), background.start

    async def main():
        task = asyncio.create_task(saving)
        await asyncio.sleep(0)
        task.cancel()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background, "start", lambda work: start(lambda: go.wait() and work()))
        asyncio.run(main())
    when_blocked(go.set)


@pytest.mark.parametrize("call", ["save", "restore"])
def test_a_checkpoint_that_nobody_awaits_any_more_keeps_its_turn(tmp_path, call):
    variable = fh.Variable(1)
    checkpoint = fh.Checkpoint(tmp_path, variable)
    abandon(fh.Checkpoint(tmp_path, variable).save_async())
    variable.assign(2)
    assert (getattr(checkpoint, call)(), int(variable)) == ((2, 2) if call == "save" else (1, 1))


def test_a_file_that_nobody_awaits_any_more_replaces_no_later_one(tmp_path):
    path, threads = tmp_path / "x.npy", set(threading.enumerate())
    abandon(fh.io.save_async(path, fh.asarray(1)))
    fh.io.save(path, fh.asarray(2))
    wait_until(
        lambda: all(x.name != "farhand-background" for x in {*threading.enumerate()} - threads)
    )
    assert np.load(path) == 2


def test_a_restore_and_a_first_step_beside_it_share_the_optimizers_state(tmp_path, monkeypatch):
    variable, optimizer = fh.Variable(1.0), fh.optim.SGD(1.0, momentum=0.5)
    optimizer.state(variable)["velocity"].assign(7)
    fh.Checkpoint(tmp_path, variable, optimizer=optimizer).save()
    optimizer, seen = fh.optim.SGD(1.0, momentum=0.5), []

    def overtaken(variable):
        monkeypatch.undo()
        seen.append(optimizer.state(variable))  # as the other thread's call would
        return optimizer._new_state(variable)

    monkeypatch.setattr(optimizer, "_new_state", overtaken)
    asyncio.run(fh.Checkpoint(tmp_path, variable, optimizer=optimizer).restore_async())
    assert seen[0]["velocity"] == optimizer.state(variable)["velocity"] == 7


@pytest.mark.parametrize("size", [1, LARGE])
def test_reads_time_out_and_can_be_made_again(session, gate, size):
    x = gate(fh.ones(size, device=W0))
    for read in (
        lambda: x.numpy(timeout=0.02),
        lambda: x.item(0, timeout=0.02),
        lambda: x.tolist(timeout=0.02),
        lambda: x[x > 0].numpy(timeout=0.02),
        lambda: x.to_device(fh.Mesh([W0])).numpy(timeout=0.02),
        lambda: x.handle.wait(timeout=0.02),
        lambda: fh.fetch([x], timeout=0.02),
        lambda: session.stats(W0, timeout=0.02),
        lambda: asyncio.run(fh.fetch_async(x, timeout=0.02)),
    ):
        with pytest.raises(DeadlineExceededError, match=r"timed out after 0\.02 s"):
            read()
    with pytest.raises(InvalidArgumentError, match="timeout"):
        x.numpy(timeout=-1)
    gate.open()
    assert_array_equal(x.numpy(timeout=60), np.ones(size))


def test_cancelling_a_request_ends_its_session_and_no_other(shared, session, gate):
    async def request(work):
        async with await fh.connect_async(shared.target, token=TOKEN):
            return await work(fh.ones(2, device=W0))

    async def main():
        stuck = asyncio.create_task(request(gate))
        await asyncio.to_thread(gate.wait_until_reached)
        others = asyncio.gather(*[request(lambda x, n=n: x * n) for n in range(5)])
        stuck.cancel()
        assert [values[0] for values in await others] == list(range(5))
        assert stuck.cancelled()

    asyncio.run(main())
    wait_until(lambda: session.stats(W0).sessions == 1)


def test_a_login_that_outlasts_its_cancelled_request_is_closed(monkeypatch):
    is_logging_in, may_log_in, has_logged_out = (threading.Event() for _ in range(3))
    logins = []  # a tunnel's own thread keeps it from being collected

    @contextlib.contextmanager
    def slow_login():
        is_logging_in.set()
        may_log_in.wait()
        yield
        has_logged_out.set()

    def dialing(*settings):
        logins.append(slow_login())
        return logins[-1]

    async def main():
        request = asyncio.create_task(fh.connect_async("127.0.0.1:1", ssh="login"))
        assert await asyncio.to_thread(is_logging_in.wait, 20)
        request.cancel()
        with pytest.raises(asyncio.CancelledError):
            await request

    monkeypatch.setattr(sys.modules[fh.connect.__module__], "dialing", dialing)
    asyncio.run(main())
    may_log_in.set()
    assert has_logged_out.wait(20)


def test_the_agents_waits_can_be_awaited(shared):
    tasks = [f"/job:client/task:{n}" for n in range(2)]
    first, second = (shared.connect(task=task).manager.coordination_agent for task in tasks)

    async def main():
        value = asyncio.create_task(first.get_async("awaited"))
        await asyncio.gather(*[x.barrier_async("both", tasks=tasks) for x in (first, second)])
        assert not value.done()
        await second.put_async("awaited", 3)
        assert await value == 3
        assert len(await first.wait_for_all_tasks_async({"worker": 2})) == 2
        with pytest.raises(DeadlineExceededError, match="nobody has put"):
            await first.get_async("never", timeout=0.02)

    asyncio.run(main())


def test_as_default_chooses_a_session_for_a_block(shared, session):
    later = shared.connect()
    with session.as_default():
        assert fh.ones(1, device=W0).device == session.devices()[0]
    assert fh.ones(1, device=W0).device == later.devices()[0] != session.devices()[0]


@pytest.mark.parametrize("recover", [True, False])
def test_a_finished_value_is_read_while_a_later_op_runs(shared, gate, recover):
    session = shared.connect(recover=recover)
    mesh = fh.Mesh(session.devices(), min_shard_bytes=0)
    done = [fh.arange(3, device=W0), fh.arange(LARGE, device=W0), fh.arange(LARGE, device=mesh)]
    gate(done[0])
    gate.wait_until_reached()
    expected = [np.arange(x.size) for x in done]
    np.testing.assert_equal(fh.fetch(done, timeout=20), expected)
    done[1] += 1
    gate.open()
    assert_array_equal(done[1].numpy(), expected[1] + 1)


def test_a_read_is_answered_before_the_next_large_op(session, gate, tmp_path):
    later = type(gate)(tmp_path / "later")

    async def main():
        large = fh.ones(LARGE, device=W0)
        x = gate(fh.ones(1, device=W0)) + 1
        later(large)
        read = asyncio.ensure_future(x)
        await asyncio.to_thread(gate.wait_until_reached)
        await large  # so the first read has arrived too, and was too early
        gate.open()
        assert await asyncio.wait_for(read, 20) == 2

    try:
        asyncio.run(main())
    finally:
        later.open()
