import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neural_network import _stochastic_optimizers as reference

import farhand as fh
from farhand.optim import SGD, Adam
from tests.support import PS, W0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: SGD(0.1), lambda x: reference.SGDOptimizer(x, 0.1, momentum=0)),
        (lambda: SGD(0.1, 0.9), lambda x: reference.SGDOptimizer(x, 0.1, nesterov=False)),
        (lambda: SGD(0.1, 0.9, nesterov=True), lambda x: reference.SGDOptimizer(x, 0.1)),
        (lambda: Adam(0.1, epsilon=0), lambda x: reference.AdamOptimizer(x, 0.1, epsilon=0)),
    ],
)
def test_steps_match_scikit_learns(device, ours, theirs):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(3, 2)), rng.normal(size=())[...]]
    variables = [fh.Variable(array) for array in arrays]
    optimizer, oracle = ours(), theirs(arrays)
    for _ in range(10):
        gradients = [rng.normal(size=array.shape) for array in arrays]
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        oracle.update_params(arrays, gradients)
    for variable, array in zip(variables, arrays, strict=True):
        assert_allclose(variable, array)


@pytest.mark.parametrize(
    ("optimizer", "wanted"),
    [(SGD, 10 - 0.1 * (2 + 5)), (Adam, 10 - 0.1 * (1 + 5))],
)
def test_weight_decay(optimizer, wanted):
    v = fh.Variable(10.0)
    optimizer(0.1, weight_decay=0.5).apply(2.0, v)
    assert_allclose(v, wanted)


@pytest.mark.parametrize("make", [SGD, lambda: SGD(0.1, 0.9, weight_decay=0.1), Adam])
def test_a_sparse_step_is_the_dense_step_of_its_rows(device, make):
    sparse, dense = fh.Variable(np.ones((4, 2))), fh.Variable(np.ones((4, 2)))
    optimizer = make()
    gradient = fh.SparseGradient([3, 1, -1], np.arange(6.0).reshape(3, 2), (4, 2))
    for _ in range(3):
        optimizer.apply([gradient, gradient.copy()], [sparse, dense])
    assert_allclose(sparse[1::2], dense[1::2])
    assert_array_equal(sparse[::2], np.ones((2, 2)))


@pytest.mark.parametrize("dtype", [fh.bfloat16, fh.float16, fh.float32, fh.complex64])
@pytest.mark.parametrize(
    "make", [lambda: SGD(0.1), lambda: SGD(0.05, 0.5), lambda: Adam(0.1, beta_1=0.5)]
)
def test_every_dtype_descends(dtype, make):
    v = fh.Variable([2, -1], dtype=dtype)
    optimizer = make()
    for _ in range(60):
        optimizer.apply(fh.grad(lambda x: fh.sum(fh.abs(x) ** 2))(v), v)
    assert v.dtype == dtype
    assert fh.max(fh.abs(v)) < 0.1


def test_nests_missing_gradients_and_a_rate_that_is_a_variable(device):
    weights = {"a": fh.Variable(1.0), "b": [fh.Variable(1.0)]}
    rate = fh.Variable(0.5)
    optimizer = SGD(rate)
    optimizer.apply({"b": [None], "a": 1.0}, weights)
    rate.assign(0.25)
    optimizer.apply({"b": [1.0], "a": 1.0}, weights)
    assert fh.fetch(weights) == {"a": 0.25, "b": [0.75]}


def test_state_lives_beside_the_variable(session):
    v = fh.Variable(np.ones(3), device=PS)
    optimizer = Adam()
    with fh.device(W0):
        optimizer.apply(fh.ones(3), v)
    state = optimizer.state(v)
    assert {slot.device for slot in state.values()} == {v.device}
    assert state["steps"] == 1
    assert Adam().state(v)["steps"] == 0


def test_a_shared_variables_state_is_shared_and_goes_with_it(cluster, session):
    before = session.stats(PS).live_bytes
    with fh.connect(cluster):
        Adam().apply(np.ones(3), fh.Variable(np.ones(3), shared_name="trained", device=PS))
    v = fh.Variable(np.ones(3), shared_name="trained", device=PS)
    optimizer = Adam()
    optimizer.apply(np.ones(3), v)
    assert optimizer.state(v)["steps"] == 2
    v.delete()
    assert session.stats(PS).live_bytes == before


def test_a_failed_step_leaves_the_state_too(device, session):
    v = fh.Variable(np.ones((2, 1)))
    optimizer = Adam()
    with pytest.raises(IndexError, match="2 is out of bounds"):
        optimizer.apply(fh.SparseGradient([0, 2], np.ones((2, 1)), v.shape), v)
        session.sync()
    assert fh.all(v == 1)
    assert not any(fh.any(slot) for slot in optimizer.state(v).values())


def test_mistakes_raise_before_any_step():
    v = fh.Variable([1.0])
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        SGD().apply([np.ones(1), np.ones(2)], [v, v])
    with pytest.raises(TypeError, match="gradients come first"):
        SGD().apply_gradients([(v, fh.ones(1))])
    with pytest.raises(TypeError, match="can't be trained"):
        SGD().apply([np.ones(1), 1], [v, fh.Variable(1)])
    with pytest.raises(ValueError, match="beta_2"):
        Adam(beta_2=1)
    with pytest.raises(TypeError, match="learning_rate"):
        SGD([v])
    assert v == 1


def test_a_setting_is_checked_when_it_is_changed():
    v, optimizer = fh.Variable(1.0), SGD(1.0)
    optimizer.momentum = np.float32(0.5)
    for _ in range(2):
        optimizer.apply(1.0, v)
    assert float(v) == -1.5
    with pytest.raises(ValueError, match="learning_rate must be at least 0"):
        optimizer.learning_rate = -1
    with pytest.raises(TypeError, match="momentum must be a number, not a Variable"):
        optimizer.momentum = fh.Variable(0.5)  # only its value of now would count


@pytest.mark.parametrize("optimizer", [fh.optim.SGD, fh.optim.Adam])
def test_tied_weights_move_as_far_as_if_they_were_listed_once(optimizer):
    def stepped(*names):
        w = fh.Variable([1.0, 2.0])
        model = dict.fromkeys(names, w)
        with fh.GradientTape() as tape:
            loss = fh.sum(w * w)
        optimizer(0.1).apply(tape.gradient(loss, model), model)
        return w.tolist()

    assert stepped("embedding", "output") == stepped("embedding") != [1, 2]
