"""Running out of file descriptors is named as that, whichever process does."""

import contextlib
import os
import resource

import psutil
import pytest

import farhand as fh
from farhand.errors import LimitExceededError, UnavailableError, WorkerLostError
from tests.faults.rig import SHORT
from tests.support import W0, W1, wait_until


@contextlib.contextmanager
def limited(pid, count):
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


def names(pid):
    return f"Too many open files: process {pid} .* `ulimit -n`"


@pytest.mark.final_losses
def test_a_client_does_not_blame_the_cluster(cluster):
    with fh.connect(cluster):
        fh.ones(1, device=W0).numpy()
        for use in (
            lambda: fh.ones(1, device=W1),
            lambda: fh.connect(cluster, timeout=SHORT),
            lambda: fh.connect(cluster.spec, token=cluster.token),
        ):
            with pytest.raises(UnavailableError, match=names(os.getpid())) as caught:  # noqa: SIM117
                with limited(os.getpid(), 3):
                    use()
            assert not isinstance(caught.value, WorkerLostError)
            assert str(caught.value).isprintable()
        assert fh.ones(1, device=W1).tolist() == [1]


def test_daemons_refuse_callers_while_they_can_still_say_why(rig):
    (worker,) = rig.start(1, coordinator=True)
    for daemon, target in [(worker, rig.spec), (rig.coordinator, rig.target)]:
        pid = daemon.daemon.pid
        with limited(pid, psutil.Process(pid).num_fds() + 4):  # noqa: SIM117
            with pytest.raises(LimitExceededError, match=names(pid)):
                rig.connect(target)
        rig.connect(target)


@pytest.mark.final_losses
@pytest.mark.slow
def test_a_worker_with_none_left_logs_it_and_blames_no_peer(rig, capfd):
    worker, _ = rig.start(2)
    rig.connect(heartbeat_timeout=SHORT)
    fh.ones(1, device=W1).to_device(W0).numpy()  # so that it has imported all that it needs
    rig.connect(heartbeat_timeout=SHORT)
    with limited(worker.daemon.pid, 3):
        with pytest.raises(UnavailableError, match=names(worker.daemon.pid)) as caught:
            fh.ones(1, device=W1).to_device(W0).numpy()
        wait_until(lambda: "run out of file descriptors" in capfd.readouterr().err)
    assert not isinstance(caught.value, WorkerLostError)
