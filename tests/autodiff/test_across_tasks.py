"""Where derivative ops run, and what travels."""

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh
from farhand._remote.device import RemoteDevice
from farhand._runtime.dispatch import execute
from farhand._runtime.scope import Scope, entered
from tests.support import PS, W0, W1


def task_of(tensor):
    return str(tensor.device).replace("/replica:0", "").removesuffix("/device:CPU:0")


@pytest.fixture
def copies(monkeypatch):
    """The size in bytes of each tensor that is copied to a worker from another device."""
    sizes = []
    copy_in = RemoteDevice._copy_in

    def counted(device, handle):
        sizes.append(handle.spec.nbytes)
        return copy_in(device, handle)

    monkeypatch.setattr(RemoteDevice, "_copy_in", counted)
    return sizes


def two_layers(first, second, x, tasks=(W0, W1)):
    with fh.device(tasks[0]):
        hidden = fh.tanh(x @ first)
    with fh.device(tasks[1]):
        return fh.sum(fh.sin(hidden @ second))


def model(device):
    rng = np.random.default_rng(0)
    return [fh.Variable(rng.normal(size=shape), device=device) for shape in ((3, 4), (4, 2))]


def test_backward_ops_run_where_their_forward_ops_did(session, monkeypatch):
    weights, x = model(PS), fh.ones((5, 3), device=W0)
    with fh.GradientTape() as tape:
        loss = two_layers(*weights, x)
    ran = []

    def spy(op, *rest):
        result = execute(op, *rest)
        ran.append((op.name, task_of(result)))
        return result

    with monkeypatch.context() as patch, entered(Scope(None, None, spy)), fh.device(PS):
        patch.setattr(RemoteDevice, "_download", lambda *_: pytest.fail("a value came here"))
        gradients = tape.gradient(loss, weights)
    assert [task for name, task in ran if "matmul" in name] == [W1, W1, W0]
    assert {name for name, task in ran if task == PS} == {"to_device"}
    assert list(map(task_of, gradients)) == [PS, PS]
    local = fh.grad(two_layers, (0, 1))(*model(None), fh.ones((5, 3)), ["/job:localhost"] * 2)
    for ours, wanted in zip(gradients, local, strict=True):
        assert_allclose(ours, wanted)


def test_only_gradients_travel_backwards(session, copies):
    weights = model(PS)
    with fh.GradientTape() as tape:
        loss = two_layers(*weights, fh.ones((5, 3), device=W0))
    copies.clear()
    tape.gradient(loss, weights)
    assert sorted(copies) == [8 * size for size in (4 * 2, 3 * 4, 5 * 4)]


def test_derivatives_are_exempt_from_the_copy_policy(session):
    def f(x):
        there = x.to_device(W1)
        return fh.sum(fh.sin(there)).to_device(W0) + fh.sum(x * x)

    x = fh.asarray([1.0, 2.0], device=W0)
    session.copy_policy = "explicit"
    gradient, product = fh.jvp(fh.grad(f), (x,), ([1.0, 1.0],))
    assert task_of(gradient) == task_of(product) == W0
    assert_allclose(gradient, np.cos([1, 2]) + np.array([2, 4]))
    assert_allclose(product, 2 - np.sin([1, 2]))


def test_a_copy_that_the_forward_pass_warned_of_is_not_warned_of_again(session):
    weights = model(PS)
    session.copy_policy = "warn"
    with pytest.warns(UserWarning, match="copied"), fh.GradientTape() as tape:
        loss = two_layers(*weights, fh.ones((5, 3), device=W0))
    session.copy_policy = "explicit"
    assert np.isfinite(tape.gradient(loss, weights)[0].numpy()).all()


def test_second_order_across_tasks(session):
    args = [fh.asarray(v.numpy(), device=PS) for v in model(None)]
    fh.check_gradients(two_layers, (*args, np.ones((5, 3))))


def test_a_local_source_gets_a_local_gradient(session):
    gradient = fh.grad(lambda x: fh.sum(x * fh.arange(2.0, device=W0)))(np.ones(2))
    assert "localhost" in str(gradient.device)
    assert_array_equal(gradient, [0, 1])


@pytest.mark.parametrize("optimizer", [fh.optim.SGD, fh.optim.Adam])
def test_only_an_embeddings_touched_rows_travel_and_change(session, copies, optimizer):
    rows, width = 50_000, 16
    table = fh.Variable(fh.ones((rows, width), device=PS))
    optimizer = optimizer(0.5, momentum=0.9) if optimizer is fh.optim.SGD else optimizer(0.5)
    nothing = fh.SparseGradient([0], np.zeros((1, width)), table.shape)
    optimizer.apply(nothing, table)  # its state takes memory at the first step
    before = session.stats(PS).live_bytes
    with fh.device(W0):
        with fh.GradientTape() as tape:
            loss = fh.sum(fh.nn.embedding(table, [[7, 3], [7, 9]]) ** 2) + fh.sum(table[[11]])
        gradient = tape.gradient(loss, table)
        optimizer.apply(gradient, table)
        table.assign_sub(0.1 * gradient)
    assert isinstance(gradient, fh.SparseGradient)
    assert max(copies) == 4 * width * 8
    assert session.stats(PS).live_bytes - before < 4096
    assert_array_equal(np.flatnonzero((table.numpy() != 1).any(axis=1)), [3, 7, 9, 11])
    assert_array_equal(gradient[[3, 7, 9, 11, 12], 0], [2, 4, 2, 1, 0])


def test_a_table_that_is_also_used_whole_gets_a_dense_gradient(device):
    gradient = fh.grad(lambda t: fh.sum(t[[1, 1]]) + fh.sum(t))(fh.Variable(np.ones((3, 1))))
    assert_array_equal(gradient, [[1], [3], [1]])


def test_sparse_gradients_as_tensors():
    g = fh.SparseGradient([2, 0, 2], np.ones((3, 2)), (3, 2))
    dense = np.array([[1, 1], [0, 0], [2, 2]])
    for sparse, wanted in [(-g, -dense), (g / 2, dense / 2), (3 * g + g, 4 * dense)]:
        assert isinstance(sparse, fh.SparseGradient)
        assert_array_equal(sparse, wanted)
    assert_array_equal(g.T @ g + 1, dense.T @ dense + 1)
    with pytest.raises(ValueError, match="read-only"):
        g[0] = 1
    with pytest.raises(ValueError, match="not a row"):
        fh.SparseGradient([0], np.ones((3, 2)), (3, 2))


@pytest.mark.parametrize("steps", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_training_leaves_tensors_and_memory_flat(cluster, session, steps):
    weights, x = model(W0), fh.ones((5, 3), device=W0)
    optimizer = fh.optim.Adam(1e-3)
    processes = [psutil.Process(), psutil.Process(cluster.pid(W0))]

    def train(count):
        for step in range(count):
            optimizer.learning_rate *= 0.9999
            loss, gradients = fh.value_and_grad(two_layers, (0, 1))(*weights, x, (W0, W0))
            optimizer.apply(gradients, weights)
            if step % 50 == 0:
                float(loss)
        del loss, gradients
        stats = session.stats(W0)
        return (stats.live_tensors, stats.live_bytes), [p.memory_info().rss for p in processes]

    live_before, resident_before = train(300)
    live_after, resident_after = train(steps)
    assert live_after == live_before
    assert max(np.subtract(resident_after, resident_before)) < 3 << 20
