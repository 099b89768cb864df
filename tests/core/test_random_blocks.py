"""A seed gives the same numbers however a draw is cut up."""

import numpy as np
import pytest

from farhand_core.errors import InvalidArgumentError
from farhand_core.ops import random
from farhand_core.specs import SCALAR_SPECS

DRAWS = [
    (random.UNIFORM, (), "float64"),
    (random.UNIFORM, (), "float16"),
    (random.NORMAL, (), "float32"),
    (random.INTEGERS, (-3, 100), "int8"),
    (random.INTEGERS, (0, 1 << 40), "int64"),
]


@pytest.mark.parametrize(("op", "bounds", "dtype"), DRAWS)
def test_any_box_can_be_drawn_alone(op, bounds, dtype, monkeypatch):
    monkeypatch.setattr(random, "BLOCK", 13)
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    for _ in range(60):
        whole = tuple(rng.integers(1, 8, rng.integers(4)).tolist())
        ends = [
            sorted(rng.integers(0, n + 1, 2).tolist()) if rng.random() < 0.6 else (0, n)
            for n in whole
        ]
        start, shape = tuple(a for a, _ in ends), tuple(b - a for a, b in ends)
        box = op.kernel(np, 7, 1, *bounds, shape=shape, dtype=dtype, whole=whole, start=start)
        drawn = op.kernel(np, 7, 1, *bounds, shape=whole, dtype=dtype)
        np.testing.assert_array_equal(box, drawn[tuple(slice(*pair) for pair in ends)], strict=True)


def test_the_first_block_is_numpys_stream_and_the_next_is_another():
    size = random.BLOCK
    drawn = random.UNIFORM.kernel(np, 7, 1, shape=(2, size), dtype=np.dtype("float64"))
    np.testing.assert_array_equal(drawn[0], np.random.default_rng([7, 1]).random(size))
    assert abs(np.corrcoef(drawn)[0, 1]) < 0.01


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_threads_share_a_block_of_uniform_numbers(dtype, monkeypatch):
    monkeypatch.setattr(random.threads, "count", lambda: 3)
    monkeypatch.setattr(random.threads, "share_out", lambda run, runs: list(map(run, runs)))
    drawn = random.UNIFORM.kernel(np, 7, 1, shape=(3, 70_001), dtype=np.dtype(dtype))
    np.testing.assert_array_equal(drawn, np.random.default_rng([7, 1]).random(drawn.shape, dtype))


@pytest.mark.parametrize("start", [(3,), (-1,), (0, 0), ()])
def test_a_box_must_lie_in_the_whole(start):
    attrs = {"shape": (2,), "dtype": np.dtype("float64"), "whole": (4,), "start": start}
    with pytest.raises(InvalidArgumentError, match="no part of"):
        random.UNIFORM.result_specs([SCALAR_SPECS[int]] * 2, attrs)
