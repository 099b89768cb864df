"""A mesh's members, new tensors, and what goes in and out."""

import warnings

import numpy as np
import pytest

import farhand as fh
from farhand.errors import GatherWarning, InvalidArgumentError
from tests.sharding import plugin
from tests.sharding.support import anyhow, check, traffic

X = np.arange(35.0).reshape(7, 5)


def test_a_large_tensor_is_split_and_a_small_one_replicated(session):
    with fh.Mesh("/job:worker") as mesh:
        assert (mesh.devices, mesh.axes) == (tuple(session.devices()), {"all": 4})
        assert mesh.layout(fh.zeros((1000, 100))) == (None, None)
        assert mesh.layout(fh.zeros((1000, 1000))) == ("all", None)
        assert mesh.layout(fh.zeros((5, 100_000))) == (None, "all")
        row = fh.arange(1000.0)
        assert mesh.layout(row[:, None] * row) == ("all", None)
        assert mesh.layout(mesh.shard(fh.zeros((1000, 1000))) + 1) == (None, None)


@pytest.mark.parametrize(
    "names", [(), ("data",), (None, "model"), ("model", "data"), (("data", "model"),)]
)
def test_a_layout_is_what_shard_was_told(grid, names):
    for x in (X, fh.asarray(X), grid.shard(X, "data", "model")):
        sharded = grid.shard(x, *names)
        assert grid.layout(sharded) == grid.layout(sharded * 2) == (*names, None, None)[:2]
        check(sharded, X)


def test_shards_are_plain_tensors_that_assemble_again(session, mesh):
    with traffic(session) as sent:
        parts = mesh.shards(x := mesh.shard(X, "all"))
        check(mesh.assemble(parts), X)
        assert [len(part) for part in mesh.shards(x[4:])] == [0, 1, 2]
    assert not sent.bytes.any()
    assert tuple(part.device for part in parts) == mesh.devices
    assert [part.tolist() for part in parts] == [part.tolist() for part in np.array_split(X, 3)]
    parts[0][...] = -1
    check(x, X)
    check(mesh.assemble([X[:, :1], X[:, :0], X[:, 1:].astype("float32")], axis=1), X)
    assert [part.shape for part in mesh.shards(mesh.shard(X[:2], "all"))] == [
        (1, 5),
        (1, 5),
        (0, 5),
    ]
    assert [part.shape for part in mesh.shards(mesh.shard(X))] == [X.shape] * 3


def test_shards_are_in_order_whatever_the_layout(mesh):
    for x in (mesh.shard(X, "all")[::-1], fh.roll(mesh.shard(X, "all"), 2, 0)):
        check(mesh.assemble(mesh.shards(x)), x.numpy())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: fh.Mesh([]), "needs a list of devices"),
        (lambda d: fh.Mesh("/job:nobody"), "no worker's device matches"),
        (lambda d: fh.Mesh([d[0], d[0]]), "comes twice"),
        (lambda d: fh.Mesh([d[0], "/job:localhost"]), "is not one"),
        (lambda d: fh.Mesh(d, axes={"a": 3}), "don't make a mesh of 4"),
        (lambda d: fh.Mesh(d, min_shard_bytes=-1), "can't be negative"),
        (lambda d: fh.Mesh(d).shard(X, "rows"), "no axis 'rows', only 'all'"),
        (lambda d: fh.Mesh(d).shard(X, "all", "all"), "only once"),
        (lambda d: fh.Mesh(d).shard(X, None, None, "all"), "too many"),
        (lambda d: fh.Mesh(d).layout(fh.ones(2)), "not on /job:localhost"),
        (lambda d: fh.Mesh(d).assemble([X, X.T]), "assemble: the shapes"),
        (lambda d: fh.Mesh(d).shard(X) + fh.Mesh(d).shard(X), "several meshes"),
        (lambda d: fh.Mesh(d).shard(X, "all") + X.T, r"\(7, 5\) and \(5, 7\)"),
    ],
)
def test_a_mistake_is_named(session, make, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make(session.devices())


@pytest.mark.parametrize(
    "make",
    [
        lambda: fh.arange(0.1, 9, 0.37, dtype="float32"),
        lambda: fh.arange(-2.3, 9, 0.1),
        lambda: fh.arange(250, 3, -7, dtype="uint8"),
        lambda: fh.arange(2, dtype=bool),
        lambda: fh.linspace(-1.1, 7.3, 23),
        lambda: fh.linspace(1j, 3, 10, endpoint=False),
        lambda: fh.linspace(-9, 9, 8, dtype=int),
        lambda: fh.eye(7, 5, k=-1),
        lambda: fh.full((2, 11), 3, dtype="int8"),
        lambda: fh.random.default_rng(1).standard_normal((11, 3)),
        lambda: fh.random.default_rng(2).integers(5, 99, (2, 13)),
        lambda: fh.random.default_rng(3).permutation(17),
        lambda: fh.random.default_rng(4).random((1500, 1000), dtype="float32"),
    ],
)
def test_a_new_tensor_has_the_bits_that_it_has_on_one_device(session, mesh, make):
    with traffic(session) as sent, mesh:
        x = make()
    assert not sent.bytes.any() and x.handle.layout.cut_axes
    check(x, make().numpy())


def test_large_tiles_go_in_and_come_out(grid):
    array = np.random.default_rng(0).random((600, 500))
    tensors = [grid.shard(array, "data"), grid.shard(array, "data", "model"), grid.shard(X)]
    for got, expected in zip(fh.fetch(tensors), (array, array, X), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_tensors_pass_between_devices_and_meshes_without_the_client(session, mesh, grid):
    outsider = session.devices()[3]
    with traffic(session) as sent:
        x = fh.asarray(X, device=outsider).to_device(mesh)
        y = (x + fh.ones(5, device=outsider)).to_device(grid)
        z = y.to_device(outsider)
    assert (x.device, y.device, z.device, sent.to_client) == (mesh, grid, outsider, 0)
    np.testing.assert_array_equal(z.numpy(), X + 1)


def test_half_precision_is_added_up_in_single(mesh):
    x = mesh.shard(np.array([60000, 60000, -60000, -60000, 1, 2], "float16"), "all")
    check(fh.sum(x), np.float16(3))
    check(x @ fh.ones_like(x), np.float16(3))
    check(fh.mean(x), np.float16(0.5))


def test_a_gather_is_announced_with_its_op_and_line(session):
    with fh.Mesh(session.devices()):
        x = fh.ones((1000, 1000))
    for _ in range(2):
        with pytest.warns(GatherWarning, match="opaque .* 7.6 MiB") as caught:
            y = plugin.opaque(x)
        assert (caught[0].filename, y.device.layout(y)) == (__file__, ("all", None))
    with pytest.warns(GatherWarning, match="negative"), fh.device(session.devices()[0]):
        assert (-x)[0, 0] == -1
    assert not x.handle._copies
    with warnings.catch_warnings(action="error"):
        assert plugin.opaque(x[:2, :2]).sum() == 0
        assert x.device.shard(x).sum() == 1e6


def test_a_custom_op_that_declares_its_axes_runs_on_the_shards(session, mesh):
    x = mesh.shard(X**2, "all")
    with traffic(session) as sent:
        check(plugin.widest(plugin.picky(x)), np.ptp(X**2, axis=1).max())
    assert sent.bytes.max() <= 16
    check(plugin.widest(anyhow(mesh, X**2, np.random.default_rng(0)).T), np.ptp(X**2, axis=0).max())
    with pytest.raises(InvalidArgumentError, match=r"the axes 'i_->' don't fit \(5,\)"):
        plugin.widest(x[0])
    with pytest.raises(InvalidArgumentError, match="axes has labels"):
        fh.register_op("unlabelled", lambda x: x, lambda xp, x: x, axes="ij")
