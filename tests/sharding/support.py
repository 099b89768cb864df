"""Odd meshes and layouts, and what workers have sent each other."""

import contextlib
from types import SimpleNamespace

import numpy as np

import farhand as fh
from farhand._sharding.layouts import Layout, cuts_at


def any_mesh(session, rng):
    """Returns one to four workers in any order, which may split anything and cut it finely."""
    devices = session.devices()
    devices = [devices[i] for i in rng.permutation(len(devices))[: rng.choice([1, 2, 3, 3, 4, 4])]]
    axes = {"a": 2, "b": 2} if len(devices) == 4 and rng.random() < 0.5 else None
    mesh = fh.Mesh(devices, axes=axes, min_shard_bytes=rng.choice([0, 0, 200]))
    if rng.random() < 0.25:
        mesh._crew.tile_bytes = 160
    return mesh


def anyhow(mesh, array, rng):
    """Returns `array` on `mesh` in the default layout, a named one, or tiles dealt at random."""
    array, count = np.asarray(array), len(mesh.devices)
    kind = rng.integers(6)
    if kind == 0:
        return fh.asarray(array, device=mesh)
    if kind < 3:
        names = [*mesh.axes, *[None] * (array.ndim - (kind == 1))]
        return mesh.shard(array, *[names[i] for i in rng.permutation(len(names))[: array.ndim]])
    cuts = [cuts_at(rng.integers(n + 1, size=rng.integers(3)).tolist(), n) for n in array.shape]
    copies = 1 if kind == 3 else rng.integers(2, max(count, 3))
    layout = Layout.of(cuts, lambda _: rng.permutation(count)[:copies].tolist())
    return fh.Tensor(mesh._upload(array, layout))._as_array()


def check(x, expected, **tolerances):
    """Compares the shape, the dtype and every copy of every tile with a NumPy array."""
    expected, handle = np.asarray(expected), x.handle
    assert (x.shape, x.dtype) == (expected.shape, expected.dtype)
    same = np.testing.assert_allclose if tolerances else np.testing.assert_array_equal
    same(x.numpy(), expected, **tolerances)
    for number, (box, owners) in enumerate(handle.layout.tiles):
        for worker in owners[1:]:
            copy = fh.Tensor(handle.tile(number, worker)).numpy()
            same(copy, expected[tuple(slice(*span) for span in box)], **tolerances)


@contextlib.contextmanager
def traffic(session):
    """Gives `.bytes` and `.messages` that each worker sent its peers, and `.to_client`, in all."""

    def figures():
        stats = [session.stats(device) for device in session.devices()]
        return np.array(
            [[s.bytes_to_peers, s.messages_to_peers, s.bytes_to_clients] for s in stats]
        )

    sent, before = SimpleNamespace(), figures()
    yield sent
    sent.bytes, sent.messages, to_client = (figures() - before).T
    sent.to_client = to_client.sum()
