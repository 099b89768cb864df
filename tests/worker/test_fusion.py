"""What a worker fuses of its queue, and what stays as it was."""

import contextlib

import numpy as np
import pytest

import farhand as fh
from farhand_core.graphs.fused import Call, Fused, step_of
from farhand_core.ops.elementwise import NEGATIVE
from farhand_core.ops.reductions import SUM
from farhand_server.hardware.memory import Memory
from tests.faults.rig import Gate
from tests.oracle import assert_same
from tests.support import W0, wait_until
from tests.worker.fusion_probes import sweeps

MIB = 1 << 20
GRID = np.random.default_rng(0).random((760, 760))


@pytest.fixture(scope="module")
def tight_cluster():
    plugins = ["tests.worker.fusion_probes", "tests.faults.plugin"]
    with fh.LocalCluster(1, threads=2, memory_limit="64MiB", plugins=plugins) as made:
        yield made


@pytest.fixture
def worker(tight_cluster):
    with fh.connect(tight_cluster) as session, fh.device(W0):
        wait_until(lambda: not session.stats(W0).live_bytes)
        sweeps()
        yield session


@pytest.fixture
def queued(worker, gate):
    """The worker starts on a block's ops only once it has them all."""
    finished = fh.arange(2)
    worker.sync()

    @contextlib.contextmanager
    def block():
        gate(fh.zeros(()))
        yield
        # These are answered as they arrive. By the second, the batch of the first is in the queue.
        finished.numpy()
        finished.numpy()
        gate.open()

    return block


def five_points(a):
    return 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])


def shared(xp, x):
    t = xp.exp(-x)
    return xp.sum(xp.where(t > 0.5, t * t, xp.astype(x < t, x.dtype)))


def framed(xp, x):
    rows = xp.concat([x[1:-1, :1], five_points(x), x[1:-1, -1:]], axis=1)
    return xp.concat([x[:1], rows, x[-1:]])


def written(xp, x):
    y = xp.zeros(x.shape)
    y[1:-1, 1:-1] = five_points(x)
    return y


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(("compute", "size"), [(shared, 8), (framed, 7), (written, 6)])
def test_a_chain_and_what_closes_it_are_one_sweep(queued, compute, size, is_traced):
    x = fh.asarray(GRID)
    with queued():
        y = (fh.function if is_traced else lambda f: f)(lambda x: compute(fh, x))(x)
    assert_same(y, compute(np, GRID), rtol=1e-12)
    assert sweeps() == [size]


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_write_may_overlap_the_operands_of_its_value(queued, is_traced):
    def smoothed(x):
        x = x + 0
        x[1:-1, 1:-1] = five_points(x)
        return x

    x = fh.asarray(GRID)
    with queued():
        y = (fh.function(smoothed) if is_traced else smoothed)(x)
    assert_same(y, smoothed(GRID))
    assert sum(sweeps()) >= 5


def test_a_loop_that_repeats_its_statements_stays_right_when_they_change(worker, queued):
    def relax(xp, a, b):
        kept = []
        for turn in range(12):
            if turn == 5:
                kept.append(b[1:] + 0 if xp is np else b[1:].handle)  # no longer free to overwrite
            source = b if turn == 7 else a.T if turn == 9 else a
            b[1:-1, 1:-1] = five_points(source) + (turn > 9)
            a, b = b, a
        return a, b, kept[0] if xp is np else fh.Tensor(kept[0])

    grids = GRID[:300, :300].copy(), GRID[-300:, -300:].copy()
    tensors, before = [fh.asarray(x) for x in grids], worker.stats(W0).live_tensors
    with queued():
        results = relax(fh, *tensors)
    for actual, expected in zip(results, relax(np, *grids), strict=True):
        assert_same(actual, expected, rtol=0)
    assert worker.stats(W0).live_tensors == before + 1


def test_a_repeated_statement_is_worked_out_only_a_few_times(queued):
    a, b = fh.asarray(GRID[:300, :300]), fh.zeros((300, 300))
    before = int(fh.apply_op("decoded"))
    with queued():
        for _ in range(60):
            b[1:-1, 1:-1] = five_points(a)
            a, b = b, a
    assert int(fh.apply_op("decoded")) - before < 20
    assert sum(sweeps()) > 5 * 60


def test_a_command_is_not_taken_for_a_release_that_earlier_turns_had(worker, tmp_path):
    x, finished = fh.asarray(GRID[:300, :300]), fh.arange(2)
    spares, results = [fh.arange(2) for _ in range(4)], []
    for turn in range(5):
        worker.sync()
        gate = Gate(tmp_path / str(turn))
        gate(finished)
        # Behind two unfinished batches, the statement shares one with the read that follows it.
        finished.numpy()
        finished.numpy()
        results.append((x + 1) * 2)
        del spares[-1:]
        finished.numpy()
        gate.open()
        assert_same(results[-1], (GRID[:300, :300] + 1) * 2)


def test_activations_are_part_of_a_chain(queued):
    x = fh.asarray(GRID)
    with queued():
        y = fh.nn.sigmoid(fh.nn.relu(x - 0.5)) * x
    assert_same(y, 1 / (1 + np.exp(-np.maximum(GRID - 0.5, 0))) * GRID, rtol=1e-12)
    assert sweeps() == [4]


def test_temporaries_take_no_memory(worker, queued):
    x = fh.ones(5 * MIB)  # a second of these would pass the limit
    with queued():
        total = fh.sum((x + 1) * (x + 2))
        x += 1
        x *= 3
    assert (float(total), float(x[-1])) == (6 * 5 * MIB, 6)
    assert sweeps() == [4, 2]
    assert not worker.stats(W0).spilled_bytes


def test_interleaved_chains_finish_one_after_another(worker, queued):
    tiles = [fh.full(MIB // 2, float(number)) for number in range(12)]
    with queued():
        parts = [x + 1 for x in tiles]
        small = fh.ones(3) * 2
        parts = [x * x for x in parts]
        parts = [fh.sum(x) for x in parts]
    assert [float(x) for x in parts] == [MIB // 2 * n * n for n in range(1, 13)]
    assert small.tolist() == [2, 2, 2]
    assert sweeps() == [3] * 12
    assert not worker.stats(W0).spilled_bytes


def test_a_later_write_does_not_reach_an_op_that_was_put_off(queued):
    x, scale = fh.asarray(GRID), fh.asarray([2.0])
    with queued():
        y = x * scale + x
        scale += 1
        z = x[1:] * 2 + 1
        x[1] = 0
    assert_same(y, GRID * 2 + GRID)
    assert_same(z, GRID[1:] * 2 + 1)


@pytest.mark.parametrize("fault", ["2 ** (powers + 0)", "powers + 0 + 1000"])
def test_a_failed_write_names_its_line_and_keeps_the_last_good_values(queued, fault):
    powers = fh.concat([fh.ones(MIB - 1, dtype=fh.int8), fh.asarray([-1], dtype=fh.int8)])
    x = fh.zeros(MIB + 1, dtype=fh.int8)
    with queued():
        exec(compile(f"\nt = {fault}\nx[1:] = t * 2\ndel t", "script", "exec"), dict(locals()))
    with pytest.raises((ValueError, OverflowError), match=r"script.*\b2\b"):
        x.numpy()
    assert not x.numpy().any()


def test_a_cancelled_chain_leaves_its_target_as_it_was(worker, queued):
    x = fh.asarray(GRID)
    with queued():
        x += 1
        x *= x
        worker.cancel()
    with pytest.raises(fh.errors.CancelledError):
        x.numpy()
    assert_same(x, GRID)


def test_a_profile_has_each_fused_op_with_its_share_of_the_time(worker, queued):
    x, before = fh.asarray(GRID), worker.stats(W0).ops_executed
    with fh.profile() as profile:
        with queued():
            y = fh.sum(fh.cos(x * 3))
        y.numpy()
    seconds = {cost.name: cost.seconds for cost in profile.ops}
    assert worker.stats(W0).ops_executed == before + 5
    assert sweeps() == [3]
    assert seconds["cos"] > 0 < min(seconds["multiply"], seconds["sum"])


def test_a_chain_runs_though_nothing_follows_it(tight_cluster, worker):

    x = fh.asarray(GRID)
    y = x * 2 + 1
    with fh.connect(tight_cluster) as other:
        wait_until(lambda: other.stats(W0).live_bytes == 2 * GRID.nbytes)
    assert_same(y, GRID * 2 + 1)


@pytest.mark.parametrize("dtype", ["int64", "int8"])
def test_an_update_is_made_once_though_a_later_op_of_its_chain_fails(queued, dtype):
    x = fh.zeros(100_000, dtype=dtype)
    with queued():
        x += 1
        inverse = x**-1
    with pytest.raises(ValueError, match="negative"):
        inverse.numpy()
    assert_same(x, np.ones(100_000, dtype))


def test_a_sweep_that_breaks_down_fails_what_it_has_overwritten(queued):
    x = fh.zeros(100_000)
    with queued():
        fh.apply_op("break_next_sweep")
        x += 1
        y = x * 2
    for tensor in (y, x):
        with pytest.raises(MemoryError):
            tensor.numpy()


def test_a_sweep_finds_room_for_its_reduction_before_it_overwrites_an_operand():
    x = np.ones((MIB // 2, 2))
    whole, sums = fh.TensorSpec(x.shape, x.dtype), fh.TensorSpec(x.shape[:1], x.dtype)
    steps = step_of(NEGATIVE, [whole], {}, whole), step_of(SUM, [whole], {"axis": 1}, sums)
    fused = Fused(1, [Call(step, (number,)) for number, step in enumerate(steps)], [1, 2])
    memory = Memory(10 * MIB)
    with pytest.raises(MemoryError):
        fused.run([memory.track(x)], [0], memory, bool)
    assert x.min() == 1


def test_a_result_past_the_limit_is_refused_even_if_it_could_be_fused_away(queued):
    x = fh.ones(3000)
    with queued():
        total = fh.sum(x[:, None] * x)
    with pytest.raises(MemoryError, match="multiply"):
        total.numpy()


def test_without_spilling_the_op_that_is_refused_is_the_one_that_would_be_unfused(gate):
    options = {"memory_limit": "64MiB", "spill_limit": 0, "plugins": ["tests.faults.plugin"]}
    with fh.LocalCluster(1, **options) as cluster, fh.connect(cluster), fh.device(W0):
        x = fh.zeros((3 * MIB // 2, 2))
        gate(fh.zeros(()))
        total = fh.sum((x + 1) * (x + 2))
        everywhere = x == 0
        y = x + 3
        selected = x[everywhere]
        late = fh.ones(3 * MIB)
        ballast = fh.ones(MIB)
        x += 1
        sums = fh.sum(x, axis=1)
        gate.open()
        for tensor, op in (total, "add"), (selected, "gather"), (late, "full"), (sums, "sum"):
            with pytest.raises(MemoryError, match=op):
                tensor.numpy()
        assert [float(each.max()) for each in (x, y, ballast)] == [1, 3, 1]
