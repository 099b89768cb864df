"""Nodes that take their own names for 127.0.1.1, as Debian's do."""

import contextlib
import json
import shutil

import pytest

from tests.clusters.hosts import can_make_namespaces
from tests.clusters.network import Network
from tests.support import wait_until

NODES = ["n1", "n2"]

RANK = """
import farhand as fh
with fh.connect() as session:
    world = session.manager.enable_collective_ops(timeout=60)
    session.manager.coordination_agent.wait_for_all_tasks({"worker": 2}, timeout=60)
    here, there = (f"/job:worker/task:{n}" for n in (world.rank, 1 - world.rank))
    x = fh.full(1 << 18, world.rank + 1, device=here).to_device(there)
    total = fh.collectives.all_reduce(fh.asarray(x.numpy()))
    print("total:", int(fh.max(total)))
"""

LOOK = """
from farhand_core.net import auth
from tests.insight.support import get
print(get("http://127.0.0.1:8000/state", auth.token_path().read_text())[2])
"""


@pytest.fixture
def network(tmp_path):
    if not (can_make_namespaces() and shutil.which("nft")):
        pytest.skip("this needs root on Linux, with unshare, ip and nft")
    with contextlib.closing(Network(tmp_path, NODES, like_debian=True)) as network:
        yield network


def task_on(node):
    """Returns the variables that `srun` would set."""
    return {
        "FARHAND_TOKEN": "open-sesame-for-the-tests",
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST": "n[1-2]",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_PROCID": str(NODES.index(node)),
        "SLURMD_NODENAME": node,
    }


@pytest.mark.slow
def test_the_workers_and_ranks_of_a_slurm_job_reach_each_other(network):
    network.start("n1", ["farhand", "coordinator"], task_on("n1"))
    for node in NODES:
        network.start(node, ["farhand", "worker"], task_on(node))
    ranks = [network.start(node, ["python", "-c", RANK], task_on(node)) for node in NODES]
    assert [rank.wait(100) for rank in ranks] == [0, 0], network.logs()
    assert network.logs().count("total: 3") == 2
    assert "WARNING" not in network.logs()


def test_a_daemon_that_listens_on_such_a_name_says_so(network):
    network.start(
        "n1",
        ["farhand", "worker", "--listen", "n1:7471"],
        {"FARHAND_TOKEN": "open-sesame-for-the-tests"},
    )
    wait_until(lambda: "is listening" in network.logs(), 60, explain=network.logs)
    assert "n1 is 127.0.1.1 here, which only this machine can reach" in network.logs()


@pytest.mark.slow
def test_the_dashboard_sends_the_users_own_token_to_loopback_addresses_only(network):
    network.start("n1", ["farhand", "coordinator", "--dashboard", "127.0.0.1:8000"], {})
    worker = ["farhand", "worker", "--coordinator=127.0.0.1:7470"]
    network.start("n1", worker, {})
    network.start("n1", [*worker, "--task=1", "--listen=127.0.1.1:0", "--advertise=n1:0"], {})
    wait_until(lambda: network.logs().count("is listening") == 3, 60, explain=network.logs)

    def asked():
        tasks = json.loads(network.output("n1", ["python", "-c", LOOK], {}))["tasks"]
        return all("devices" in task or task["reason"] for task in tasks) and tasks

    near, far = wait_until(asked, 60, explain=network.logs)
    assert near["devices"] and far["reason"] and "devices" not in far
