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
from tests.clusters.hosts import can_make_namespaces
from tests.clusters.network import Network
from tests.pages import ROOT
from tests.test_deploy import DAEMONS, SERVICES, TOKEN

EXAMPLE = ["python", "examples/least_squares.py"]
INSIDE = "client", SERVICES["client"]["environment"]["FARHAND_COORDINATOR"]
OUTSIDE = Network.MACHINE, "127.0.0.1:7470"


@pytest.fixture(scope="module")
def on_one_machine():
    return subprocess.check_output([sys.executable, EXAMPLE[1]], cwd=ROOT, text=True, timeout=100)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    if not (can_make_namespaces() and shutil.which("nft")):
        pytest.skip("this needs root on Linux, with unshare, ip and nft")
    folder = tmp_path_factory.mktemp("compose")
    with contextlib.closing(Network(folder, SERVICES)) as network:
        ports = {}
        for name, service in DAEMONS.items():
            for _, outer, inner in (published.split(":") for published in service["ports"]):
                ports[outer] = name, inner
            command = service["command"]
            for volume, mount in (text.split(":") for text in service.get("volumes", ())):
                command = command.replace(mount, str(folder / volume))
            network.start(name, ["farhand", *shlex.split(command)], {"FARHAND_TOKEN": TOKEN})
        network.publish(ports)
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
