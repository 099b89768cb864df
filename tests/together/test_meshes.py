"""A mesh under transforms, asyncio and cancellations, and on workers that come and go."""

import asyncio
import os
import signal

import numpy as np
import pytest

import farhand as fh
from farhand import testing
from farhand.errors import CancelledError, DeadlineExceededError
from tests.faults import plugin
from tests.marks import slow
from tests.recovery.support import cut, host_of
from tests.support import W0, W1, make_certificates, wait_until

NUMBERS = np.random.default_rng(0).normal(size=(300, 240))  # a tile of it takes the lane


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    """Has mutual TLS beside its token, so that every test here has too."""
    tls = fh.TLS(**vars(make_certificates(tmp_path_factory.mktemp("tls"))), mutual=True)
    options = {"data_root": tmp_path_factory.mktemp("data"), "plugins": [plugin.__name__]}
    with testing.Cluster(2, tls=tls, threads=1, **options) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _no_leaks():
    """Workers are replaced."""


@pytest.fixture
def cluster(_cluster):
    _cluster.mend()
    return _cluster


@pytest.fixture
def session(cluster):
    with fh.connect(cluster) as session:
        yield session


@pytest.fixture
def mesh(session):
    return fh.Mesh([W0, W1], min_shard_bytes=0)


def close(found, expected):
    for x, y in zip(fh.tree_leaves(fh.fetch(found)), fh.tree_leaves(expected), strict=True):
        np.testing.assert_allclose(x, np.asarray(y), rtol=1e-9, atol=1e-12)


def stop(cluster, task):
    """Returns once the worker has handed over all that it had."""
    os.kill(cluster.pid(task), signal.SIGTERM)
    wait_until(lambda: not cluster._processes[cluster._name(task)].daemon.is_running)


@pytest.mark.parametrize("layout", [slow(()), ("all",), slow((None, "all"))])
def test_vmap_of_a_traced_function_with_sharded_weights(mesh, layout):
    def results(place):
        w = fh.Variable(place(NUMBERS[:6, :4], None, "all"))
        xs = place(NUMBERS[:5, :6], *layout)

        @fh.function
        def loss(x):
            hidden, _ = fh.scan(lambda h, row: (fh.tanh(h + row), None), x @ w, w * 1)
            return fh.sum(fh.sort(fh.remat(fh.sin)(hidden))[1:] ** 2)

        with fh.GradientTape() as tape:
            total = fh.sum(losses := fh.vmap(loss)(xs))
        per_example = fh.function(fh.vmap(fh.grad(loss)))
        return losses, tape.gradient(total, w), per_example(xs), fh.vmap(loss, 1)(xs.T)

    close(results(mesh.shard), results(lambda x, *layout: fh.asarray(x)))


def test_one_example_of_vmap_is_refused_where_a_whole_value_is_needed(session, mesh):
    fh.io.save("rows.npy", x := mesh.shard(np.ones((3, 2), int), "all"))
    for use in [
        lambda row: fh.io.save("row.npy", row),
        lambda row: fh.io.load("rows.npy", rows=row, device=mesh),
        lambda row: fh.Checkpoint("row", {"row": row}).save(),
        lambda row: session.publish("row", row),
        lambda row: mesh.assemble([row, row]),
        mesh.shards,
    ]:
        with pytest.raises(TypeError, match="a value for each example"):
            fh.vmap(use)(x)


@pytest.mark.parametrize("held", [0, 1])
def test_a_cancel_during_a_reshard_leaves_its_source_and_nothing_else(session, mesh, gate, held):
    x = mesh.shard(NUMBERS, "all")
    close(mesh.shard(x, None, "all"), NUMBERS)
    session.sync()
    before = [session.stats(device).live_bytes for device in mesh.devices]
    gate(fh.ones(1, device=mesh.devices[held]))
    gate.wait_until_reached()
    moved = mesh.shard(x, None, "all")
    x += moved
    with pytest.raises(DeadlineExceededError):
        moved.numpy(timeout=0.05)
    session.cancel()
    gate.open()
    for dropped in (x, moved):
        with pytest.raises(CancelledError):
            dropped.numpy()
    close(mesh.shard(x, None, "all"), NUMBERS)
    del moved, dropped

    def live():
        session.sync()
        return [session.stats(device).live_bytes for device in mesh.devices]

    wait_until(lambda: np.less_equal(live(), before).all(), explain=live)


def test_coroutines_with_meshes_of_their_own_outlast_a_kill(cluster):
    async def request(number, halfway):
        async with await fh.connect_async(cluster) as session:
            with fh.Mesh([W0, W1][:: 1 if number else -1], min_shard_bytes=0) as mesh:
                x = fh.asarray(NUMBERS[:240]) + number
                await x.sum()
                if await halfway.wait() == 0:
                    await asyncio.to_thread(cluster.restart, W1)
                await halfway.wait()
                assert fh.zeros(2).device is mesh
                found = await fh.fetch_async([x + x.T, x.max(axis=0)])
                await session.sync_async()
                return found

    async def main():
        halfway = asyncio.Barrier(2)
        return await asyncio.gather(request(0, halfway), request(1, halfway))

    for number, found in enumerate(asyncio.run(main())):
        x = NUMBERS[:240] + number
        close(found, [x + x.T, x.max(axis=0)])


def train(place, between=lambda number: None):
    w, optimizer = fh.Variable(place(NUMBERS[:240, :8], "all")), fh.optim.Adam(0.1)
    rng, x = fh.random.default_rng(0), place(NUMBERS, "all")

    @fh.function
    def step():
        noise = rng.normal(size=8, device=x.device)
        loss, gradient = fh.value_and_grad(lambda w: fh.mean(fh.tanh(x @ w + noise) ** 2))(w)
        optimizer.apply(gradient, w)
        return loss

    return [[between(number), step()][1] for number in range(6)], w


def test_a_traced_step_goes_on_through_a_stop_a_return_and_a_kill(cluster, session, mesh):
    guest = fh.ones(1, device=W1)

    def between(number):
        if number == 2:
            stop(cluster, W1)
        elif number == 3:
            cluster.restart(W1)
            wait_until(lambda: host_of(guest).endswith("1"))
        elif number == 4:
            cluster.restart(W0)

    close(train(mesh.shard, between), train(lambda x, *layout: fh.asarray(x)))


@pytest.mark.slow
def test_xarray_and_published_shards_outlast_a_kill(cluster, session, mesh):
    xr = pytest.importorskip("xarray")
    data = xr.Dataset({"t": (("day", "place"), NUMBERS)}, {"week": ("day", np.arange(300) // 100)})
    fh.io.save("t.zarr", data, device=W0)
    with mesh:
        t = fh.io.open_dataset("t.zarr")["t"]
        anomaly = t.groupby("week") - t.groupby("week").mean()
        session.publish("anomaly", anomaly.data)
        opened = session.open("anomaly")
        cut(session)
        cluster.restart(W0)
        smooth = anomaly.rolling(day=3).mean()
    expected = data["t"].groupby("week") - data["t"].groupby("week").mean()
    close([opened, smooth.data], [expected.data, expected.rolling(day=3).mean().data])
    with pytest.raises(fh.errors.WorkerLostError, match="Publish it again"):
        session.open("anomaly")
    session.publish("anomaly", opened, overwrite=True)
    with fh.connect(cluster) as other:
        close(other.open("anomaly"), expected.data)
        other.unpublish("anomaly")


def test_a_mesh_takes_in_a_worker_that_joins_and_outlives_its_leaving(cluster, session, mesh):
    x, w = mesh.shard(NUMBERS, "all"), fh.Variable(mesh.shard(NUMBERS[0], "all"))
    scale = fh.function(lambda x: fh.cumulative_sum(x * w, axis=0))
    expected = np.cumsum(NUMBERS * NUMBERS[0], axis=0)
    close(scale(x), expected)
    third = cluster.add_worker()
    with fh.Mesh("/job:worker", min_shard_bytes=0) as wider:
        assert len(wider.devices) == 3
        y = scale(x)
    assert y.device is wider
    stop(cluster, third)
    y += 1
    assert tuple(session.devices()) == wider.devices
    with fh.connect(cluster):
        assert len(fh.Mesh("/job:worker").devices) == 2
    z = y.to_device(mesh) - 1
    close([y, z, scale(x)], [expected + 1, expected, expected])
    del cluster._processes[cluster._name(third)]
