"""Values on their way between workers, and writes that workers agree on."""

import itertools
import random

import numpy as np
import psutil
import pytest

import farhand as fh
from farhand import errors
from farhand._remote import exchange
from farhand._remote.handles import RemoteHandle
from farhand_core.ops.base.registry import lookup
from farhand_core.specs import TensorSpec
from farhand_core.transfer.wire import COMMAND
from tests.collectives.support import start_with_lane_relay, worker
from tests.faults.rig import GRACE, HOUR, SHORT, Rig, full_name, large, meanwhile, within
from tests.support import W0, W1, wait_until

MIB = 1 << 20
LIMIT = 64 * MIB
WORKERS = [worker(task) for task in range(4)]


@pytest.fixture(scope="module")
def _daemons():
    with Rig() as rig:
        rig.start(len(WORKERS), memory_limit=LIMIT, spill_limit=0)
        yield rig


@pytest.fixture
def four(_daemons):
    with _daemons.borrowed() as rig:
        session = rig.connect_when_empty()
        yield session
        session.sync()


def sent(session, task=W0):
    stats = session.stats(task)
    return np.array([stats.bytes_to_peers, stats.messages_to_peers, stats.bytes_to_clients])


def test_random_copies_give_the_values_and_leave_nothing(four):
    rng = random.Random(0)
    pairs = []
    for size in (0, 1, 64, 180, 182, 600):
        array = np.arange(size * size, dtype=rng.choice(["int64", "float64"])).reshape(size, size)
        pairs.append((fh.asarray(array, device=rng.choice(WORKERS)), array))
    for _ in range(300):
        x, array = pairs[place := rng.randrange(len(pairs))]
        step = rng.choice([lambda a: a, lambda a: a.T, lambda a: a[::-1], lambda a: a + 1])
        pairs[place] = step(x).to_device(rng.choice(WORKERS)), step(array)
    for x, array in pairs:
        np.testing.assert_array_equal(x.numpy(), array, strict=True)
    del x, pairs
    wait_until(lambda: not any(four.stats(task).live_bytes for task in WORKERS))


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_a_transpose_arrives_with_its_values_and_can_be_written(four, axes):
    array = np.arange(30 * 40 * 600).reshape(30, 40, 600)
    copy = fh.permute_dims(fh.asarray(array, device=W0)[::-1, 3:, 7:], axes)
    copy = copy[..., None][1:].to_device(W1)
    expected = array[::-1, 3:, 7:].transpose(axes)[..., None][1:].copy()
    copy[2] = expected[2] = -1
    np.testing.assert_array_equal(copy.numpy(), expected, strict=True)


@pytest.mark.parametrize("size", [3, MIB])
def test_a_receive_holds_up_only_what_needs_its_value(four, gate, size):
    copy = gate(fh.ones(size, device=W0)).to_device(W1)
    gate.wait_until_reached()
    assert int(fh.arange(4, device=W1).sum()) == 6
    synced = meanwhile(four.stats, W1)
    total = copy.sum()
    assert not synced.done()
    gate.open()
    assert synced.result().live_bytes >= 8 * size
    assert float(total) == size


@pytest.mark.parametrize("size", [MIB // 8, 2 * MIB])
def test_a_sender_that_runs_ahead_holds_little(four, gate, size):
    total = gate(fh.zeros((), device=W1))
    before = sent(four)
    count = 2 * LIMIT // size if size > MIB else 64
    for number in range(count):
        total = total + fh.full(size // 8, float(number), device=W0).to_device(W1)[-1]
    gate.wait_until_reached()
    gate.open()
    assert float(total) == sum(range(count))
    assert list(sent(four) - before) == [count * size, count, 0]


def test_an_op_waits_for_the_room_that_a_send_still_holds(four, gate):
    gate(fh.zeros((), device=W1))
    copy = fh.ones(5 * MIB, device=W0).to_device(W1)
    total = fh.ones(5 * MIB, device=W0).sum()
    gate.wait_until_reached()
    gate.open()
    assert float(total) == float(copy.sum()) == 5 * MIB


def test_an_all_to_all_of_strided_pieces_fits_beside_its_result(four):
    rows = [fh.ones((512, 4096), device=task) * i for i, task in enumerate(WORKERS)]  # 16 MiB
    pieces = {
        (i, j): rows[i][:, 1024 * j : 1024 * (j + 1)].to_device(WORKERS[j])
        for step, i in itertools.product(range(1, 4), range(4))
        for j in [(i + step) % 4]
    }
    assert all(float(piece.mean()) == i for (i, _), piece in pieces.items())


def test_bytes_are_counted_and_charged_to_their_line(four):
    x = fh.ones(MIB // 8, device=W0)
    before = sent(four)
    with fh.profile() as profile:
        for _ in range(2):
            x[:10].to_device(W1)
        x.to_device(W1)
        x.numpy(), x[:3].numpy()
    assert list(sent(four) - before) == [MIB + 160, 3, MIB + 24]
    charged = sorted((cost.line, cost.nbytes) for cost in profile.ops if cost.nbytes)
    assert [nbytes for _, nbytes in charged] == [160, MIB]
    assert all(line.startswith(__file__) for line, _ in charged)
    assert "x.to_device(W1)" in repr(profile).partition("Lines that moved")[2]


def test_a_failure_travels_with_its_line(four):
    failed = fh.ones(3, device=W0)[fh.asarray([7], device=W0)]
    with pytest.raises(IndexError, match=rf"on {full_name(0)}.*{__file__}"):
        failed.to_device(W1).to_device(WORKERS[2]).numpy()


def test_a_value_that_finds_no_room_fails_alone(four):
    ballast = fh.ones(5 * MIB, device=W1)
    x = fh.ones(5 * MIB, device=W0)
    copy, small = x.to_device(W1), x[:2].to_device(W1)
    with pytest.raises(errors.OutOfMemoryError, match=rf"to_device on {full_name(1)}"):
        copy.numpy()
    assert float(small.sum()) == 2 == float(ballast[:2].sum())
    del x
    wait_until(lambda: four.stats(W0).live_bytes == 0)


@pytest.mark.parametrize("size", [3, MIB])
def test_cancel_ends_a_receive_and_later_ones_match_their_sends(four, gate, size):
    copy = gate(fh.zeros(size, device=W0)).to_device(W1)
    gate.wait_until_reached()
    four.cancel()
    with pytest.raises(errors.CancelledError):
        copy.numpy()
    later = fh.ones(size, device=W0).to_device(W1)
    gate.open()
    assert float(later.sum()) == size
    wait_until(lambda: four.stats(W0).live_bytes == 0)


def test_small_values_survive_cuts(rig, bulk):
    lane = start_with_lane_relay(rig)
    rig.start(1)
    rig.connect()
    relay = lane if bulk == "lane" else rig.workers[0].relay
    cuts = []

    def cut():
        cuts.append(relay.cut())
        relay.after(MIB + 17, cut)

    relay.after(MIB, cut)
    x = fh.arange(4096, device=W0)
    copies = [(x + number).to_device(W1) for number in range(200)]
    assert np.array_equal(fh.stack(copies).numpy(), np.arange(4096) + np.arange(200)[:, None])
    assert len(cuts) >= 5


@pytest.fixture
def apart(rig):
    """A session, and the relays through which its second worker reaches its first."""
    lane = start_with_lane_relay(rig, memory_limit=LIMIT, spill_limit=0)
    rig.start(1)
    direct = rig.workers[0].settings["listen"]
    session = rig.connect({"worker": [direct, rig.workers[1].address]}, heartbeat_timeout=SHORT)
    session.devices()[0]._link.attachment._peer_address = rig.workers[0].address
    return session, (lane, rig.workers[0].relay)


@pytest.mark.final_losses
def test_a_sender_is_freed_of_a_receiver_that_cannot_reach_it(apart):
    session, relays = apart
    x = fh.asarray(large(8), device=W0)
    assert int(x[:2].to_device(W1).sum()) == 1
    for relay in relays:
        relay.partition()
    copies = [(x + 1).to_device(W1) for _ in range(3)]
    with within(SHORT + GRACE), pytest.raises(errors.WorkerLostError, match=full_name(0)):
        copies[-1].numpy()
    wait_until(lambda: session.stats(W0).live_bytes == x.nbytes)
    for relay in relays:
        relay.heal()
    assert int(x[:3].to_device(W1).sum()) == 3


def test_threads_do_not_grow_with_the_peers(four, _daemons):
    def threads():
        return psutil.Process(_daemons.workers[0].daemon.pid).num_threads()

    def exchange_with(task):
        assert float(fh.ones(MIB // 16, device=W0).to_device(task).to_device(W0)[0]) == 1

    before = threads()
    for task in WORKERS[1:]:
        exchange_with(task)
    wait_until(lambda: threads() <= before + 6, explain=lambda: (before, threads()))


# Agreeing


def write_together(targets, values, op="add"):
    """Does `target op= value` on each target's worker, as a mesh would."""
    links = [x.device._link for x in targets]
    plans, results = [], []
    for x, y, neighbours in zip(targets, values, exchange.agreement(links), strict=True):
        old, device = x.handle, x.device
        key = (lookup(op), True, old.spec, y.handle.spec)
        call = device._prepare(key, lookup(op), [old, y.handle], {}, True)
        new = RemoteHandle(device, TensorSpec(x.shape, x.dtype))
        write = call.template.id, 0, old.id, y.handle.id, new.id
        plans.append([exchange.AGREE, 0, 1, *neighbours, *write, COMMAND, -new.id, old.id])
        results.append(fh.Tensor(new))
    exchange.Queues(links).submit(plans)
    targets[:] = results


@pytest.mark.parametrize("size", [3, 5 * MIB])  # the larger has no room for a copy
@pytest.mark.parametrize("culprit", [0, 3])
def test_a_write_happens_everywhere_or_nowhere(four, size, culprit):
    shards = [fh.zeros(size, device=task) for task in WORKERS]
    ones = [fh.ones(1, device=task) for task in WORKERS]
    write_together(shards, ones)
    spoiled = list(ones)
    spoiled[culprit] = ones[culprit][fh.asarray([7], device=WORKERS[culprit])]
    write_together(shards, spoiled)
    write_together(shards, ones)
    with pytest.raises(IndexError, match=full_name(culprit)):
        shards[1][0].numpy()
    assert [float(shard.mean()) for shard in shards] == [1] * 4
    write_together(shards, ones)
    assert [float(shard.mean()) for shard in shards] == [2] * 4


def test_a_kernel_that_fails_on_one_small_shard_undoes_the_rest(four):
    shards = [fh.full(3, 2, device=task) for task in WORKERS]
    powers = [fh.asarray([n], device=task) for n, task in zip([2, 2, -1, 2], WORKERS, strict=True)]
    write_together(shards, powers, "pow")
    with pytest.raises(ValueError, match="negative"):
        shards[0].numpy()
    assert [shard.numpy().tolist() for shard in shards] == [[2, 2, 2]] * 4


def test_a_cancelled_write_is_skipped_by_those_who_were_ready(four, gate):
    shards = [fh.zeros(MIB, device=task) for task in WORKERS]
    ones = [fh.ones(1, device=task) for task in WORKERS]
    four.sync()
    gate(ones[3])
    write_together(shards, ones)
    gate.wait_until_reached()
    four.cancel()
    gate.open()
    with pytest.raises(errors.CancelledError):
        shards[2][0].numpy()
    assert [float(shard.max()) for shard in shards] == [0] * 4


@pytest.mark.final_losses
def test_a_shard_that_misses_the_verdict_never_shows_its_old_values(apart):
    shards = [fh.zeros(3, device=task) for task in (W0, W1)]
    for relay in apart[1]:
        relay.partition()
    write_together(shards, [fh.ones(1, device=task) for task in (W0, W1)])
    assert shards[0].numpy().tolist() == [1, 1, 1]
    for _ in range(2):
        with pytest.raises(errors.WorkerLostError, match=full_name(0)):
            shards[1].numpy()


@pytest.mark.final_losses
def test_a_worker_that_dies_before_it_votes_is_named_and_nothing_is_written(rig, gate):
    *_, victim = rig.start(3)
    rig.connect(heartbeat_timeout=HOUR)
    shards = [fh.zeros(MIB, device=task) for task in WORKERS[:3]]
    ones = [fh.ones(1, device=task) for task in WORKERS[:3]]
    gate(ones[2])
    write_together(shards, ones)
    gate.wait_until_reached()
    victim.kill()
    with pytest.raises(errors.WorkerLostError, match=full_name(2)):
        shards[1][0].numpy()
    assert [float(shard.max()) for shard in shards[:2]] == [0, 0]
