"""The unit, installed by the manual's commands, and its daemons on hosts of their own."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess

import pytest

from tests.clusters.hosts import can_make_namespaces
from tests.clusters.network import Network
from tests.pages import ROOT, blocks
from tests.support import wait_until

PAGE = ROOT / "docs" / "cluster.md"
UNIT = ROOT / "deploy" / "systemd" / "farhand@.service"
TOKEN = "a-token-for-the-tests-of-systemd"
HOSTS = {"head": "coordinator", "node-a": "worker", "node-b": "worker"}

pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="this needs systemd")


@pytest.mark.parametrize("role", ["coordinator", "worker"])
def test_systemd_finds_no_fault(role):
    verify = [
        "systemd-analyze",
        "verify",
        "--recursive-errors=no",
        UNIT.with_stem(f"farhand@{role}"),
    ]
    result = subprocess.run(verify, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def install(root):
    """Runs the manual's steps on a folder that stands for a host's files."""
    (steps,) = (
        block for block in blocks(PAGE.with_stem("deployment"), "sh") if "systemctl" in block
    )
    (root / "etc/systemd/system").mkdir(parents=True)
    (root / "token").write_text(TOKEN)
    (root / "deploy").symlink_to(ROOT / "deploy")
    steps = steps.replace(" /etc/", " etc/").replace("enable --now", f"--root={root} enable")
    subprocess.run(["sh", "-ec", steps.replace("useradd", ":")], cwd=root, check=True)


def as_systemd_would(root, role, own):
    """Returns the unit's command and variables, with `own` for the host's state and cache."""
    unit = (root / f"etc/systemd/system/{UNIT.name}").read_text()
    for specifier, value in {"%i": role, "%d": own / "keys", "%C": own, "%S": own}.items():
        unit = unit.replace(specifier, str(value))

    def values(key):
        return " ".join(re.findall(f"^{key}=(.*)", unit, re.MULTILINE))

    name, source = values("LoadCredential").split(":/")
    for folder in ("keys", values("CacheDirectory")):
        (own / folder).mkdir(parents=True)
    shutil.copy(root / source, own / "keys" / name)
    settings = (root / values("EnvironmentFile")[1:]).read_text()
    pairs = shlex.split(f"{values('Environment')}\n{settings}", comments=True)
    variables = dict(pair.split("=", 1) for pair in pairs if not pair.startswith("PATH="))
    return values("ExecStart").split()[1:], variables


@pytest.mark.slow
def test_one_unit_serves_every_host(tmp_path):
    if not (can_make_namespaces() and shutil.which("nft")):
        pytest.skip("this needs root on Linux, with unshare, ip and nft")
    install(root := tmp_path / "root")
    assert (root / "etc/systemd/system/multi-user.target.wants/farhand@worker.service").is_symlink()
    with contextlib.closing(Network(tmp_path, HOSTS)) as network:
        for host, role in HOSTS.items():
            network.start(host, *as_systemd_would(root, role, tmp_path / f"{host}-files"))
        wait_until(lambda: network.logs().count("is listening on") == 3, 60, network.logs)
        status = ["farhand", "status", "head:7470", "--json"]
        tasks = json.loads(network.output("head", status, {"FARHAND_TOKEN": TOKEN}))["tasks"]
    assert [task["task"][-6:] for task in tasks] == ["task:0", "task:1"]
    assert {task["address"] for task in tasks} == {"node-a:7471", "node-b:7471"}


@pytest.mark.slow
def test_the_manuals_commands_for_several_machines(tmp_path):
    if not (can_make_namespaces() and shutil.which("nft")):
        pytest.skip("this needs root on Linux, with unshare, ip and nft")
    (steps,) = (block for block in blocks(PAGE, "sh") if "farhand coordinator" in block)
    (client,) = (block for block in blocks(PAGE, "py") if "wait_for_all_tasks" in block)
    commands = {line.split()[1]: shlex.split(line, True) for line in steps.strip().splitlines()}
    variables = {"FARHAND_TOKEN": TOKEN}
    with contextlib.closing(Network(tmp_path, HOSTS)) as network:
        for host, role in HOSTS.items():
            network.start(host, commands[role], variables)
        network.output("head", ["python", "-c", f"import farhand as fh\n{client}"], variables)
