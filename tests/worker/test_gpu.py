"""A worker's cards. These tests need CuPy and a card."""

import numpy as np
import pytest

import farhand as fh
from tests.support import W0, W1
from tests.worker.card_cases import DTYPES, PROGRAMS, assert_same, operand, outcome

GPU = W0 + "/gpu:0"


@pytest.fixture(autouse=True)
def _card(session):
    if not any("GPU" in str(device) for device in session.devices()):
        pytest.skip("no worker has a card")


@pytest.mark.parametrize("size", [0, 5, 1_000_000])
def test_copies_between_host_card_and_peer(size):
    source = np.arange(size, dtype=np.float32)
    on_card = fh.asarray(source, device=GPU)
    assert str(on_card.device).endswith("task:0/device:GPU:0")
    for tensor in (on_card, on_card.to_device(W0), on_card.to_device(W1 + "/gpu:0")):
        np.testing.assert_array_equal(tensor.numpy(), source)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: fh.tanh(x @ x.T) * 2 + 1,
        lambda x: fh.sum(x, axis=0) / fh.max(x),
        lambda x: fh.where(x > 0, x, 0)[1:, ::2],
        lambda x: fh.sort(x)[fh.argmax(x, axis=0)],
        lambda x: fh.linalg.solve(x, x.T),
        lambda x: fh.linalg.solve(x, fh.stack([x, x.T])),
        lambda x: fh.abs(fh.fft.fft(x)),
        fh.grad(lambda x: fh.nn.log_softmax(x)[0, 0]),
    ],
)
def test_kernels_agree_with_the_cpu(program):
    source = np.random.default_rng(0).normal(size=(8, 8))
    result = program(fh.asarray(source, device=GPU))
    assert "GPU" in str(result.device)
    np.testing.assert_allclose(result.numpy(), program(fh.asarray(source)).numpy(), atol=1e-9)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_agree_with_the_cpu_where_cupy_alone_would_not(name, dtype):
    with fh.device(GPU):
        actual = outcome(PROGRAMS[name], operand(dtype))
    assert_same(actual, outcome(PROGRAMS[name], operand(dtype)))


def test_a_strided_tensor_passes_between_cards(session):
    if not any(str(device).endswith("task:0/device:GPU:1") for device in session.devices()):
        pytest.skip("this needs two cards")
    assert fh.arange(6, device=GPU)[::2].to_device(W0 + "/gpu:1").tolist() == [0, 2, 4]


def test_a_singular_matrix_raises():
    with pytest.raises(np.linalg.LinAlgError):
        fh.linalg.inv(fh.ones((2, 2), device=GPU))


def test_writes_go_through_views():
    x = fh.zeros((2, 3), device=GPU)
    x[1][::2] += 1
    assert x.tolist() == [[0, 0, 0], [1, 0, 1]]


def test_the_card_has_its_own_accounting(session):
    before = session.stats(W0).live_bytes
    x = fh.ones(1 << 20, dtype=fh.uint8, device=GPU)
    assert session.stats(W0).live_bytes == before + x.size
    with pytest.raises(MemoryError):
        fh.ones(1 << 45, device=GPU).handle.wait()
