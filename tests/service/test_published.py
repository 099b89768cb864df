"""Data under names, which outlives its session."""

import asyncio
import collections
import concurrent.futures
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import farhand as fh
from farhand import errors
from farhand._cluster import catalogue
from farhand._cluster.catalogue import _call
from farhand_core.ops.base.shelf import VARIABLE
from farhand_protos.v1 import sharing_pb2
from tests.recovery.support import cut
from tests.sharding.support import anyhow, check
from tests.support import W0, W1, wait_until

Pair = collections.namedtuple("Pair", "left right")

VALUES = np.arange(600_000.0).reshape(600, 1000)


def live_bytes(session):
    return sum(session.stats(task).live_bytes for task in (W0, W1))


def test_a_nest_outlives_its_session_and_is_never_copied(shared, session):
    empty = live_bytes(session)
    with shared.connect() as publisher, fh.Mesh(publisher.devices()) as mesh:
        plain = fh.arange(4, dtype=fh.int8, device=W1)
        tree = {"m": mesh.shard(VALUES, None, "all"), 2: Pair(plain, [plain.sum(), (None, "a")])}
        held = live_bytes(publisher)
        publisher.publish("nest", tree)
        expected = fh.fetch(tree)
    assert session.published() == ["nest"]
    opened = session.open("nest")
    np.testing.assert_equal(fh.fetch(opened), expected)
    assert opened[2].left.device == W1 and opened[2].left.dtype == fh.int8
    assert opened["m"].device.layout(opened["m"]) == (None, "all")
    assert live_bytes(session) == pytest.approx(held, abs=100)
    assert_array_equal(opened["m"] + session.open("nest")["m"], 2 * VALUES)

    session.unpublish("nest")
    assert session.published() == []
    assert_array_equal(opened["m"], VALUES)
    del opened
    wait_until(lambda: live_bytes(session) == empty)


def test_any_layout_comes_back(session):
    rng = np.random.default_rng(0)
    mesh = fh.Mesh(session.devices()[::-1], min_shard_bytes=0)
    arrays = [rng.normal(size=rng.integers(0, 7, rng.integers(4))) for _ in range(30)]
    tensors = [anyhow(mesh, array, rng) for array in arrays]
    session.publish("layouts", tensors)
    for x, before, array in zip(session.open("layouts"), tensors, arrays, strict=True):
        assert x.device is mesh and x.handle.layout == before.handle.layout
        check(x, array)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_no_write_reaches_what_is_published(shared, session, is_sharded):
    x = fh.asarray(VALUES, device=fh.Mesh(session.devices()) if is_sharded else W0)
    session.publish("kept", [x, x[1:]])
    x += 1
    reader = shared.connect()
    whole, part = reader.open("kept")
    whole[0] = -1
    part *= 2
    fh.Variable(reader.open("kept")[0]).assign_add(1)
    fh.exp(reader.open("kept")[0] * 0)
    reader.sync()
    assert whole[0, 5] == -1 and x[0, 5] == 6
    np.testing.assert_equal(fh.fetch(session.open("kept")), [VALUES, VALUES[1:]])


def test_a_name_has_one_version_wherever_its_parts_are(shared, session):
    def publish(number):
        own = sessions[number]
        try:
            own.publish("raced", fh.full((), number, device=own.devices()[number % 2]))
        except errors.AlreadyExistsError as error:
            assert "overwrite=True" in str(error)
            return None
        return number

    sessions = [shared.connect() for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        (winner,) = {*pool.map(publish, range(4))} - {None}
    assert session.open("raced") == winner
    with session.as_default():
        session.publish("raced", fh.full((), 9, device=(W1, W0)[winner % 2]), overwrite=True)
    assert sessions[0].open("raced") == 9


def test_a_reader_gets_one_whole_version_while_it_is_replaced(shared, session):
    def publish(number):
        devices = session.devices()
        pair = [fh.full((), number, device=devices[number >> bit & 1]) for bit in range(2)]
        session.publish("pair", pair, overwrite=True)

    publish(0)
    reader = shared.connect()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        turns = [pool.submit(publish, number) for number in range(1, 12)]
        while not turns[-1].done():
            first, second = fh.fetch(reader.open("pair"))
            assert first == second
    assert [turn.result() for turn in turns] and reader.open("pair")[1] == 11
    reader.sync()


def test_a_shared_variable_opens_by_its_name(shared, session):
    made = fh.Variable(fh.zeros(3, device=W1), shared_name="weights")
    with shared.connect() as other:
        opened = other.open("weights")
        assert (opened.shared_name, opened.shape, opened.device) == ("weights", (3,), W1)
        opened.assign_add(2)
    assert made.tolist() == [2, 2, 2]
    with pytest.raises(errors.AlreadyExistsError, match="a shared variable"):
        session.publish("weights", fh.ones(1, device=W0), overwrite=True)
    with pytest.raises(errors.NotFoundError, match=r"call delete\(\)"):
        session.unpublish("weights")

    twin = fh.Variable(fh.ones(1, device=W0), shared_name="weights")
    with pytest.raises(errors.InvalidArgumentError, match="each have a shared variable"):
        session.open("weights")
    with fh.device(W0):
        assert session.open("weights").shape == (1,)
    made.delete()
    twin.delete()
    with pytest.raises(errors.NotFoundError):
        session.open("weights")


def test_mistakes_are_named_and_publish_nothing(shared, session):
    x = fh.ones(3, device=W0)
    session.publish("embeddings", x)
    for call in session.open, session.unpublish:
        with pytest.raises(errors.NotFoundError, match="Did you mean 'embeddings'"):
            call("embedings")
    with pytest.raises(errors.AlreadyExistsError, match="published data"):
        fh.Variable(x, shared_name="embeddings")
    for name, tree, message in [
        ("", x, "1 to 1024 characters"),
        ("a", [x, fh.ones(1)], "only workers and meshes"),
        ("a", np.ones(1), "not a ndarray"),
        ("a", {(1, 2): x}, "a key is"),
        ("a", x[fh.asarray([5], device=W0)], "out of bounds"),
        ("a", fh.ones(1, device=shared.connect().devices()[0]), "another session's"),
    ]:
        with pytest.raises(errors.FarhandError, match=message):
            session.publish(name, tree)
    assert session.published() == ["embeddings"]


def test_what_is_only_staged_goes_with_its_session(shared, session):
    with shared.connect() as publisher:
        link = publisher.devices()[0]._link
        staging = sharing_pb2.Staging(session=link.peer.session, name="half", version=VARIABLE + 1)
        _call(link, "Stage", staging)
        assert session.published() == []
    session.publish("half", fh.ones(1, device=W0))


def before_commits(monkeypatch, act):
    def call(link, method, request):
        if method == "Commit":
            act(link, request)
        return _call(link, method, request)

    monkeypatch.setattr(catalogue, "_call", call)


def test_a_version_that_is_dropped_early_takes_no_other_with_it(session, monkeypatch):
    def drop(link, commitment):
        _call(link, "Remove", sharing_pb2.Removal(name="model", version=commitment.version))

    session.publish("model", fh.ones(1, device=W0))
    before_commits(monkeypatch, drop)
    with pytest.raises(errors.AbortedError, match="was not published"):
        session.publish("model", fh.zeros(1, device=W0), overwrite=True)
    assert session.open("model") == 1


@pytest.mark.parametrize("commits", [0, 1])
def test_a_client_that_is_killed_leaves_one_whole_version(shared, session, commits):
    session.publish("pair", [fh.ones((), device=device) for device in session.devices()])
    client = shared.script(f"""
        from farhand._cluster import catalogue
        call, left = catalogue._call, iter(range({commits}, -1, -1))
        def dying(link, method, request):
            if method == "Commit" and not next(left):
                os.kill(os.getpid(), signal.SIGKILL)
            return call(link, method, request)
        catalogue._call = dying
        session = connect()
        session.publish("pair", [fh.full((), 2, device=x) for x in (W0, W1)], overwrite=True)
    """)
    assert client.wait(30) == -9

    def shares():
        return [x.is_staged for _, x in catalogue._survey(session._links(), "pair")]

    wait_until(lambda: shares() == [False, False], explain=shares)
    assert fh.fetch(session.open("pair")) == [1 + commits] * 2


def test_a_cancelled_request_leaves_nothing_half_published(shared, session, monkeypatch):
    is_halfway, is_cancelled = threading.Event(), threading.Event()

    def hold_one_back(link, commitment):
        if link.task.endswith("1"):
            is_halfway.set()
            is_cancelled.wait()

    async def request():
        async with shared.connect() as own:
            pair = [fh.full((), 2, device=device) for device in own.devices()]
            await own.publish_async("pair", pair, overwrite=True)

    async def main():
        task = asyncio.create_task(request())
        await asyncio.to_thread(is_halfway.wait, 20)
        task.cancel()
        await asyncio.wait([task])
        is_cancelled.set()

    session.publish("pair", [fh.ones((), device=device) for device in session.devices()])
    before_commits(monkeypatch, hold_one_back)
    asyncio.run(main())
    wait_until(lambda: all(session.stats(task).sessions == 1 for task in (W0, W1)))
    assert fh.fetch(session.open("pair")) == [2, 2]


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_replay_neither_publishes_again_nor_reads_a_name_anew(rig, is_cut):
    _, second = rig.start(2, coordinator=True)
    other, session = rig.connect(), rig.connect()
    shared = fh.Variable(fh.ones(2, device=W0), shared_name="count")
    session.publish("once", fh.ones(2, device=W0))
    session.publish("changed", fh.full(2, 2.0, device=W0))
    session.publish("stays", fh.asarray(VALUES, device=W0))
    session.publish("lost", fh.asarray(VALUES, device=fh.Mesh(session.devices())))
    changed, count = session.open("changed"), session.open("count")
    count.assign_add(1)
    stays = session.open("stays")
    moved = stays[3, :2].to_device(W1) * 2
    if is_cut:
        cut(session)
    session.sync()
    other.unpublish("once")
    other.publish("changed", fh.zeros(2, device=other.devices()[0]), overwrite=True)

    held = session.stats(W0).live_bytes
    second.kill()
    assert moved.tolist() == [6000, 6002] and changed.tolist() == [2, 2]
    assert_array_equal(stays, VALUES)
    assert session.stats(W0).live_bytes < held + VALUES.nbytes / 4  # it has no copy of its own
    assert count.assign_add(1).tolist() == shared.tolist() == [3, 3]
    assert session.published() == ["changed", "lost", "stays"]
    with pytest.raises(errors.WorkerLostError, match="lacks 1 of its 2 parts"):
        other.open("lost")

    session.publish("from a stand-in", fh.asarray(VALUES, device=fh.Mesh([moved.device, W0])))
    assert_array_equal(rig.connect().open("from a stand-in") + 1, VALUES + 1)
