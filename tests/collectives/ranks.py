"""What each process of test_multi_client.py runs: `farhand run -m tests.collectives.ranks NAME`."""

import collections
import concurrent.futures
import enum
import os
import signal
import sys
import threading

import numpy as np
import pytest

import farhand as fh
from farhand import collectives, errors
from tests.collectives.support import expected
from tests.support import wait_until


def total(value=1.0, **where):
    return float(collectives.all_reduce(fh.asarray(value), **where))


def values(session, world):
    rng = np.random.default_rng(0)
    for shape in [(7, 5), (301, 203)]:
        arrays = list(rng.normal(size=(world.size, *shape)))
        for name in collectives.__all__:
            for device in ("/job:localhost", "/job:worker/task:0"):
                x = fh.asarray(arrays[world.rank], device=device)
                y = getattr(collectives, name)(x)
                assert y.device == x.device
                np.testing.assert_allclose(y.numpy(), expected(name, arrays)[world.rank])


def derivatives(session, world):
    arrays = list(np.random.default_rng(0).normal(size=(world.size, 7, 2)))
    calls = [(name, {}) for name in collectives.__all__]
    calls += [("all_reduce", {"op": "max"}), ("all_reduce", {"op": "product"})]
    for name, attrs in calls:

        def loss(x, name=name, attrs=attrs):
            results = getattr(collectives, name)(x, **attrs)
            return sum(fh.sum(fh.sin(y)) for y in (results if type(x) is list else [results]))

        wanted = fh.grad(loss)(list(map(fh.asarray, arrays)))[world.rank].numpy()
        for function in (loss, fh.function(loss)):
            found = fh.grad(function)(fh.asarray(arrays[world.rank]))
            np.testing.assert_allclose(found.numpy(), wanted, atol=1e-12)


def groups_and_keys(session, world):
    if world.rank != 1:
        assert collectives.all_gather(fh.asarray([world.rank]), group=[2, 0]).tolist() == [2, 0]
    alone = np.arange(100_000.0)
    for name in collectives.__all__:
        found = getattr(collectives, name)(fh.asarray(alone), group=[world.rank])
        np.testing.assert_array_equal(found.numpy(), alone)
    with pytest.raises(ValueError, match="a group lists distinct ranks"):
        total(group=[world.rank, 7])

    def work(key):
        length = 50_000 if key % 2 else 1
        sums = [collectives.all_reduce(fh.full(length, key + i), key=key) for i in range(10)]
        return [int(y[-1]) for y in sums]

    keys = np.random.default_rng(world.rank).permutation(4).tolist()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for key, sums in zip(keys, pool.map(work, keys), strict=True):
            assert sums == [3 * (key + i) for i in range(10)]


def disagreements(session, world):
    odd = world.rank == 1
    for call, sent in [
        (lambda: collectives.all_reduce(fh.ones(100_000 if odd else 3)), r"\(100000,\)"),
        (lambda: collectives.all_reduce(fh.ones(3, dtype=fh.bool if odd else None)), "bool"),
        (lambda: collectives.all_reduce(fh.ones(3), "max" if odd else "sum"), "op='max'"),
        (lambda: (collectives.broadcast if odd else collectives.all_reduce)(fh.ones(3)), "broad"),
    ]:
        listing = rf"(?s)rank 0 .*float64.*\n  rank 1 \(/job:client/\S*\) sent [^\n]*{sent}.*rank 2"
        with pytest.raises(errors.InvalidArgumentError, match=listing):
            call()
        assert total() == 3


def nests(session, world):
    colour = enum.Enum("Colour", "RED BLUE")
    keys = ["a", 7, 2.5, b"a", None, ("a", 1), frozenset("xyz"), colour.RED, colour.BLUE, int, str]
    own = [np.str_("a"), np.int64(7), np.float32(2.5), *keys[3:]] if world.rank else keys
    order = np.random.default_rng(world.rank).permutation(len(keys))
    entries = {own[n]: {"x": [fh.asarray(n), None]} for n in order}
    for totals in (
        collectives.all_reduce(entries),
        fh.function(lambda: collectives.all_reduce(entries))(),
    ):
        assert [int(totals[key]["x"][0]) for key in keys] == [3 * n for n in range(len(keys))]

    pair = collections.namedtuple("Pair", "b w" if world.rank else "w b")
    totals = collectives.all_reduce(pair(w=fh.asarray(1), b=fh.asarray(10)))
    assert (type(totals), int(totals.w), int(totals.b)) == (pair, 3, 30)
    assert collectives.all_reduce({"a": None}) == {"a": None}

    one = fh.asarray(1.0)
    many = dict.fromkeys(range(20), one)
    for usual, odd, text in [
        ({"bias": one, "loss": one}, {"loss": one, "scale": one}, r"\['scale'\]"),
        ({"a": one, "b": None}, {"a": None, "b": one}, "unconnected_gradients"),
        ({"a": one}, {"a": None}, r"\['a'\]=None"),
        ({"a": one}, {}, "{}"),
        ({"a": [one]}, {"a": [one, one]}, r"\['a'\]\[1\]"),
        (many | {"y": one}, many | {"z": one}, "15 more"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=text):
            collectives.all_reduce(odd if world.rank == 1 else usual)
        assert total() == 3

    def loss(x):
        return collectives.all_reduce({"left": x, "right": 2 * x})[
            "left" if world.rank else "right"
        ]

    with pytest.raises(errors.InvalidArgumentError, match=r"(?s)as \['right'\].*as \['left'\]"):
        fh.grad(loss)(one)


def failed_input(session, world):
    with fh.device("/job:worker/task:0"):
        x = fh.take(fh.ones(3), fh.asarray([9 if world.rank == 2 else 0]))
    with pytest.raises(IndexError, match=r"rank 2 \(/job:client/\S*task:2\) has a failed input"):
        collectives.all_reduce(x)
    assert total() == 3


def late(session, world):
    agent = session.manager.coordination_agent
    if world.rank == 1:
        agent.barrier("the others have given up")
    else:
        world.timeout = 0.5
    with pytest.raises(TimeoutError, match=r"waiting for .*rank 1 \(/job:client/\S*task:1\)"):
        total()
    world.timeout = 60
    if world.rank != 1:
        agent.barrier("the others have given up")
    assert total() == 3


def interrupted(session, world):
    agent = session.manager.coordination_agent
    if world.rank == 0:

        def interrupt():
            wait_until(lambda: world._exchanges)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            total()
        assert total(group=[0]) == 1
        agent.barrier("rank 0 has given up")
    else:
        agent.barrier("rank 0 has given up")
        with pytest.raises(errors.AbortedError, match=r"rank 0 .* was interrupted"):
            total()
    assert total() == 3


def all_that_can_go_on(session, world):
    for step in (values, derivatives, groups_and_keys, disagreements, nests, failed_input, late):
        step(session, world)
        session.manager.coordination_agent.barrier("next")
    interrupted(session, world)
    assert session.manager.enable_collective_ops().size == 3
    assert total() == 3


def lost(session, world, how):
    assert total() == 3
    if world.rank == 1:
        return None if how == "exit" else os.kill(os.getpid(), getattr(signal, how))
    with pytest.raises(errors.WorkerLostError, match="/job:client/replica:0/task:1"):
        total()
    assert total(group=[0, 2]) == 2
    if how == "SIGSTOP":
        print(f"rank {world.rank} is done", flush=True)
        sys.exit(7)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with fh.connect() as session:
        world = session.manager.enable_collective_ops(timeout=60)
        globals()[sys.argv[1]](session, world, *sys.argv[2:])
    assert total(5.0) == 5  # a group of one again
    print(f"rank {world.rank} is done", flush=True)
