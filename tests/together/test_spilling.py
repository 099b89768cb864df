"""Workers that spill, while they are copied, killed, checkpointed and published from."""

import math

import numpy as np
import pytest

import farhand as fh
from farhand import testing
from farhand._remote.recovery import cuts, planner
from tests.marks import slow
from tests.recovery.support import cut
from tests.support import W0, W1, wait_until

MIB = 1 << 20
ROWS = 3072  # of 8 KiB: 24 MiB, on two workers of 8


@pytest.fixture(scope="module")
def _cramped(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("spill_dir", "data_root")}
    with testing.Cluster(2, memory_limit=8 * MIB, spill_limit=96 * MIB, **folders) as cluster:
        cluster.spill_dir = folders["spill_dir"]
        yield cluster


@pytest.fixture(autouse=True)
def _no_leaks():
    """Workers are replaced."""


@pytest.fixture
def cramped(_cramped, monkeypatch):
    monkeypatch.setattr(planner, "_REFUSED_SECONDS", 0)  # for which a survivor is spared
    monkeypatch.setattr(cuts, "_LEAST_SECONDS", math.inf)  # so only the tests cut
    _cramped.mend()
    return _cramped


@pytest.fixture
def session(cramped):
    with fh.connect(cramped) as session:
        yield session


def numbers(np):
    return np.reshape(np.arange(ROWS * 1024.0), (ROWS, 1024))


@pytest.mark.parametrize("with_cut", [slow(False), True])
def test_a_stand_in_holds_several_times_its_memory(cramped, session, with_cut):
    with fh.Mesh(session.devices()):
        x = numbers(fh)
        x += 1
        if with_cut:
            cut(session)
        x[1:] += x[:-1] * 0 + 1
        session.sync()
        assert session.stats(W1).spilled_bytes
        cramped.kill(W1)
        x -= fh.min(x)
    expected = numbers(np)
    expected[1:] += 1
    np.testing.assert_array_equal(x.numpy(), expected)


def test_what_is_spilled_can_be_checkpointed_and_published(cramped, session):
    with fh.Mesh(session.devices()):
        x = numbers(fh)
        fh.Checkpoint("run", {"x": x}).save()
        session.publish("x", x)
        x += 1
        state = {"x": fh.zeros(x.shape)}
        del x
        fh.Checkpoint("run", state).restore()
    with fh.connect(cramped) as other:
        np.testing.assert_array_equal(other.open("x")[::100].numpy(), numbers(np)[::100])
        other.unpublish("x")
    np.testing.assert_array_equal(state["x"].numpy(), numbers(np))


def test_copies_give_way_to_spilling_and_keep_within_its_limit(cramped, session, caplog):
    def fill(count):
        made = [fh.full(MIB // 4, float(n), device=W0) for n in range(count // 2)]
        session.sync()
        return made

    first = fill(40)
    cut(session)
    link = first[0].device._link
    (folder,) = cramped.spill_dir.glob(f"*/{link.info.incarnation}")
    assert sum(path.stat().st_size for path in folder.glob("*")) >= 40 * MIB
    second = fill(40)
    wait_until(lambda: "needs its disk for spilling" in caplog.text)
    link.log.is_refused = False
    link.hasten_cut()
    wait_until(lambda: link.log.is_refused)
    wait_until(lambda: not list(folder.glob("[0-9a-f]" * 8 + "*")))
    assert [float(x[-1]) for x in first + second] == [*range(20)] * 2
    del second
    session.sync()
    wait_until(lambda: link.hasten_cut() or not link.log.forgone)
    cramped.kill(W0)
    assert [float(x[-1]) for x in first] == [*range(20)]
