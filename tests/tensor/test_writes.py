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
    with (
        fh.LocalCluster(1, memory_limit=nbytes * 3 // 2, spill_limit=0) as cluster,
        fh.connect(cluster),
    ):
        write_in_every_way(fh.zeros((ROWS, COLUMNS), device=W0), lambda: None)
        x = fh.asarray(np.zeros((ROWS, COLUMNS)), device=W0)
        write_in_every_way(x, lambda: None)

        held = x.handle
        x[0] = 1
        with pytest.raises(MemoryError):
            x.numpy()
        assert fh.Tensor(held)[0, 0] == 2


TURNS = {
    "quarter": lambda x: x.T[::-1],
    "reshaped": lambda x: x.reshape(-1)[::-1][::-1].reshape(x.shape[::-1]).T.T,
    "complex part": lambda x: x.real.T[::-1],
    "shrinking": lambda x: x.T[1:] if min(x.shape) > 30 else x.T[::-1],
}


@pytest.mark.parametrize("turn", TURNS.values(), ids=TURNS)
def test_a_write_through_a_long_chain_of_views_costs_what_an_early_one_does(session, turn):
    def play(xp, turns, **where):
        boards = xp.zeros((2, 40, 50), dtype="complex64", **where)
        board = boards[xp.asarray([0, 1], **where).argmax()]
        for count in range(turns):
            board = turn(board)
            board[0, 1] = count
        return boards

    counts = []
    for turns in (15, 150):
        before = session.stats(W0).ops_executed
        np.testing.assert_array_equal(play(fh, turns, device=W0), play(np, turns))
        counts.append(session.stats(W0).ops_executed - before)
    assert counts[1] < 15 * counts[0]


@pytest.mark.parametrize("dtype", [fh.float64, fh.bfloat16])
def test_gradients_pass_through_a_long_chain_of_views(dtype):
    def last_corner(x):
        for _ in range(9):
            x = x.T[::-1]
        return x[0, 0]

    assert fh.grad(last_corner)(fh.zeros((2, 3), dtype)).tolist() == [[0, 0, 1], [0, 0, 0]]
