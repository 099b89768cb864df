"""A checkpoint that a grid of four wrote, with uneven shards, opens in every later version."""

from pathlib import Path

import numpy as np
import pytest

import farhand as fh

SAMPLE = Path(__file__).with_name("checkpoint_version_2_sharded")


# Step 1 is old enough to list its variables in a file of their own.
@pytest.mark.parametrize(("step", "moved", "velocity"), [(1, 1, 1), (4, 2.421875, 1.875)])
def test_shards_settings_and_a_generator_are_restored(step, moved, velocity):
    w, optimizer = fh.Variable(np.zeros((5, 3), np.float32)), fh.optim.SGD(1.0, 0.5)
    state = {"w": w, "rng": fh.random.Generator(), "field": fh.zeros(5, fh.int64)}
    checkpoint = fh.Checkpoint(SAMPLE, state, optimizer=optimizer)
    assert (checkpoint.steps(), checkpoint.restore(step)) == ([1, 2, 3, 4], step)
    assert np.array_equal(w.numpy(), np.arange(15).reshape(5, 3) - moved)
    assert np.all(optimizer.state(w)["velocity"].numpy() == velocity)
    assert (state["field"].tolist(), optimizer.learning_rate) == ([0, 1, 2, 3, 4], 0.5**step)
    stream = fh.random.Generator(11)
    assert float(state["rng"].normal()) == [float(stream.normal()) for _ in range(step + 1)][-1]
