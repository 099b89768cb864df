"""The Dockerfile and the Compose file, as far as they can be run without a Docker engine."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import yaml

import farhand as fh
from tests.commands import Background, run, status
from tests.support import PS, W0, W1, free_port

ROOT = Path(__file__).parent.parent
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DAEMONS = {name: service for name, service in SERVICES.items() if "profiles" not in service}
TOKEN = "open-sesame-for-the-tests"


def compose_config(**variables):
    if not shutil.which("docker-compose"):
        assert not os.environ.get("CI"), "docker-compose is not installed"
        pytest.skip("docker-compose is not installed")
    return subprocess.run(
        ["docker-compose", "--env-file", os.devnull, "--profile", "client", "config"],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )


def test_compose_accepts_the_file_and_passes_the_token_on():
    result = compose_config(FARHAND_TOKEN=TOKEN)
    assert result.returncode == 0, result.stderr
    services = yaml.safe_load(result.stdout)["services"]
    assert services.keys() == {"coordinator", "worker-0", "worker-1", "ps-0", "client"}
    assert {service["environment"]["FARHAND_TOKEN"] for service in services.values()} == {TOKEN}
    assert all(services[name]["mem_limit"] for name in DAEMONS)
    assert (services["client"]["pull_policy"], services["client"]["init"]) == ("build", True)


def test_compose_refuses_to_start_without_a_token():
    result = compose_config()
    assert result.returncode != 0
    assert "FARHAND_TOKEN" in result.stderr


class OneHost:
    """Folds the Compose network onto loopback, with a free port for each port of a container.

    An address is translated only if Docker would route it, so a wrong name or port fails.
    """

    def __init__(self):
        self.from_host, self.from_peers = {}, {}
        for name, service in DAEMONS.items():
            for published in service["ports"]:
                outer, inner = published.rsplit(":", 1)
                assert outer.startswith("127.0.0.1:")
                assert outer not in self.from_host
                real = f"127.0.0.1:{free_port()}"
                self.from_host[outer] = self.from_peers[f"{name}:{inner}"] = real
        self.coordinator = self.from_host["127.0.0.1:7470"]

    def command(self, name):
        words = shlex.split(DAEMONS[name]["command"])
        return [words[0], *(self._translate(name, *pair) for pair in itertools.pairwise(words))]

    def health_check(self, name):
        kind, program, *arguments, address = DAEMONS[name]["healthcheck"]["test"]
        assert (kind, program) == ("CMD", "farhand")
        return [*arguments, self._own(name, address.removeprefix("127.0.0.1:"))]

    def _translate(self, name, flag, value):
        match flag:
            case "--listen" | "--dashboard":
                return self._own(name, value.removeprefix("0.0.0.0:"))
            case "--coordinator" | "--advertise":
                return self.from_peers[value]
            case "--advertise-external":
                return self.from_host[value]
            case "--lane-port":
                return self._own(name, value).rpartition(":")[2]
            case "--advertise-external-lane-port":
                return self.from_host[f"127.0.0.1:{value}"].rpartition(":")[2]
            case "--state-dir":
                return {v.split(":")[1]: v.split(":")[0] for v in DAEMONS[name]["volumes"]}[value]
        return value

    def _own(self, name, port):
        return self.from_peers[f"{name}:{port}"]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    network = OneHost()
    with Background(tmp_path_factory.mktemp("compose")) as start:
        for daemon in [start(*network.command(name), FARHAND_TOKEN=TOKEN) for name in DAEMONS]:
            daemon.ready()
        yield network


def test_the_files_own_commands_run_an_op(network):
    with fh.connect(network.coordinator, token=TOKEN):
        x = fh.asarray(np.arange(6.0).reshape(2, 3), device=PS)
        y = (x.to_device(W0) * 2).to_device(W1)
        assert (y @ y.T).numpy().tolist() == [[20, 56], [56, 200]]


def test_both_addresses_of_each_worker_lead_to_it(network):
    tasks = status(network.coordinator, "--token", TOKEN).values()
    addresses = [network.from_peers[f"{name}:7471"] for name in ("ps-0", "worker-0", "worker-1")]
    assert [task["state"] for task in tasks] == ["alive"] * 3
    assert [task["address"] for task in tasks] == addresses
    assert [task["external_address"] for task in tasks] == addresses


def test_the_health_checks_pass(network):
    for name in DAEMONS:
        result = run(*network.health_check(name))
        assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_client_service_trains_on_the_cluster(network):
    client = SERVICES["client"]
    assert client["entrypoint"] == ["python"]
    address = network.from_peers[client["environment"]["FARHAND_COORDINATOR"]]
    subprocess.run(
        [sys.executable, *client["command"]],
        cwd=ROOT,
        env=os.environ | {"FARHAND_COORDINATOR": address, "FARHAND_TOKEN": TOKEN},
        check=True,
        timeout=300,
    )
    tasks = status(address, "--token", TOKEN).values()
    assert [task["ops_executed"] > 1000 for task in tasks] == [False, True, True]


def test_the_image_has_every_source_root_and_is_not_root():
    dockerfile = (ROOT / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copies = re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.MULTILINE)
    copied = set(" ".join(copies).split())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert copied >= {"pyproject.toml", "README.md", *(path.split("/")[0] for path in packages)}
    assert all((ROOT / path).exists() for path in copied)
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))

    mounts = {volume.split(":")[1] for s in SERVICES.values() for volume in s["volumes"]}
    assert mounts <= set(re.search("install -d -o farhand (.*)", dockerfile)[1].split())

    extras = set(re.search(r"ARG EXTRAS=(.*)", dockerfile)[1].split(","))
    assert {"demo", "etcd", "io", "metrics"} <= extras
    assert extras <= project["project"]["optional-dependencies"].keys()
    assert json.loads(re.search(r"ENTRYPOINT (.*)", dockerfile)[1]) == ["farhand"]
    assert int(re.findall(r"^USER (\d+)", dockerfile, re.MULTILINE)[-1]) != 0
