"""Workers are killed under programs, which go on with the same values."""

import weakref

import numpy as np
import pytest

import farhand as fh
from farhand._remote.recovery import cuts, planner, uploads
from farhand.errors import CancelledError, OutOfMemoryError, WorkerLostError
from farhand_core.ops.variables import ASSIGN_ADD
from tests.faults.rig import SHORT, Gate, full_name, large, meanwhile
from tests.faults.test_interrupts import interrupt_wait
from tests.recovery import plugin
from tests.recovery.support import copies, cut, host_of
from tests.support import W0, W1, wait_until


def program(pause):
    """Has some of every kind of state on both workers. It calls `pause` with its stage."""
    with fh.device(W0):
        rng = fh.random.default_rng(7)
        data = rng.standard_normal((600, 300))
        uploaded, spooled = fh.asarray(large(1)), fh.asarray(large(17))
        grid = fh.zeros((512, 512))
        view, transposed = grid[::2, 1:], data.T
        weights = fh.Variable(fh.ones(300) / 300)
    optimizer = fh.optim.Adam(0.01)
    other = fh.asarray(np.arange(300.0), device=W1)

    @fh.function
    def loss_of(x):
        return fh.mean(fh.tanh(x @ weights) ** 2)

    for stage in range(4):
        with fh.GradientTape() as tape:
            loss = loss_of(data + rng.uniform(size=300, device=W0))
            pause(stage)
            loss = loss + fh.sum(weights.to_device(W1) * other).to_device(W0)
        optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])
        view += fh.sum(transposed, axis=1)[stage]
        grid += grid.to_device(W1).T.to_device(W0) / 3
        sums = fh.collectives.all_reduce([weights * 1, other])
        other = sums[1] / 2
        spooled[stage] = uploaded[-stage]
    return [x.tobytes() for x in fh.fetch([weights, grid, view, other, loss, spooled[::999]])]


@pytest.mark.parametrize("with_cut", [False, True])
def test_a_program_has_the_same_bits_after_a_kill(pair, session, with_cut, caplog, monkeypatch):
    monkeypatch.setattr(uploads, "MEMORY_BYTES", with_cut * uploads.MEMORY_BYTES)
    expected = program(lambda stage: None)

    def pause(stage):
        if stage == 1 and with_cut:
            cut(session)
        if stage == 2:
            pair.workers[0].kill()

    assert program(pause) == expected
    session.sync()
    (line,) = caplog.messages
    assert line.startswith(full_name(0)) and line.endswith(f"being rebuilt on {full_name(1)}")


def test_a_stream_goes_home_and_survives_the_loss_of_its_stand_in(pair, session, monkeypatch):
    monkeypatch.setattr(planner, "_HOME_SECONDS", 0.05)
    x = fh.asarray(large(2), device=W0)
    y = x.to_device(W1) + 1
    pair.workers[0].kill()
    x += 1
    assert int(x[5]) == 6 and host_of(x) == full_name(1)
    with pytest.raises(WorkerLostError, match="can't stand in for its shared variables"):
        fh.Variable(0, device=W0, shared_name="homeless").numpy()
    pair.workers[0].restart()
    wait_until(lambda: host_of(x) == full_name(0))
    cut(session)
    wait_until(lambda: session.stats(W1).sessions == 1)
    pair.workers[1].kill()
    np.testing.assert_array_equal((x + y).numpy(), 2 * large(2) + 2)


def test_every_kind_of_wait_outlasts_a_kill_and_a_second_one(pair, session, gate):
    pair.start(1, plugins=[plugin.__name__])
    held = gate(fh.asarray(large(), device=W0))
    copied = held.to_device(W1) + 1
    gate.wait_until_reached()
    waits = [
        meanwhile(lambda: held.numpy()[3]),
        meanwhile(lambda: int(copied[2])),
        meanwhile(lambda: int(fh.asarray(large(), device=held.device)[3])),
    ]
    for victim in (0, 2):
        assert host_of(held) == full_name(victim)  # a spare comes before a survivor
        (gate.folder / "reached").unlink()
        pair.workers[victim].kill()
        gate.wait_until_reached()
    gate.open()
    assert [wait.result(20) for wait in waits] == [3, 3, 3]
    pair.workers.pop()


def test_a_read_that_follows_one_at_the_end_of_a_batch_is_answered(pair, session):
    x = fh.ones(2, device=W0)
    x.handle.wait()
    pair.workers[0].freeze()
    read = meanwhile(x.tolist)
    wait_until(lambda: x.device._link.batches.after(0))
    pair.workers[0].kill()
    assert read.result(20) == [1, 1]


def test_effects_happen_once_and_what_was_read_is_not_read_again(pair, session):
    count = fh.Variable(np.zeros(50_000), device=W1, shared_name="count")
    own = fh.Variable(0.0, device=W1)

    @fh.function
    def step():
        count.assign_add(1)
        own.assign_add(count[0])

    total = fh.zeros(50_000, device=W0)
    for _ in range(3):
        step()
        total = total + count.to_device(W0)
    fh.io.save("once.npy", total)
    (pair.root / "once.npy").unlink()
    with fh.connect(pair.target, token=pair.coordinator.settings["token"]):
        fh.Variable(np.zeros(50_000), device=W1, shared_name="count").assign_add(100)
    pair.workers[0].kill()
    assert (float(total[-1]), float(count[-1]), float(own)) == (6, 103, 6)
    assert not (pair.root / "once.npy").exists()
    count.delete()


def test_an_update_that_has_been_routine_happens_once_to_a_shared_variable(pair, session):
    own = fh.Variable(0.0, device=W1)
    for _ in range(3):
        own.assign_add(1.0)
    count = fh.Variable(0.0, device=W1, shared_name="tally")
    for _ in range(3):
        count.assign_add(1.0)
    total = count.to_device(W0) + own.to_device(W0)
    session.sync()
    pair.workers[0].kill()
    assert (float(total), float(count), float(own)) == (6, 3, 3)
    count.delete()


@pytest.mark.usefixtures("replayed")
def test_what_is_gone_raises_and_takes_nothing_else_with_it(pair, session):
    for name in ("same", "changed"):
        np.save(pair.root / f"{name}.npy", large(1))
    same, changed = (fh.io.load(f"{name}.npy", device=W0) for name in ("same", "changed"))
    shared = fh.Variable(2, device=W0, shared_name="doomed")
    updated, variable = fh.ones(3, dtype="int64", device=W0), fh.Variable(1, device=W0)
    updated += changed[:3]
    variable.assign_add(shared)
    elsewhere = changed.to_device(W1)[:3] * shared.to_device(W1)
    tally = fh.Variable(1, device=W1)
    tally.assign_add(elsewhere[2])
    session.sync()
    np.save(pair.root / "changed.npy", large(1) + 1)
    pair.workers[0].kill()
    assert int(same[7]) == 7
    for _ in range(2):  # an older value must not come back in its place
        for x, why in [(updated, "has changed"), (variable, "shared variable"), (shared, "shared")]:
            with pytest.raises(WorkerLostError, match=why) as caught:
                x.numpy()
            assert caught.value.task == full_name(0)
    assert (elsewhere.tolist(), int(tally)) == ([0, 2, 4], 5)
    session.sync()
    shared.assign_add(1)
    with pytest.raises(WorkerLostError, match="shared variable"):
        session.sync()


def test_failures_that_came_by_chance_come_again(pair, session, gate):
    x = fh.zeros(3, device=W0)
    held = gate(x)
    gate.wait_until_reached()
    x += 1
    dropped = held + 1
    session.cancel()
    gate.open()
    with pytest.raises(CancelledError):
        x.numpy()
    with fh.connect(pair.target, token=pair.coordinator.settings["token"]):
        hog = fh.ones(200 << 20, dtype="uint8", device=W0)
        assert int(hog[0])
        x += fh.sum(fh.ones(100 << 20, dtype="uint8", device=x.device) + 0, dtype="uint8") + 50
        with pytest.raises(OutOfMemoryError):
            x.numpy()
    x += 2
    session.sync()
    pair.workers[0].kill()
    assert x.tolist() == [2, 2, 2]
    with pytest.raises(CancelledError):
        dropped.numpy()
    session.sync()


def test_with_no_worker_it_waits_and_can_be_interrupted_and_cancelled(rig, caplog, monkeypatch):
    monkeypatch.setattr(planner, "_QUIET_SECONDS", 0.0)
    (worker,) = rig.start(1)
    session = rig.connect(recover=True)
    x = fh.asarray(large(2), device=W0) + 1
    cut(session)  # its copy is on the worker's own disk
    x += 1
    session.sync()
    worker.kill()
    wait_until(lambda: "waits for one, for up to 60 s" in caplog.text)
    dropped = x * 2
    interrupt_wait(x.numpy)
    session.cancel()
    later = x * 3
    worker.restart()
    assert (int(x[1]), int(later[1])) == (3, 9)
    with pytest.raises(CancelledError):
        dropped.numpy()

    monkeypatch.setattr(planner, "PATIENCE_SECONDS", 0.3)
    worker.kill()
    with pytest.raises(WorkerLostError, match="no worker has come to take over"):
        x.numpy()


def test_with_both_copies_gone_it_says_so(pair, session, monkeypatch):
    monkeypatch.setattr(planner, "_REFUSED_SECONDS", 0.0)
    x = fh.ones(3, device=W0)
    cut(session)
    for worker in pair.workers:
        worker.kill()
    pair.start(1)
    with pytest.raises(WorkerLostError, match="every copy of its tensors is gone"):
        x.numpy()
    pair.workers.pop()


def test_logs_and_copies_stay_small_and_go_with_the_session(pair, session, monkeypatch):
    monkeypatch.setattr(cuts, "LOG_BYTES", 2 << 20)

    wait_until(lambda: all(session.stats(task).sessions == 1 for task in (W0, W1)))
    before, largest = copies(pair), 0
    constant, x = fh.asarray(large(4), device=W0), fh.zeros(1 << 14, dtype="int64", device=W0)
    log, in_memory = x.device._link.log, [session.stats(task).live_bytes for task in (W0, W1)]
    cut(session)
    assert [session.stats(task).live_bytes for task in (W0, W1)] == in_memory
    (part,) = [part.id for part in log.copy.parts if part.nbytes == constant.nbytes]
    for step in range(200):
        x += fh.asarray(np.full(1 << 14, step), device=W0)
        largest = max(largest, log.nbytes)
    cut(session)
    assert largest < 12 << 20 and part in [part.id for part in log.copy.parts]
    wait_until(lambda: len(copies(pair) - before) <= 8, explain=lambda: copies(pair) - before)
    session.close()
    wait_until(lambda: not copies(pair) - before)


def test_a_full_disk_costs_safety_and_no_work(pair, session, monkeypatch, caplog):
    monkeypatch.setattr(cuts, "LOG_BYTES", 1 << 20)
    x = plugin.set_disk(fh.zeros(1 << 14, device=W0), is_full=True)
    for _ in range(60):
        x += fh.asarray(np.ones(1 << 14), device=W0)
    assert float(x[0]) == 60
    wait_until(lambda: "a loss would be final for now" in caplog.text)
    assert x.device._link.log.nbytes < 1 << 20
    pair.workers[0].kill()
    with pytest.raises(WorkerLostError, match=r"no copy could be made.*the disk is full"):
        x.numpy()


@pytest.mark.parametrize("how", ["argument", "variable"])
def test_without_recovery_there_is_no_log(pair, how, monkeypatch):
    monkeypatch.setenv("FARHAND_RECOVER", "0" if how == "variable" else "1")
    pair.connect(**({"recover": False} if how == "argument" else {}))
    assert not hasattr(fh.ones(1, device=W0).device._link, "log")


@pytest.mark.slow
def test_an_op_that_kills_each_worker_fails_alone(rig):
    rig.start(4, coordinator=True, plugins=[plugin.__name__])
    rig.connect(recover=True)
    x = fh.arange(3, device=W0) + 1
    deadly, after = plugin.crash(x), x * 2
    with pytest.raises(WorkerLostError, match="each time that it runs this op") as caught:
        deadly.numpy()
    assert "crash" in str(caught.value) and "test_recovery.py" in str(caught.value)
    assert after.tolist() == [2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["freeze", "partition", "stop"])
def test_a_worker_that_goes_silent_or_is_stopped(rig, fault):
    victim, _ = rig.start(2, coordinator=True, relayed=True, heartbeat_timeout=SHORT)
    session = rig.connect(recover=True)
    expected = program(lambda stage: None)

    def pause(stage):
        if stage == 1:
            cut(session)
        if stage == 2:
            getattr(victim.relay if fault == "partition" else victim, fault)()

    assert program(pause) == expected
    session.sync()


def test_uploads_outlive_the_arrays_and_the_buffers_that_they_came_in(pair, session, monkeypatch):
    monkeypatch.setattr(uploads, "MEMORY_BYTES", 20 << 20)
    array, tensors = large(18).reshape(-1, 64), []
    for layout in (array, array.T, array[::-1]):
        tensors.append((fh.asarray(layout, device=W0), layout.copy()))
        array += 1
    pair.workers[0].kill()
    for tensor, expected in tensors:
        assert np.array_equal(tensor.numpy(), expected)


@pytest.mark.parametrize("memory", [20 << 20, 0], ids=["in memory", "in a file"])
def test_an_upload_takes_over_the_room_of_the_last(pair, session, monkeypatch, memory):
    monkeypatch.setattr(uploads, "MEMORY_BYTES", memory)
    monkeypatch.setattr(uploads, "_ROOM_SECONDS", 60)
    monkeypatch.setattr(uploads, "_large", set())
    monkeypatch.setattr(cuts, "BULK_BYTES", 1 << 20)
    monkeypatch.setattr(cuts, "_LEAST_SECONDS", 60)
    first = fh.asarray(large(17), device=W0)
    session.sync()
    store, link = weakref.ref(uploads._kept()[0].store), first.device._link
    assert not link.log.is_due and not link.log.cut
    second = fh.asarray(large(17)[::-1], device=W0)
    assert [(x.id, x.store) for x in uploads._kept()] == [(second.handle.id, store())]
    assert link.log.bulk == [second.nbytes]
    pair.workers[0].kill()
    assert np.array_equal(first.numpy(), large(17))
    assert np.array_equal(second.numpy(), large(17)[::-1])


def test_a_cut_need_not_wait_for_the_end_of_a_long_queue(pair, session, gate, tmp_path):
    x, last = gate(fh.zeros(2, device=W0)), Gate(tmp_path / "last")
    for step in range(3000):
        x = x.to_device(W1).to_device(W0) + 1 if step % 500 == 0 else x + 1
    x = last(x)
    link = x.device._link
    link.hasten_cut()
    wait_until(lambda: link._cut)
    gate.open()
    wait_until(lambda: link.log.cut)
    last.wait_until_reached()
    (gate.folder / "reached").unlink()
    pair.workers[0].kill()
    wait_until(lambda: host_of(x) == full_name(1))
    last.open()
    assert x.tolist() == [3000, 3000] and not (gate.folder / "reached").exists()


def test_a_profile_tells_of_the_gap(pair, session):
    with fh.profile() as profile:
        x = fh.ones(2, device=W0)
        pair.workers[0].kill()
        assert x.tolist() == [1, 1]
    assert f"{full_name(0)} was lost" in str(profile)


def test_an_upload_to_a_survivor_that_is_under_way_arrives_whole(pair, session, monkeypatch):
    link = fh.ones(2, device=W0).to_device(W1).device._link
    first, move = link.attachment, link.attachment.move

    def move_too_late(*arguments):
        session.sync()  # the tensor is there, with nothing in it
        pair.workers[0].kill()
        wait_until(lambda: first.is_superseded)
        session.sync()
        return move(*arguments)

    monkeypatch.setattr(first, "move", move_too_late)
    assert np.array_equal(fh.asarray(large(1), device=W1).numpy(), large(1))


def test_a_scheduled_update_that_waits_for_the_lost_worker_is_made_once(pair, session, gate):
    total = fh.Variable(0.0, device=W1)
    session.sync()
    step = gate(fh.ones((), device=W0)).to_device(W1)
    # As in a scheduled call, its failure would leave no mark on the variable.
    total.device._execute(ASSIGN_ADD.awaited, [total._cell, step.handle], {}, False)
    gate.wait_until_reached()
    (gate.folder / "reached").unlink()
    pair.workers[0].kill()
    gate.wait_until_reached()
    gate.open()
    session.sync()
    assert float(total) == 1


@pytest.mark.usefixtures("replayed")
def test_rows_that_were_read_ahead_are_checked_when_read_again(pair, session):
    for name in ("rows", "other_rows"):
        np.save(pair.root / f"{name}.npy", np.stack([large(1), large(1) + 1]))
    same, changed = (fh.io.load(f"{x}.npy", device=W0, rows=[1]) for x in ("rows", "other_rows"))
    session.sync()
    np.save(pair.root / "other_rows.npy", np.stack([large(1), large(1)]))
    pair.workers[0].kill()
    np.testing.assert_array_equal(same.numpy()[0], large(1) + 1)
    with pytest.raises(fh.errors.WorkerLostError, match="has changed"):
        changed.numpy()
