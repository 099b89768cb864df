"""Ctrl-C and `cancel` on a mesh: a write is whole or absent, and nothing hangs or stays behind."""

import contextlib
import itertools
import sys

import numpy as np
import pytest

import farhand as fh
from farhand.errors import CancelledError
from tests.faults.test_interrupts import interrupt_at
from tests.sharding.support import check

SIZE = 120_000  # so that shards are written in place, and go over the bulk lane
TRIES = 12
_shifts = itertools.count(1)

ACTIONS = {
    "update": lambda x: x.__iadd__(1),
    "shifted write": lambda x: x.__setitem__(..., x[::-1] + 1),
    "new plan": lambda x: fh.roll(x, next(_shifts)),
    "slice": lambda x: x[:5].numpy(),
    "mask": lambda x: x.__setitem__(x >= 0, x + 1),
    "sort": lambda x: fh.sort(x),
    "upload": lambda x: fh.asarray(np.ones(SIZE), device=x.device),
    "fetch": lambda x: x.numpy(),
}


def steps_of(action):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    action()
    sys.setprofile(None)
    return events.count("call") + events.count("c_return")


def check_is_level(x):
    with contextlib.suppress(CancelledError):
        x.numpy()
    values = x.numpy()
    check(x + 0, np.full_like(values, values[0]))
    assert fh.roll(x, 1).sum() == values.sum()


@pytest.mark.parametrize("name", ACTIONS)
@pytest.mark.sampled
def test_ctrl_c_at_any_step(mesh, name):
    x = mesh.shard(np.zeros(SIZE), "all")

    def action():
        ACTIONS[name](x)

    action()
    for step in np.random.default_rng(0).permutation(steps_of(action))[:TRIES]:
        interrupt_at(step, action)
        check_is_level(x)


@pytest.mark.sampled
def test_ctrl_c_while_gradients_are_on_their_way(mesh):
    x = mesh.shard(np.ones((6, 2)), "all")

    def reductions():
        with mesh._backward_pass:
            return [(x.T @ x).copy(), x.T @ x]

    reductions()
    for step in np.random.default_rng(0).permutation(steps_of(reductions))[: 3 * TRIES]:
        interrupt_at(step, reductions)
        check(fh.add(*reductions()), np.full((2, 2), 12.0))


def test_ctrl_c_just_after_a_write_that_only_some_workers_make_in_place(mesh):
    x = mesh.shard(np.zeros(SIZE), "all")
    x += 1
    for step in range(steps_of(lambda: x.__iadd__(1))):
        pinned = mesh.shards(x)[0]
        interrupt_at(step, lambda: x.__iadd__(1))
        assert x.min() == x.max() >= pinned[0].item()


def test_nor_does_it_part_the_components_of_a_parallel_tensor(session):
    with fh.ParallelDevice(session.devices()[:2]) as both:
        x = fh.zeros(3)
        x += 1
        x += 1
    for step in range(steps_of(lambda: x.__iadd__(1))):
        view = both.unpack(x)[0][1:].handle
        interrupt_at(step, lambda: x.__iadd__(1))
        assert len({part[0].item() for part in both.unpack(x)}) == 1
        del view


@pytest.mark.parametrize(("size", "names"), [(SIZE, ["all"]), (9, ["all"]), (9, [])])
@pytest.mark.sampled
def test_a_cancel_among_exchanges_and_writes(session, mesh, size, names):
    x = mesh.shard(np.zeros(size), *names)
    for count in range(1, 9):
        for _ in range(count):
            x += 1
            x[...] = fh.roll(x, 1) + fh.max(x) - x[::-1]
        head = x[:2]
        lost = head + 1
        session.cancel()
        check_is_level(x)
        assert head.tolist() == [x[-1].item()] * 2
        del lost
