"""Clients that fork, and clients that end without closing anything."""

import contextlib
import os
import signal

import psutil
import pytest

from tests.faults.rig import HOUR, TOKEN
from tests.marks import slow
from tests.support import W0, wait_until

FORKING = """
    import multiprocessing, warnings
    warnings.filterwarnings("ignore", ".*multi-threaded.*")
    session = {connect}
    x, big = fh.asarray([1, 2], device=W0), fh.arange(1 << 20, device=W0)
    session.sync()

    def refused():
        for use in [
            lambda: x + 1,
            x.numpy,
            big.numpy,
            lambda: x.to_device(W1),
            lambda: fh.ones(2, device=W1),
            lambda: fh.asarray(np.ones(1 << 20), device=W0),
            lambda: session.stats(W1),
            lambda: session.manager.check_remote_alive(W0),
            session.manager.initialize_local_only_context,
            session.devices,
            session.sync,
            session.cancel,
            connect,
        ]:
            try:
                use()
                print("allowed:", use.__code__.co_firstlineno)
            except fh.errors.FailedPreconditionError as error:
                assert "fork" in str(error) and "spawn" in str(error), error
        assert fh.ones(2).numpy().tolist() == [1, 1]

    for ending in ["exit", "close"]:
        if (child := os.fork()) == 0:
            refused()
            if ending == "close":
                del x, big
                session.close()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    child = multiprocessing.get_context("fork").Process(target=refused)
    child.start()
    child.join()
    assert child.exitcode == 0

    print((x + 1).to_device(W1).numpy(), big.numpy()[-1])
"""


@pytest.mark.parametrize("kind", [slow("spec"), "local cluster"])
def test_a_forked_child_is_refused_and_leaves_its_parent_alone(shared, kind):
    spec = f"fh.connect({shared.spec!r}, token={TOKEN!r})"
    connect = spec if kind == "spec" else "fh.connect(fh.LocalCluster(2))"
    client = shared.script(FORKING.format(connect=connect))
    assert client.communicate(timeout=30) == ("[2 3] 1048575\n", "")


@pytest.mark.parametrize("forks", [4, slow(12)])
def test_children_that_ignore_a_busy_session_run_and_exit_as_usual(shared, forks):
    client = shared.script(f"""
        import gc, signal, threading, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded.*")
        connect()
        x, statuses = fh.ones(1 << 18, device=W0), []
        def work():
            while len(statuses) < {forks // 2}:
                (x + 1).numpy()
        threading.Thread(target=work).start()
        while len(statuses) < {forks}:
            if (child := os.fork()) == 0:
                signal.alarm(20)
                gc.collect()
                sys.exit()
            statuses.append(os.waitpid(child, 0)[1])
        print(set(statuses), x.numpy()[0])
    """)
    assert client.communicate(timeout=30) == ("{0} 1.0\n", "")


ENDINGS = {
    "idle": "",
    "ops in flight": "for _ in range(20_000): x = x + 1",
    "transfers in flight": "y = x.device._download([big.handle]), big.to_device(W1)",
    "a thread still at work": """
        import threading
        def work():
            try:
                while True:
                    fh.asarray(big.numpy(), device=W1).numpy()
            except fh.errors.FailedPreconditionError:
                pass
        threading.Thread(target=work, daemon=True).start()
        x.numpy()
    """,
    "an exception": "sys.excepthook = lambda *_: None; x + 1; 1 / 0",
}


def start_ending(rig, ending, connect=f"connect(heartbeat_timeout={HOUR})"):
    return rig.script(
        f"""
        session = {connect}
        x, big = fh.asarray([1, 2], device=W0), fh.ones(1 << 21, device=W0)
        session.devices(), x.numpy()
        print(flush=True)
        input()
        {ending}
        """
    )


@pytest.mark.parametrize("times", [1, slow(12)])
@pytest.mark.parametrize("name", ENDINGS)
@pytest.mark.sampled
def test_a_script_that_never_closes_ends_silently(shared, name, times):
    observer = shared.connect()
    for _ in range(times):
        client = start_ending(shared, ENDINGS[name])
        client.stdout.readline()
        assert client.communicate("\n", timeout=30) == ("", "")
        assert client.returncode == (name == "an exception")
        wait_until(lambda: observer.stats(W0).sessions == 1)


@pytest.mark.slow
def test_a_script_ends_although_its_workers_are_stuck(rig, gate):
    _, second = rig.start(2)
    stuck = f"fh.apply_op('gate', x, folder={str(gate.folder)!r}); big.to_device(W1)"
    client = start_ending(rig, stuck)
    client.stdout.readline()
    second.freeze()
    assert client.communicate("\n", timeout=30) == ("", "")


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("how", [slow("returns"), "raises", "is killed"])
def test_a_local_cluster_ends_with_a_script_that(rig, how):
    ending = ENDINGS["an exception"] if how == "raises" else ""
    client = start_ending(rig, ending, "fh.connect(fh.LocalCluster(1))")
    client.stdout.readline()
    daemons = psutil.Process(client.pid).children(recursive=True)
    assert len(daemons) == 2
    if how == "is killed":
        os.kill(client.pid, signal.SIGKILL)
    assert client.communicate("\n", timeout=30) == ("", "")
    wait_until(lambda: all(map(is_gone, daemons)))
