"""Connections that break and come back, which the user never sees."""

import random
import threading
import uuid

import numpy as np
import pytest

import farhand as fh
from tests.faults.rig import SHORT, Rig, large, meanwhile
from tests.marks import in_rounds
from tests.support import W0, W1, wait_until


@pytest.fixture(scope="module")
def _relayed_rig():
    with Rig() as rig:
        rig.start(2, relayed=True)
        yield rig


@pytest.fixture
def relayed(_relayed_rig):
    with _relayed_rig.borrowed() as rig:
        yield rig


def keep_cutting(relay, rng, *, times, most_bytes):
    """Cuts `times` times, each after a random number of bytes. Returns the list of cuts so far."""
    cuts = []

    def cut():
        cuts.append(relay.cut())
        if len(cuts) < times:
            relay.after(rng.randint(1, most_bytes), cut)

    relay.after(rng.randint(1, most_bytes), cut)
    return cuts


@in_rounds(10_000, 50_000)
def test_each_stateful_op_runs_once_across_many_cuts(shared, rounds):
    relay = shared.relay(shared.workers[0].address)
    session = shared.connect({"worker": [relay.address]})
    rng, name = random.Random(4), uuid.uuid4().hex
    cuts = set(rng.sample(range(rounds), rounds // 500))
    with fh.device(W0):
        total = fh.asarray(0)
        before = session.stats(W0).ops_executed
        for turn in range(rounds):
            count = fh.apply_op("tally", turn, name=name)
            total += count
            if turn in cuts:
                wait_until(relay.cut)
                if rng.random() < 0.5:
                    assert int(count) == turn + 1
    assert int(total) == sum(range(rounds + 1))
    assert session.stats(W0).ops_executed - before == 2 * rounds
    assert relay.connections > len(cuts)
    session.sync()


def test_replies_that_are_cut_short_reach_every_thread(shared):
    relay = shared.relay(shared.workers[0].address)
    shared.connect({"worker": [relay.address]})
    x = fh.asarray(np.arange(10_000), device=W0)
    cuts = keep_cutting(relay, random.Random(5), times=20, most_bytes=500_000)

    def read(offset):
        while len(cuts) < 20:
            np.testing.assert_array_equal((x + offset).numpy(), np.arange(10_000) + offset)

    for reader in [meanwhile(read, offset) for offset in range(3)]:
        reader.result()


@pytest.mark.parametrize("transfer", ["upload", "copy", "fetch"])
@pytest.mark.sampled
def test_a_large_transfer_picks_up_where_it_was_cut(relayed, transfer):
    source, _ = relayed.workers
    session = relayed.connect()
    array = large(64)
    x = None if transfer == "upload" else fh.asarray(array, device=W0)
    cuts = keep_cutting(source.relay, random.Random(6), times=8, most_bytes=8 << 20)
    if transfer == "upload":
        x = fh.asarray(array, device=W0)
    elif transfer == "copy":
        x = x.to_device(W1)
    assert np.array_equal(x.numpy(), array)
    assert len(cuts) == 8
    del x
    wait_until(lambda: session.stats(W0).live_bytes + session.stats(W1).live_bytes == 0)


@pytest.mark.slow
def test_cuts_do_not_add_up_while_transfers_wait_for_a_long_op(relayed, gate):
    source, _ = relayed.workers
    relayed.connect(heartbeat_timeout=SHORT)
    held = gate(fh.asarray(large(), device=W0))
    gate.wait_until_reached()
    results = [
        meanwhile(held.numpy),
        meanwhile(held.to_device(W1).numpy),
        meanwhile(lambda: fh.asarray(large(), device=W0).numpy()),
    ]
    pause = threading.Event()
    for _ in range(6):
        pause.wait(SHORT / 3)
        source.relay.cut()
    gate.open()
    for result in results:
        assert np.array_equal(result.result(), large())
