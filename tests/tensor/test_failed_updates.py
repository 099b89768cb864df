"""A failed update is raised by the next read of its target, which then has its last good values."""

import numpy as np
import pytest

import farhand as fh
from farhand.errors import CancelledError, WorkerLostError
from farhand_core.memory import ownership
from tests.support import PS, W0, W1, wait_until
from tests.together.training import components

START = [[1.0, 2.0], [3.0, 4.0]]

UPDATES = [
    "x += bad",
    "x *= bad",
    "x += bad.astype(fh.float64)",
    "x[0] = bad",
    "x[0] -= bad",
    "x[1, 1] += bad[0]",
    "x.T[1:] *= bad",
    "x[[1, 0], [0, 0]] = bad",
    "x[[1, 0], [0, 0]] += bad",
    "x[x > 2] = bad[0]",
    "np.add(x, bad, out=x)",
]


def failed(device=W0):
    return fh.ones(2, fh.float32, device=device)[fh.asarray([0, 7], device=device)]


def run(statement, x, bad):
    if "x.T[1:]" in statement and isinstance(x, fh.Variable):
        statement = "part = x.T; part *= bad"
    exec(statement, {"fh": fh, "np": np}, {"x": x, "bad": bad})


@pytest.mark.parametrize("statement", UPDATES)
@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
@pytest.mark.parametrize("source", [W0, W1])
def test_the_next_read_raises_and_the_one_after_has_the_old_values(
    session, make, statement, source
):
    x = make(START, dtype=fh.float32, device=W0)
    run(statement, x, failed(source))
    x += 100
    derived = x * 2
    with pytest.raises(IndexError, match="update was skipped"):
        x.numpy()
    assert x.tolist() == START
    assert x.to_device(W1).tolist() == START
    with pytest.raises(IndexError):
        derived.numpy()
    x += 1
    assert x.tolist() == [[2, 3], [4, 5]]


def test_views_and_remembered_copies_come_back_with_their_tensor(session):
    x, large = fh.asarray(START, device=W0), fh.zeros((9, 2, 2), device=W1)
    before = x[0]
    x += failed()
    after, again = x.T[1], x[0]
    with fh.device(W1):
        elsewhere = x[1]
    for each in (before, after, again, elsewhere, x + large):
        each + 1
    with pytest.raises(IndexError):
        after.numpy()
    assert fh.fetch([before, after, again, elsewhere])[1].tolist() == [2, 4]
    assert (before.tolist(), elsewhere.tolist()) == (START[0], START[1])
    assert (x + large)[0].tolist() == START


def test_a_backward_pass_does_not_use_a_copy_of_a_tensor_from_while_it_was_failed(session):
    weights, x = fh.asarray(START, device=W0), fh.ones((2, 2), device=W1)
    weights += failed()
    with fh.device(W1), pytest.raises(IndexError):
        (x * weights).numpy()
    (gradient,) = fh.vjp(lambda x: x * 2, x)[1](weights)
    assert gradient.tolist() == [[2, 4], [6, 8]]


def test_a_running_total_keeps_its_last_good_value(session):
    total = fh.ones(3, fh.float32, device=W0).sum()
    total += failed().sum()
    with pytest.raises(IndexError):
        float(total)
    assert float(total) == 3


def test_one_error_tells_of_all_that_it_kept_from_being_updated(session):
    weights = [fh.Variable([1.0, 1.0], device=device) for device in (W0, W1, PS)]
    bad = failed()
    fh.optim.Adam(0.1).apply([bad] * 3, weights)
    with pytest.raises(IndexError):
        bad.numpy()
    assert [w.tolist() for w in weights] == [[1, 1]] * 3


@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
def test_sync_tells_of_an_update_whose_operand_was_known_to_have_failed(session, make):
    x, bad = make([1.0, 2.0], device=PS), failed()
    with pytest.raises(IndexError):
        bad.numpy()
    x += bad
    with pytest.raises(IndexError, match="update was skipped"):
        session.sync()
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
def test_on_a_parallel_device(session, make):
    pair = fh.ParallelDevice([W0, W1])
    x = make(pair.pack([np.ones(2, np.float32), np.zeros(2, np.float32)]))
    row = x[:1]
    x += pair.pack([failed(), failed()]).astype(fh.float64)
    with pytest.raises(IndexError):
        session.sync()
    assert [part.tolist() for part in components(x)] == [[1, 1], [0, 0]]
    assert [part.tolist() for part in components(row)] == [[1], [0]]


def test_a_traced_step_damages_only_what_it_updates(session):
    read, written = (fh.Variable([1.0, 2.0], device=W0) for _ in range(2))
    step = fh.function(lambda rows: (written.assign_add(read[rows]), None)[1])
    step(fh.asarray([0, 7], device=W0))
    assert read.tolist() == [1, 2]
    with pytest.raises(IndexError):
        written.numpy()
    step(fh.asarray([1, 0], device=W0))
    assert written.tolist() == [3, 3]


def test_only_the_session_whose_update_failed_sees_it_in_a_shared_variable(cluster, session):
    mine, alias = (fh.Variable([1.0, 2.0], shared_name="damaged", device=PS) for _ in range(2))
    mine += failed()
    session.stats(PS)
    with fh.connect(cluster):
        theirs = fh.Variable([0.0, 0.0], shared_name="damaged", device=PS)
        assert theirs.assign_add(1).tolist() == [2, 3]
    with pytest.raises(IndexError):
        alias.numpy()
    assert mine.tolist() == [2, 3]
    mine.delete()


@pytest.mark.parametrize("mode", ["tape", "forward"])
def test_no_derivative_passes_through_an_update_that_was_taken_back(session, mode):
    x = fh.asarray([1.0, 2.0], device=W0)
    recorder = fh.GradientTape() if mode == "tape" else fh.ForwardAccumulator(x, fh.ones_like(x))
    with recorder:
        if mode == "tape":
            recorder.watch(x)
        y = x * 3
        y[0] = failed()[0]
        with pytest.raises(IndexError):
            y.numpy()
        total = y.sum()
    assert float(total) == 9
    with pytest.raises(IndexError):
        (recorder.gradient(total, x) if mode == "tape" else recorder.jvp(total)).numpy()


@pytest.mark.final_losses
@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
def test_a_lost_value_that_is_written_into_two_elements(rig, make):
    _, doomed = rig.start(2)
    rig.connect()
    x, lost = make(START, device=W0), fh.ones(2, device=W1)
    doomed.kill()
    x[0] = lost
    with pytest.raises(WorkerLostError):
        x.numpy()
    assert x.tolist() == START


@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
def test_sync_tells_of_an_update_that_follows_a_cancelled_one(session, make):
    endless = fh.function(lambda n: fh.while_loop(lambda n: n >= 0, lambda n: (n + 1,), (n,)))
    x = make(START, device=W0)
    session.sync()
    endless(fh.asarray(0, device=W0))
    x += 1
    session.cancel()
    session.sync()
    x += 1
    with pytest.raises(CancelledError, match="update was skipped"):
        session.sync()
    assert x.tolist() == START


@pytest.fixture(scope="module")
def small_cluster(tmp_path_factory):
    root = str(tmp_path_factory.mktemp("root"))
    with fh.LocalCluster(1, memory_limit="32MiB", spill_limit=0, data_root=root) as cluster:
        yield cluster


class TestWithLittleMemory:
    @pytest.fixture(autouse=True)
    def small(self, small_cluster):
        with fh.connect(small_cluster) as session, fh.device(W0):
            wait_until(lambda: not session.stats(W0).live_bytes)
            yield session

    @pytest.mark.parametrize("statement", ["x -= 0.1 * fh.roll(x, 1)", "x[:] -= 1", "x += x[::-1]"])
    def test_an_update_that_finds_no_room(self, statement):
        x = fh.full(6_000_000, 5.0, fh.float32)
        exec(statement, {"fh": fh}, {"x": x})
        with pytest.raises(MemoryError):
            float(x[0])
        assert (float(x.min()), float(x.max())) == (5, 5)

    def test_a_variable_whose_gradient_finds_no_room_is_not_saved_untrained(self):
        w = {"big": fh.Variable(fh.zeros((1500, 2000))), "small": fh.Variable(0.0)}
        x, checkpoint = fh.full((1, 1500), 0.1), fh.Checkpoint("run", w)
        with fh.GradientTape() as tape:
            loss = fh.mean((x @ w["big"] + w["small"] - 1) ** 2)
        fh.optim.SGD(0.1).apply(tape.gradient(loss, w), w)
        with pytest.raises(MemoryError):
            checkpoint.save()
        assert checkpoint.steps() == []
        assert float(w["big"][0, 0]) == 0

    def test_adam_works_once_there_is_room_for_its_state(self, small):
        w, gradient = fh.Variable(fh.zeros(1 << 19)), fh.ones(1 << 19)
        optimizer, ballast = fh.optim.Adam(0.1), fh.ones(22 << 17)
        optimizer.apply(gradient, w)
        with pytest.raises(MemoryError):
            small.sync()
        del ballast
        for _ in range(3):
            optimizer.apply(gradient, w)
        assert float(w[0]) == pytest.approx(-0.3)


def test_a_value_is_exclusive_until_anything_else_holds_it():
    def ask(holder):
        return [ownership.is_writable(ownership.FIRST, holder) for _ in range(200)][::199]

    holder = [np.zeros(3)]
    assert ask(holder) == [True, True]
    for hold in (lambda x: x, lambda x: x[1:], memoryview):
        held = hold(holder[0])
        assert ask(holder) == [False, False]
        del held
    assert ask(holder) == [True, True]
