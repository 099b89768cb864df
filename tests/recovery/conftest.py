import math

import pytest

from farhand._remote.recovery import cuts, planner
from tests.faults.rig import Rig
from tests.recovery import plugin


@pytest.fixture(scope="package")
def _pair(tmp_path_factory):
    """Each has a folder of its own for copies, as if it had a machine of its own."""
    with Rig() as rig:
        rig.root = tmp_path_factory.mktemp("data")
        for task in range(2):
            rig.start(
                1,
                coordinator=not task,
                plugins=[plugin.__name__],
                data_root=str(rig.root),
                spill_dir=str(tmp_path_factory.mktemp("disk")),
                spill_limit=0,
                allow_code=True,
                memory_limit="256MiB",
            )
        yield rig


@pytest.fixture
def pair(_pair):
    """A coordinator and two workers. Those that a test kills are started again after it."""
    with _pair.borrowed() as rig:
        rig.root = _pair.root
        yield rig
    dead = [worker for worker in rig.workers if worker.daemon._process.poll() is not None]
    for worker in dead:
        worker.kill()
        worker.launch()
    for worker in dead:
        worker.wait()


@pytest.fixture(autouse=True)
def _no_leaks():
    """The pair's processes come and go, so only the package as a whole is checked."""


@pytest.fixture
def session(pair):
    session = pair.connect(recover=True)
    session.devices()
    return session


@pytest.fixture
def replayed(monkeypatch):
    """For a test of a replay, which slow ops must not cut short. A survivor takes over at once."""
    monkeypatch.setattr(cuts, "_LEAST_SECONDS", math.inf)
    monkeypatch.setattr(planner, "_REFUSED_SECONDS", 0)
