"""The pytest plugin, in projects of their own."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

import farhand as fh
from farhand.testing import Cluster, wait_until
from tests.pages import ROOT, blocks
from tests.support import W0

PAGE = ROOT / "docs" / "testing.md"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
(PLUGIN,) = PROJECT["entry-points"]["pytest11"].values()

CARELESS = """
import farhand as fh
import pytest

W0 = "/job:worker/task:0"

@pytest.fixture(scope="session")
def farhand_cluster_options():
    return {"workers": 1}

def test_unread(farhand_session):
    fh.take(fh.ones(2, device=W0), fh.asarray([7], device=W0))

def test_leak(farhand_session):
    fh.Variable([1, 2], shared_name="weights", device=W0)
    farhand_session.manager.coordination_agent.put("step", 1)
    farhand_session.close()

def test_harm(farhand_cluster):
    farhand_cluster.freeze(W0)
    farhand_cluster.kill("coordinator")

def test_the_next_starts_clean(farhand_session):
    assert farhand_session.stats(W0).live_tensors == 0
    assert farhand_session.manager.coordination_agent.list() == {}
"""


def run_pytest(folder, source, *arguments):
    (folder / "test_mine.py").write_text(source)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", PLUGIN, "-rA", *arguments],
        cwd=folder,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "400"},
        capture_output=True,
        text=True,
    ).stdout


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
def test_the_pages_tests_pass(tmp_path, number):
    _, *arguments = blocks(PAGE, "sh")[0].strip().splitlines()[number].partition("#")[0].split()
    output = run_pytest(tmp_path, "".join(blocks(PAGE, "py")), "-p", "xdist.plugin", *arguments)
    assert re.search(r"= 4 passed in", output), output


def test_an_unread_error_and_a_leaked_name_fail_only_their_own_tests(tmp_path):
    output = run_pytest(tmp_path, CARELESS)
    assert "1 failed, 3 passed, 1 error" in output, output
    assert re.search("FAILED .*test_unread .*OutOfRangeError", output)
    assert re.search("ERROR .*test_leak .*the key 'step', the shared variable 'weights'", output)


def test_it_loads_nothing_where_it_is_not_used(tmp_path):
    source = "import sys\ndef test():\n    assert not {'farhand', 'grpc', 'numpy'} & {*sys.modules}"
    assert "1 passed" in run_pytest(tmp_path, source)


def test_a_partition_needs_relays(cluster):
    with pytest.raises(fh.errors.FailedPreconditionError, match="farhand_own_cluster"):
        cluster.partition(W0)


@pytest.mark.slow
def test_relayed_daemons_come_back_at_their_addresses():
    with Cluster(1, relayed=True) as cluster, fh.connect(cluster) as session:
        agent, spec = session.manager.coordination_agent, cluster.spec.as_dict()
        cluster.partition("coordinator")
        with pytest.raises(fh.errors.DeadlineExceededError):
            agent.task_states(timeout=0.3)
        before = agent.members()[W0].incarnation
        cluster.kill("coordinator")
        cluster.kill(W0)
        cluster.mend()
        wait_until(lambda: agent.members()[W0].incarnation != before)
        assert cluster.spec.as_dict() == spec
        assert fh.ones(3, device=cluster.add_worker()).sum().item() == 3
