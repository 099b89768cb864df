"""Custom devices, by way of the logging example."""

import numpy as np
import pytest

import farhand as fh
from examples.logging_device import NAME, Logged, LoggingDevice
from tests.support import W0, W1


class Counting(LoggingDevice):
    deletions = 0

    def delete(self):
        self.deletions += 1


@pytest.fixture
def logger(session):
    device = Counting(W0)
    fh.register_custom_device(device, NAME)
    yield device
    fh.unregister_custom_device(NAME)
    assert device.deletions == 1


def test_it_sees_ops_placed_by_scope_or_by_operand(logger, capsys):
    with fh.device("/device:custom:0"):
        x = fh.ones((2, 3))
    y = fh.ones((99, 2), device=W1) @ x * 2
    assert (str(y.device), y.device) == (NAME, logger)
    assert logger == NAME and logger != W0
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "matmul (99, 2) (2, 3)",
        "multiply (99, 3) 2",
    ]
    assert (y.numpy() == 4).all()


def test_values_are_copied_on_and_off(logger, capsys):
    x = fh.arange(3, device=W1).to_device(logger)
    with fh.device(W1):
        doubled = x * 2
    assert doubled.device == fh.find_device(W1)
    assert fh.fetch([x, doubled, x.to_device(W0)])[1].tolist() == [0, 2, 4]
    assert capsys.readouterr().out == ""


def test_views_variables_tapes_and_several_results_work(logger):
    plain = fh.asarray([1.0, 2.0], device=W1)
    with fh.device(logger):
        w = fh.Variable(np.eye(2))
        with fh.GradientTape() as tape:
            tape.watch(plain)
            y = w * plain
            y[0][0] = 5
            loss = fh.sum(y) + fh.linalg.slogdet(w).logabsdet
    for_w, for_plain = tape.gradient(loss, [w, plain])
    w -= for_w
    assert w.tolist() == [[0, -2], [-1, -2]]
    assert (for_plain.device, for_plain.tolist()) == (plain.device, [0, 1])


def test_the_shape_is_lazy_and_the_summary_is_shown(logger):
    class Quiet(Logged):
        asked = 0

        def compute_shape(self):
            self.asked += 1
            return super().compute_shape()

        def summarize(self):
            return "<secret>"

    handle = Quiet(logger, fh.ones(3))
    tensor = fh.Tensor(handle)
    assert ((tensor + 1).shape, handle.asked) == ((3,), 0)
    assert "<secret>, shape=(3,)" in repr(tensor)
    assert handle.asked == 1


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("/device:CUSTOM:1", fh.errors.InvalidArgumentError),
        ("/job:worker/replica:0/task:0/device:CUSTOM:1", fh.errors.InvalidArgumentError),
        ("/job:localhost/replica:0/task:0/device:CPU:0", fh.errors.AlreadyExistsError),
        (NAME, fh.errors.AlreadyExistsError),
    ],
)
def test_a_refused_name_deletes_the_device(logger, name, error):
    other = Counting(W0)
    with pytest.raises(error):
        fh.register_custom_device(other, name)
    assert other.deletions == 1
    with pytest.raises(RuntimeError, match="deleted"):
        fh.ones(1, device=other)


def test_mistakes_name_their_cause(logger):
    class Careless(LoggingDevice):
        def execute(self, operation):
            return fh.ones(1)

    other = Careless(W0)
    with pytest.raises(ValueError, match="several custom devices"):
        fh.asarray(1, device=logger) + fh.asarray(1, device=other)
    with pytest.raises(TypeError, match=r"Careless\.execute must return a CustomHandle"):
        fh.ones(1, device=other)
    with pytest.raises(NotImplementedError, match="can't pack"):
        logger.pack([1, 2])
    with pytest.raises(LookupError):
        fh.unregister_custom_device(other)


def test_a_scalar_prints_as_it_does_anywhere(logger):
    assert str(fh.asarray(58.0, device=logger)) == "58.0"
