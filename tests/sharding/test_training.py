"""Sharded state, and traced steps on a mesh."""

import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from farhand._base.trees import leaves
from farhand._remote import exchange
from farhand._sharding import transfers
from farhand._sharding.programs import Program
from farhand._sharding.steps import Move, Run
from tests.marks import slow
from tests.sharding.support import any_mesh, anyhow, check, traffic

GPT = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt.py"))
WAYS = pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])

# For a matrix that widens, one that doesn't, a table and any vector.
LAYOUTS = {
    "data parallel": [(), (), (), ()],
    "fully sharded": [[("data", "model")]] * 4,
    "tensor parallel": [(None, "model"), ("model",), ("model",), ()],
    "both": [("data", "model"), ("model", "data"), ("model", "data"), ("data",)],
}


def train(wrap, place, place_batch):
    fh.random.seed(0)
    weights = GPT["new_weights"](16, 4, 8, 1, place=place)
    optimizer = fh.optim.Adam(0.01, weight_decay=0.1, epsilon=1e-4)

    @wrap
    def step(tokens):
        loss, gradients = fh.value_and_grad(GPT["loss"])(weights, tokens)
        optimizer.apply(gradients, weights)
        return loss, gradients["blocks"]

    results = [step(place_batch(GPT["batch"](number, 4, 4, 16))) for number in range(3)]
    return [float(loss) for loss, _ in results], weights, results[-1][1], optimizer


@WAYS
@pytest.mark.parametrize("name", [name if name == "both" else slow(name) for name in LAYOUTS])
def test_one_loop_trains_in_every_layout(grid, name, wrap):
    def place(x):
        kind = 3 if x.ndim == 1 else 0 if x.shape[0] < x.shape[1] else 1 + (x.shape[0] == 16)
        return grid.shard(x, *LAYOUTS[name][kind])

    with fh.device("/job:localhost"):
        expected, plain, *_ = train(lambda f: f, fh.asarray, fh.asarray)
    with grid:
        losses, weights, gradients, optimizer = train(wrap, place, lambda x: grid.shard(x, "data"))
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    np.testing.assert_allclose(weights["words"].numpy(), plain["words"].numpy(), atol=1e-4)

    def layouts(tree):
        return list(map(grid.layout, leaves(tree)))

    assert layouts(gradients) == layouts(weights["blocks"])
    up = weights["blocks"][0]["up"]
    assert grid.layout(optimizer.state(up)["square"]) == grid.layout(up)


@pytest.fixture
def calls(monkeypatch):
    """Lists the programs that are queued, each as its steps."""
    found, init, run = [], Program.__init__, Program.run

    def noting(self, devices, steps, *others):
        self.steps = steps
        init(self, devices, steps, *others)

    monkeypatch.setattr(Program, "__init__", noting)
    monkeypatch.setattr(Program, "run", lambda self, *x: found.append(self.steps) or run(self, *x))
    return found


def layers(mesh, count, width, *layout):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(count, width, width)) / width**0.5
    weights, optimizer = [fh.Variable(mesh.shard(x, *layout)) for x in arrays], fh.optim.Adam()

    def loss(weights, x):
        for w in weights:
            x = fh.tanh(x @ w)
        return fh.sum(x * x)

    return lambda x: optimizer.apply(fh.grad(loss)(weights, x), weights)


def test_a_traced_step_is_one_call_and_reduces_while_it_goes_on(session, calls):
    mesh = fh.Mesh(session.devices()[:2])
    step, x = fh.function(layers(mesh, 6, 8)), mesh.shard(np.ones((64, 8)), "all")
    step(x)
    calls.clear()
    step(x)
    (steps,) = calls
    busy = 0
    for place, move in enumerate(steps):
        if type(move) is Move:
            use = next(n for n, later in enumerate(steps) if move.results[0] in later.reads)
            busy += any(type(x) is Run and "matmul" in x.op.name for x in steps[place:use])
    assert busy >= 8  # of 12: the last gradient has nothing left to overlap with


def test_an_eager_backward_pass_goes_on_while_it_reduces(session, monkeypatch):
    mesh, queued, submit = fh.Mesh(session.devices()[:2]), [], exchange.Queues.submit

    def noting(self, shares):
        shares = list(shares)
        queued.extend(shares[0] if shares else ())
        submit(self, shares)

    monkeypatch.setattr(exchange.Queues, "submit", noting)
    step, x = layers(mesh, 6, 8), mesh.shard(np.ones((64, 8)), "all")
    step(x)
    queued.clear()
    step(x)
    receives = [place for place, word in enumerate(queued) if word == exchange.RECEIVE][-6:]
    last_places = {word: place for place, word in enumerate(queued)}
    uses = [last_places[queued[place + 3]] for place in receives]
    assert all(use > following for use, following in zip(uses, receives[1:], strict=False))


def test_an_eager_step_of_all_variables_is_agreed_once(session):
    mesh, optimizer = fh.Mesh(session.devices()[:2]), fh.optim.SGD(0.5, 0.9)
    weights = [fh.Variable(mesh.shard(np.ones(4), "all")) for _ in range(5)]
    gradients = [mesh.shard(np.full(4, 2.0), "all") for _ in weights]
    with traffic(session) as sent:
        optimizer.apply(gradients, weights)
    assert max(sent.messages) == 1
    gradients[3] = gradients[3] * mesh.shard(np.ones(2))[mesh.shard(np.array([0, 0, 0, 9]), "all")]
    optimizer.apply(gradients, weights)
    with pytest.raises(IndexError):
        weights[0].numpy()
    for w in weights:
        check(w, np.zeros(4))


def test_a_gradient_on_its_way_can_be_read_and_moved(session):
    mesh, other, seen = fh.Mesh(session.devices()[:2]), fh.Mesh(session.devices()[2:]), []
    ways = [lambda g: g, lambda g: g.to_device(other), lambda g: g[1:] + 0, lambda g: g.T.copy().T]

    @fh.custom_gradient
    def watched(w):
        def backward(g):
            seen.append(ways[len(seen)](g).numpy())
            return g

        return w, backward

    x, w = mesh.shard(np.ones((6, 3)), "all"), mesh.shard(np.ones((3, 2)))
    for _ in ways:
        check(fh.grad(lambda w: fh.sum(x @ watched(w)))(w), np.full((3, 2), 6.0))
    assert all((g == 6).all() for g in seen)


def test_a_traced_step_brings_weights_before_they_are_needed(session, calls):
    mesh = fh.Mesh(session.devices()[:2])
    fh.function(layers(mesh, 6, 8, "all"))(mesh.shard(np.ones((64, 8)), "all"))
    first = next(n for n, x in enumerate(calls[-1]) if type(x) is Run and "matmul" in x.op.name)
    assert sum(type(x) is Move for x in calls[-1][:first]) >= 12


def small_gpt(mesh):
    weights = GPT["new_weights"](64, 32, 64, 3, place=lambda x: mesh.shard(x, "all"))
    optimizer = fh.optim.Adam()
    return lambda x: optimizer.apply(fh.grad(GPT["loss"])(weights, x), weights)


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (lambda mesh: layers(mesh, 8, 128, "all"), np.ones((1024, 128))),
        (small_gpt, GPT["batch"](0, 16, 32, 64)),
    ],
    ids=["layers", "gpt"],
)
def test_a_traced_step_takes_no_more_memory_than_an_eager_one(model, batch):
    peaks = []
    with fh.LocalCluster(2, threads=1) as cluster, fh.connect(cluster) as session:
        mesh = fh.Mesh(session.devices())
        step, x = model(mesh), mesh.shard(batch, "all")
        for run in (step, fh.function(step)):
            for _ in range(2):
                run(x)
                session.sync()
            peaks.append(max(session.stats(device).peak_bytes for device in mesh.devices))
    eager, either = peaks
    assert either <= eager + (128 << 10)  # a weight counts from when it happens to arrive


def test_an_eager_backward_pass_frees_each_layer_as_it_goes(session):
    mesh, held = fh.Mesh(session.devices()[:2]), []

    @fh.custom_gradient
    def watched(x):
        return x, lambda g: held.append(sum(x() is not None for x in activations)) or g

    def loss(x, w):
        x = watched(x)
        for _ in range(6):
            x = fh.tanh(x @ w)
            activations.append(weakref.ref(x.handle))
        return fh.sum(x)

    activations = []
    fh.grad(loss)(mesh.shard(np.ones((4, 3)), "all"), mesh.shard(np.eye(3)))
    assert held[0] <= 1


def recurrent(mesh, steps, *layout):
    rng = np.random.default_rng(0)
    w, optimizer = fh.Variable(mesh.shard(rng.normal(size=(3, 3)), "all")), fh.optim.Adam(0.1)
    xs = mesh.shard(rng.normal(size=(steps, 4, 3)), *layout)

    def loss(w):
        _, ys = fh.scan(lambda h, x: (fh.tanh(h @ w + x), h * 2), xs[0] * 0, xs)
        return fh.sum(ys**2)

    def step():
        value, gradient = fh.value_and_grad(loss)(w)
        optimizer.apply(gradient, w)
        return value

    return step


@pytest.mark.parametrize("layout", [(None, "all"), ("all",)], ids=["batch", "time"])
@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.sampled
def test_a_scan_and_its_gradient_are_one_call(mesh, calls, monkeypatch, layout, is_long):
    if is_long:
        monkeypatch.setattr("farhand._sharding.stretches.MAX_UNROLLED", 10)
    eager, traced = recurrent(mesh, 4, *layout), fh.function(recurrent(mesh, 4, *layout))
    for _ in range(3):
        expected = float(eager())
        calls.clear()
        np.testing.assert_allclose(float(traced()), expected)
    assert (len(calls) == 1) != is_long


def test_a_long_scan_waits_once_and_leaves_its_operands_alone(mesh, calls, monkeypatch):
    monkeypatch.setattr("farhand._sharding.stretches.MAX_UNROLLED", 10)
    reads, download = [], transfers.download
    monkeypatch.setattr(transfers, "download", lambda x: reads.append(x) or download(x))
    start, xs = mesh.shard(np.ones(3), "all"), mesh.shard(np.ones((9, 3)), None, "all")
    traced = fh.function(lambda h, xs: fh.scan(lambda h, x: (h + x, h), h, xs)[1])
    traced(start, xs)
    reads.clear(), calls.clear()
    ys = traced(start, xs)
    assert len(reads) == 1 and len(calls) < 2 * 9
    check(ys, np.ones((9, 3)).cumsum(0))
    check(start, np.ones(3))


def test_a_body_that_values_choose_is_one_call(mesh, calls):
    def halved(x):
        def body(x):
            return fh.cond(fh.sum(x) > 40, lambda: fh.sqrt(x * x) / 4 + 0, lambda: x / 2 + 1 - 1)

        return fh.while_loop(lambda x: fh.max(x) - 1 > 1, body, (x,))

    traced, x = fh.function(halved), mesh.shard(np.full(6, 32.0), "all")
    traced(x)
    calls.clear()
    (result,) = traced(x)
    assert len(calls) <= 3 + 2 * 2 + 1  # three conditions, and two steps with a branch in each
    check(result, np.full(6, 2.0))


def test_large_lookups_wait_for_nothing_in_a_trace(session, calls):
    rng = np.random.default_rng(0)

    def f(table, ids, rows):
        added = table.copy()
        added[ids] = rows
        return table[ids], added, fh.grad(lambda t: fh.sum(t[ids] * rows))(table)

    for _ in range(4):
        mesh = fh.Mesh(session.devices()[: rng.integers(2, 5)], min_shard_bytes=0)
        table, ids = rng.normal(size=(9, 2)), rng.integers(-9, rng.choice([-7, 9]), size=(3, 4))
        arrays = table, ids, rng.normal(size=(3, 4, 2))
        given, traced = [anyhow(mesh, x, rng) for x in arrays], fh.function(f)
        traced(*given)
        calls.clear()
        found = traced(*given)
        assert len(calls) == 1
        with fh.device("/job:localhost"):
            expected = [x.numpy() for x in f(*map(fh.asarray, arrays))]
        for x, array in zip(found, expected, strict=True):
            check(x, array, atol=1e-12)
    with pytest.raises(IndexError):
        fh.function(lambda t, i: t[i])(given[0], mesh.shard(ids + 18, "all")).numpy()


def test_a_solver_exchanges_once_for_each_product(session):
    mesh, rng = fh.Mesh(session.devices()[:2]), np.random.default_rng(0)
    matrix, vector = rng.normal(size=(1024, 1024)), rng.normal(size=1024)
    a, p = (fh.asarray(x, device=mesh) for x in (matrix, vector))
    with traffic(session) as sent:
        q = a @ p
        q = q / fh.sum(q * p) * fh.sum(q * q)
    assert max(sent.messages) == 1
    product = matrix @ vector
    check(q, product / (product @ vector) * (product @ product), rtol=1e-9)


def test_what_values_decide_splits_a_function(mesh):
    def f(x):
        y = fh.exp(x) + fh.asarray([1.0, 2, 3, 4, 5, 6])
        kept = fh.sum(y[y > 5] * 2)
        same = fh.cond(kept > 0, lambda: x, lambda: -x)
        return fh.sum(same * y) + kept, x

    traced = fh.function(f)
    for array in np.random.default_rng(0).normal(size=(3, 6)):
        x = mesh.shard(array, "all")
        np.testing.assert_allclose(float(traced(x)[0]), float(f(x)[0]))
        np.testing.assert_array_equal(x.numpy(), array)


def test_an_error_names_its_line_in_the_function(mesh):
    def f(table, rows):
        doubled = table * 2
        return fh.nn.cross_entropy(doubled, rows)

    given = mesh.shard(np.ones((3, 4)), "all"), mesh.shard(np.array([0, 9, 1]), "all")
    line = f.__code__.co_firstlineno + 2
    with pytest.raises(IndexError, match=rf"cross_entropy on .*test_training.py:{line}"):
        float(fh.function(f)(*given))


@WAYS
def test_an_embedding_moves_only_the_rows_that_are_used(session, wrap):
    mesh = fh.Mesh(session.devices(), min_shard_bytes=1 << 14)
    ids = np.random.default_rng(0).integers(-20_000, 20_000, size=(8, 32))
    table, optimizer = fh.Variable(fh.ones((20_000, 32), device=mesh)), fh.optim.SGD(0.25)

    @wrap
    def step(ids):
        optimizer.apply(fh.grad(lambda t: fh.sum(fh.nn.embedding(t, ids) ** 2))(table), table)

    with traffic(session) as sent:
        step(mesh.shard(ids, "all"))
    assert sum(sent.bytes) < 3 * ids.size * 32 * 8
    expected = np.ones((20_000, 32))
    np.add.at(expected, ids, -0.5)
    np.testing.assert_array_equal(table.numpy(), expected)


def test_top_k_of_any_layout(session):
    rng = np.random.default_rng(0)
    for k in (1, 3, 7, 9):
        array, axis = rng.integers(5, size=(9, 10)), int(rng.integers(2))
        values, positions = fh.top_k(anyhow(any_mesh(session, rng), array, rng), k, axis=axis)
        order = np.argsort(-array, axis, stable=True).take(range(k), axis)
        check(positions, order)
        check(values, np.take_along_axis(array, order, axis))
