"""Where there is no room for copies, recovery costs a program nothing but its safety."""

import numpy as np
import pytest

import farhand as fh
from farhand._remote.recovery import cuts, uploads
from farhand.errors import WorkerLostError
from farhand_core.memory import disks
from tests.faults.rig import large
from tests.recovery import plugin
from tests.recovery.support import copies, cut
from tests.support import W0, W1, wait_until


@pytest.fixture
def fill_disk(session):
    yield lambda: plugin.set_disk(fh.zeros(1, device=W0), is_full=True).numpy()
    plugin.set_disk(fh.zeros(1, device=W0), is_full=False).numpy()


def test_cuts_that_fail_leave_no_files(pair, session, fill_disk, monkeypatch):
    before = copies(pair)
    x = fh.zeros(1 << 18, device=W1) + fh.ones(1, device=W0).to_device(W1)
    cut(session)
    fill_disk()
    failed, tidy = [], cuts.Cuts._tidy
    monkeypatch.setattr(cuts.Cuts, "_tidy", lambda *args: failed.append(tidy(*args)))
    x += 1
    session.sync()
    x.device._link.hasten_cut()
    wait_until(lambda: failed)
    needed = {f"{-part.id:x}" for link in session._links() for part in link.log.copy.parts}
    wait_until(lambda: {path.name for path in copies(pair) - before} == needed)
    monkeypatch.setattr(cuts, "LOG_BYTES", 1)
    x.device._link.hasten_cut()
    wait_until(lambda: not copies(pair) - before)


def test_a_worker_stops_remembering_shared_variables(session, fill_disk, caplog):
    fill_disk()
    shared = fh.Variable(np.zeros(1 << 17), device=W0, shared_name="remembered")

    def read():
        shared.assign_add(1)
        return int(plugin.remembered(shared * 1))

    wait_until(lambda: read() > 0)
    plugin.set_journal_limit(fh.zeros(1, device=W0), nbytes=4 << 20)
    try:
        wait_until(lambda: read() == 0)
        assert "a loss would be final for now" in caplog.text
    finally:
        plugin.set_journal_limit(fh.zeros(1, device=W0), nbytes=256 << 20).numpy()
        shared.delete()


@pytest.mark.parametrize("with_cut", [True, False])
def test_a_client_with_no_disk_keeps_no_large_upload(pair, session, monkeypatch, with_cut):
    monkeypatch.setattr(uploads, "MEMORY_BYTES", 0)
    monkeypatch.setattr(disks, "has_room", lambda *arguments: False)
    link = fh.ones(1, device=W0).device._link
    if not with_cut:
        monkeypatch.setattr(link, "hasten_cut", lambda: None)
    x = fh.asarray(large(17), device=W0)
    assert int(x[-1]) == x.size - 1
    if with_cut:
        wait_until(lambda: link.log.cut and not link.log.flaw)
    pair.workers[0].kill()
    if with_cut:
        assert int(x[-2]) == x.size - 2
    else:
        with pytest.raises(WorkerLostError, match="no room for a copy of an upload"):
            x.numpy()
