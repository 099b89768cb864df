"""The Compose file's own commands, on hosts that are separate network namespaces."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from examples import least_squares
from farhand_core.net import auth
from tests.clusters.hosts import can_make_namespaces
from tests.clusters.network import Network
from tests.pages import ROOT
from tests.support import wait_until
from tests.test_deploy import DAEMONS, SERVICES, TOKEN

pytestmark = pytest.mark.slow

EXAMPLE = ["python", "examples/least_squares.py"]
INSIDE = "client", SERVICES["client"]["environment"]["FARHAND_COORDINATOR"]
OUTSIDE = Network.MACHINE, "127.0.0.1:7470"


@pytest.fixture(scope="module")
def on_one_machine():
    return subprocess.check_output([sys.executable, EXAMPLE[1]], cwd=ROOT, text=True, timeout=300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a folder for each volume."""
    return tmp_path_factory.mktemp("compose")


@pytest.fixture(scope="module")
def network(folder):
    if not (can_make_namespaces() and shutil.which("nft")):
        pytest.skip("this needs root on Linux, with unshare, ip and nft")
    with contextlib.closing(Network(folder, SERVICES)) as network:
        ports = {}
        for name, service in DAEMONS.items():
            for _, outer, inner in (published.split(":") for published in service["ports"]):
                ports[outer] = name, inner
            command, variables = (
                service["command"],
                service["environment"] | {"FARHAND_TOKEN": TOKEN},
            )
            for volume, mount in (text.split(":") for text in service.get("volumes", ())):
                (folder / volume).mkdir(exist_ok=True)
                command = command.replace(mount, str(folder / volume))
                variables |= {k: str(folder / volume) for k, v in variables.items() if v == mount}
            network.start(name, ["farhand", *shlex.split(command)], variables)
        network.publish(ports)
        wait_until(
            lambda: network.logs().count("is listening on") == len(DAEMONS), 60, network.logs
        )
        yield network


def test_the_example_agrees_with_numpy(on_one_machine):
    x, y = (tensor.numpy() for tensor in least_squares.make_rows())
    weights, (squares,), *_ = np.linalg.lstsq(x, y)
    printed = [float(number) for number in re.findall(r"-?\d\.\d+", on_one_machine)]
    assert printed == pytest.approx([*weights, np.sqrt(squares / len(y))], abs=1e-6)


@pytest.mark.parametrize(("host", "coordinator"), [INSIDE, OUTSIDE], ids=["inside", "outside"])
def test_the_example_prints_the_same(network, on_one_machine, host, coordinator):
    variables = {"FARHAND_COORDINATOR": coordinator, "FARHAND_TOKEN": TOKEN}
    assert network.output(host, EXAMPLE, variables) == on_one_machine

    status = json.loads(network.output(host, ["farhand", "status", "--json"], variables))
    addresses = [task["address"] for task in status["tasks"] if task["ops_executed"]]
    assert addresses == ["ps-0:7471", "worker-0:7471", "worker-1:7471"]


FILES = """
import farhand as fh

with fh.connect("127.0.0.1:7470"):
    w = fh.Variable(fh.io.load("table.npy", device="/job:worker/task:0") * 2)
    fh.Checkpoint("run", {"w": w}).save(1)
    again = fh.Variable(fh.zeros(3), device="/job:worker/task:1")
    print(fh.Checkpoint("run", {"w": again}).restore(), again.numpy().tolist())
"""

PAGES = """
import json, sys
from tests.insight.support import get
from tests.support import wait_until

def read(port, path):
    return get(f"http://127.0.0.1:{port}/{path}", sys.argv[1])[2]

tasks = wait_until(lambda: json.loads(read(7480, "state"))["tasks"][2:3])
print(json.dumps([read(7480, ""), tasks, [read(port, "metrics") for port in range(9470, 9474)]]))
"""


def test_a_file_is_loaded_and_a_checkpoint_goes_from_worker_to_worker(network, folder):
    np.save(folder / "data" / "table.npy", np.arange(3.0))
    printed = network.output(Network.MACHINE, ["python", "-c", FILES], {"FARHAND_TOKEN": TOKEN})
    assert printed == "1 [0.0, 2.0, 4.0]\n"
    assert (folder / "data" / "run" / "checkpoint.json").exists()


def test_the_dashboard_and_the_metrics_open_from_the_host(network):
    command = ["python", "-c", PAGES, auth.view_key(TOKEN)]
    page, (last,), (coordinator, *workers) = json.loads(
        network.output(Network.MACHINE, command, {})
    )
    assert "dashboard.js" in page
    assert last["task"].startswith("/job:")
    assert 'farhand_coordinator_tasks{state="alive"} 3.0' in coordinator
    assert all('errors_total{kind="OutOfMemoryError"} 0.0' in worker for worker in workers)
