"""Traced functions on a parallel device, when one of its workers is replaced."""

import numpy as np
import pytest

import farhand as fh
from farhand import collectives
from farhand.errors import WorkerLostError
from tests.faults import plugin
from tests.faults.rig import full_name
from tests.support import W0, W1
from tests.together.training import Training, components, weights_after


@pytest.fixture
def cluster(root):
    with fh.LocalCluster(2, data_root=root, plugins=[plugin.__name__]) as cluster:
        yield cluster


@pytest.fixture
def session(cluster):
    with fh.connect(cluster) as session:
        yield session


def assert_lost(x, task=1):
    with pytest.raises(WorkerLostError, match=full_name(task)):
        x.numpy()


@pytest.mark.final_losses
def test_functions_need_no_new_trace(cluster, session):
    pair = fh.ParallelDevice([W0, W1])
    offset = fh.asarray(10.0, device=W0)
    table = np.arange(100_000.0)
    alone = fh.function(lambda x: x * offset + pair.device_ids + fh.max(x * table))
    together = fh.function(lambda x: collectives.all_reduce(x * x) + x)
    old = pair.pack([1.0, 2.0])
    assert components(alone(old)) == [100_009, 200_019]
    assert components(together(old)) == [6, 7]

    cluster.restart(W1)
    kept, lost = pair.unpack(alone(old))
    assert float(kept) == 100_009
    assert_lost(lost)
    for part in pair.unpack(together(old)):
        assert_lost(part)

    new = pair.pack([pair.unpack(old)[0], 2.0])
    assert components(together(new)) == [6, 7]
    assert components(alone(new)) == [100_009, 200_019]
    assert (alone.trace_count, together.trace_count) == (1, 1)


@pytest.mark.final_losses
def test_the_first_call_after_a_restart_works_on_new_values(cluster, session):
    pair = fh.ParallelDevice([W0, W1])
    gradient = fh.function(fh.grad(lambda x: fh.sum(collectives.all_gather(x) ** 2)))
    x = np.arange(200_000.0).reshape(2, -1)
    np.testing.assert_array_equal(components(gradient(pair.pack(list(x)))), 4 * x)
    for task in (W0, W1):
        cluster.restart(task)
        np.testing.assert_array_equal(components(gradient(pair.pack(list(x)))), 4 * x)


@pytest.mark.final_losses
@pytest.mark.parametrize("victim", [0, 1])
def test_a_restart_in_mid_step_and_the_way_back(cluster, session, folder, gate, victim):
    training = Training([W0, W1], folder)
    training.run(2)
    training.checkpoint.save(2)
    x, y = training.batch
    shards = list(training.device.unpack(x))
    shards[victim] = gate(shards[victim])
    training.batch = training.device.pack(shards), y
    loss = training.run(3)
    gate.wait_until_reached()
    cluster.restart([W0, W1][victim])

    for part in training.device.unpack(loss):
        assert_lost(part, victim)
    survivor = training.device.unpack(training.w)[1 - victim]
    np.testing.assert_allclose(survivor.numpy(), weights_after(2))
    with pytest.raises(WorkerLostError, match=full_name(victim)):
        training.checkpoint.save(5)
    with pytest.raises(WorkerLostError, match=full_name(victim)):
        training.checkpoint.restore()

    training = Training([W0, W1], folder)
    assert training.checkpoint.restore() == 2
    training.run(3)
    training.assert_has_taken(5)
