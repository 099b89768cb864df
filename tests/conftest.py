"""Real clusters for tests, and the checks that no test leaks a process, thread or remote tensor."""

import contextlib
import gc
import hashlib
import itertools
import math
import os
import threading

import psutil
import pytest

import farhand as fh
from tests import forking
from tests.faults.rig import Gate, Rig
from tests.leaks import FAILED, Census
from tests.support import PS, W0, W1, wait_until

# Threads that start on first need, and then last as long as the process or a shared session.
LASTING_THREADS = (
    "farhand-kernel",
    "farhand-prune",
    "farhand-watch",
    "fsspecIO",
    "asyncio_",
    "zarr_",
)


def pytest_addoption(parser):
    parser.addoption(
        "--on-mesh",
        action="store_true",
        help="run only the tests that take `device`, on a mesh of three that splits everything",
    )


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    if config.getoption("on_mesh"):
        calls = [(item, getattr(item, "callspec", None)) for item in items]
        items[:] = [item for item, call in calls if call and call.params.get("device") == "remote"]
        return
    for _, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = [case for case in cases if not case.get_closest_marker("slow")]
        if cases and cases[0].get_closest_marker("sampled"):
            cases.sort(key=lambda case: hashlib.sha1(case.name.encode()).digest())
            for case in cases[math.ceil(len(cases) / 3) :]:
                case.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector all walks over the modules and tests, which never go away."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    """Keeps the developer's token and cluster out of the tests, and the tests' out of theirs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        # Tests start hundreds of processes, and compiling would take a third of each one's start.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        for name in list(os.environ):
            if name.startswith("FARHAND_") or name in ("TF_CONFIG", "SLURM_JOB_ID"):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def _forks():
    with forking.starting_with(forking.Popen):
        yield
    forking.end_origins()


@pytest.fixture(autouse=True)
def _fresh_processes(request):
    is_marked = request.node.get_closest_marker("fresh_processes")
    with forking.fresh_processes() if is_marked else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _final_losses(request):
    if request.node.get_closest_marker("final_losses"):
        request.getfixturevalue("monkeypatch").setenv("FARHAND_RECOVER", "0")


@pytest.fixture(autouse=True)
def _seeded():
    fh.random.seed(0)


@pytest.fixture(autouse=True)
def _no_leaks():
    """Fixtures of a wider scope are set up before this one, so what they start doesn't count."""
    threads, pids = _threads(), set(psutil.pids())
    yield
    wait_until(lambda: not _threads() - threads, explain=lambda: _threads() - threads)
    wait_until(lambda: not _new_children(pids), explain=lambda: _new_children(pids))


def _threads():
    return {t for t in threading.enumerate() if not t.name.startswith(LASTING_THREADS)}


def _new_children(old_pids):
    """`Process.children` asks every process on the machine, which takes longer than most tests."""
    children, origins = [], {origin.pid for origin in forking.origins.values()}
    for pid in set(psutil.pids()) - old_pids - origins:
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).ppid() in {os.getpid(), *origins}:
                children.append(process)
    return children


@pytest.fixture(scope="session")
def farhand_cluster_options():
    return {"workers": {"worker": 2, "ps": 1}}


@pytest.fixture(scope="session")
def cluster(request):
    """Two workers and a ps, shared by all tests. A test that harms a worker starts its own."""
    with forking.fresh_processes():
        return request.getfixturevalue("farhand_cluster")


@pytest.fixture(scope="module")
def _census(cluster):
    with fh.connect(cluster) as session:
        yield Census(session)


@pytest.fixture
def session(_census, request):
    """The default session. The test fails if it leaves a tensor, or an unread error, behind."""
    with _census.checking(request.node) as session:
        yield session
        fh.set_default_device(None)
        session.copy_policy = "silent"


@pytest.fixture(params=["local", "remote"])
def device(request, session):
    """Runs a test with the local device as the default, and again with a worker or a mesh."""
    remote = W0
    if request.config.getoption("on_mesh"):
        remote = fh.Mesh([W0, W1, PS], min_shard_bytes=0)
    fh.set_default_device(remote if request.param == "remote" else None)
    return fh.asarray(0).device


@pytest.fixture
def rig():
    """For a test that harms its workers, or needs settings of its own."""
    with Rig() as rig:
        yield rig


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    if call.excinfo is not None:
        item.stash[FAILED] = True
    return (yield)
