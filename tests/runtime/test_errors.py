"""A failure is a value: it follows the data, names the user's line and spares the rest."""

import inspect
import warnings

import numpy as np
import pytest

import farhand as fh
from farhand_core.ops.base.registry import OPS
from tests.support import W0, W1


def failing(task=W0):
    """Returns a tensor whose op fails on the worker, and the line that made it."""
    x, beyond = fh.ones(3, device=task), fh.asarray([7], device=task)
    return x[beyond], f"{__file__}:{inspect.currentframe().f_lineno}"


def test_shapes_and_dtypes_are_checked_at_the_call(session):
    x = fh.ones((2, 3), device=W0)
    with pytest.raises(ValueError, match=r"matmul.*\(2, 3\).*\(4, 5\)"):
        x @ fh.ones((4, 5), device=W1)
    with pytest.raises(TypeError, match=r"bitwise_and.*float64"):
        x & x
    with pytest.raises(TypeError, match=r"datetime64.*float32"):
        fh.zeros(1, dtype="datetime64[s]", device=W0)


def test_a_read_names_the_op_the_device_and_the_line(session):
    bad, line = failing()
    for _ in range(2):
        with pytest.raises(IndexError) as caught:
            bad.numpy()
        assert isinstance(caught.value, fh.errors.FarhandError)
        assert f"gather on {bad.device}, called at {line}" in str(caught.value)
    del caught


def test_a_backward_op_names_the_line_that_asked_for_the_gradient(session):
    x, beyond = fh.ones(3, device=W0), fh.asarray([7], device=W0)
    with fh.GradientTape() as tape:
        tape.watch(x)
        y = x[beyond]
    gradient, line = tape.gradient(y, x), inspect.currentframe().f_lineno
    with pytest.raises(IndexError, match=rf"{__file__}:{line}\b"):
        gradient.numpy()
    with pytest.raises(IndexError, match=rf"{__file__}:{line - 1}\b"):
        y.numpy()
    bad, later = failing()
    with pytest.raises(IndexError, match=later):
        bad.numpy()


def test_an_op_in_a_backward_function_names_its_own_line(session):
    lines = []

    def backward(g):
        lines.append(inspect.currentframe().f_lineno + 1)
        return g[beyond]

    x, beyond = fh.ones(1, device=W0), fh.asarray([7], device=W0)
    same = fh.custom_gradient(lambda x: (x, backward))
    gradient = fh.grad(lambda x: same(x).sum())(x)
    with pytest.raises(IndexError, match=rf"{__file__}:{lines[0]}\b"):
        gradient.numpy()


def test_an_op_in_a_custom_ops_rule_names_its_own_line(session, request):
    lines = []

    def rule(xp, g, out, x):
        lines.append(inspect.currentframe().f_lineno + 1)
        return g[fh.asarray([7], device=W0)]

    same = fh.register_op("same_but_here_alone", lambda x: x, lambda xp, x: x, vjp=rule)
    request.addfinalizer(lambda: OPS.pop(same.__name__))
    x = fh.ones(1, device=W0)
    with fh.GradientTape() as tape:
        tape.watch(x)
        y = same(x)
    gradient = tape.gradient(y, x)
    with pytest.raises(IndexError, match=rf"{__file__}:{lines[0]}\b"):
        gradient.numpy()
    with pytest.raises(fh.errors.NotFoundError):  # the worker lacks the op itself
        y.numpy()


@pytest.mark.parametrize("size", [1, 1_000_000])
def test_dependents_inherit_it_on_any_worker_and_the_rest_goes_on(session, size):
    bad, line = failing()
    good = fh.ones(2, device=W0) + 1
    far = (bad + fh.ones(size, device=W0)).to_device(W1) * 2
    with pytest.raises(IndexError, match=line):
        far.numpy()
    assert good.to_device(W1).tolist() == [2, 2]


def test_sync_raises_an_unread_error_once(session):
    _, line = failing()
    failing(W1)
    with pytest.raises(IndexError, match=line) as caught:
        session.sync()
    assert "task:1" in caught.value.__notes__[0]
    session.sync()


def test_close_raises_an_unread_error_only(cluster):
    with pytest.raises(IndexError, match="nobody read") as caught, fh.connect(cluster) as session:
        _, line = failing()
    assert line in str(caught.value)
    assert "closed" in repr(session)
    with fh.connect(cluster), pytest.raises(IndexError):
        failing()[0].numpy()


def test_synchronous_mode_raises_at_the_line(cluster):
    with fh.connect(cluster, synchronous=True):
        with pytest.raises(IndexError):
            failing()
        assert (fh.ones(2, device=W0).to_device(W1) + 1).tolist() == [2, 2]


def test_floating_point_trouble_is_quiet_everywhere(device):
    with warnings.catch_warnings(action="error"):
        assert np.isinf((fh.ones(1) / 0).numpy()).all()


def test_a_closed_session_says_so(cluster):
    with fh.connect(cluster) as session:
        fh.set_default_device(W0)
        x = fh.ones(2)
    for use in (x.numpy, lambda: (x + 1).numpy(), session.sync, lambda: session.stats(W0)):
        with pytest.raises(RuntimeError, match="session is closed"):
            use()
    assert "localhost" in str(fh.ones(1).device)
    session.close()
