"""A write costs the size of what is written: the root's buffer is reused, not copied."""

import numpy as np
import pytest

import farhand as fh
from tests.support import W0

ROWS, COLUMNS = 4096, 256


def write_in_every_way(x, after_each):
    """Makes each kind of small write, with views of `x` alive and in use."""
    column, flat = x.T[0], x.reshape(-1)
    value = fh.ones(COLUMNS, device=x.device)
    mask = fh.arange(ROWS, device=x.device) == 9
    for row in range(3):
        names = {"x": x, "row": row, "value": value, "mask": mask, "flat": flat}
        for statement in (
            "x[row] = value",
            "x[row] += value",
            "x[row + 4] = x[row]",
            "x[row][1] = x[row, 2] + 1",
            "x[[7, 8], row] = 5",
            "x[mask] = 6",
            "x[mask.argmax()] *= 1",
            "x[mask.nonzero()] += 0",
            "flat[-1:] -= 1",
            "x *= 1",
        ):
            exec(statement, {}, names)
            after_each()
            column[:10].sum()
    assert column[:10].tolist() == [2, 2, 2, 0, 2, 2, 2, 5, 5, 6]
    assert x[-1, -1] == -3


def test_local_writes_keep_one_buffer():
    x = fh.zeros((ROWS, COLUMNS))
    addresses = {x.handle.array.ctypes.data}
    write_in_every_way(x, lambda: addresses.add(x.handle.array.ctypes.data))
    assert len(addresses) == 1


def test_a_worker_writes_with_no_room_for_a_second_buffer():
    nbytes = ROWS * COLUMNS * 8
    with fh.LocalCluster(1, memory_limit=nbytes * 3 // 2) as cluster, fh.connect(cluster):
        write_in_every_way(fh.zeros((ROWS, COLUMNS), device=W0), lambda: None)
        x = fh.asarray(np.zeros((ROWS, COLUMNS)), device=W0)
        write_in_every_way(x, lambda: None)

        held = x.handle
        x[0] = 1
        with pytest.raises(MemoryError):
            x.numpy()
        assert fh.Tensor(held)[0, 0] == 2
