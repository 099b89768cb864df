"""What an operator relies on: token files, signals, versions, `forget`, health and the manual."""

import json
import os
import re
import shlex
import signal
import subprocess

import pytest

import farhand as fh
from farhand._cli.groups import Secret
from farhand_coordination.machines.coordinator import Coordinator
from farhand_coordination.machines.instructions import Erase, Save
from farhand_core.net import versions
from farhand_protos.v1 import coordination_pb2 as pb
from farhand_protos.v1.common_pb2 import Version
from tests.cli.test_cli import COMMANDS, WORKER_0, WORKER_1
from tests.commands import Background, error_of, run
from tests.faults.rig import SHORT, TOKEN
from tests.pages import ROOT, blocks
from tests.support import W0, W1, free_port, wait_until

LATER = Version(release="7.0.0", protocol=versions.OWN.protocol + 1)
BOTH = rf"has Farhand 7.0.0 \(protocol \d+\) and .* has Farhand {fh.__version__} "


@pytest.fixture
def start(tmp_path):
    with Background(tmp_path) as start:
        yield start


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    return str(tmp_path / "token")


@pytest.mark.parametrize("name", ["cluster.md", "deployment.md"])
def test_every_command_on_the_page_parses(name):
    page = ROOT / "docs" / name
    lines = re.findall(r"^(?:\$ |.* -- )?farhand ([^&\n]*)", page.read_text(), re.MULTILINE)
    assert len(lines) > 3
    for line in lines:
        command, *arguments = shlex.split(line, comments=True)
        COMMANDS[command].make_context(command, arguments)
    for block in blocks(page, "sh"):
        subprocess.run(["sh", "-n", "-c", block], check=True)


def test_a_flag_for_the_token_wins_over_a_variable(token_file, monkeypatch):
    with pytest.raises(ValueError, match="not both"):
        Secret(token="from-the-flag", token_file=token_file).read()
    monkeypatch.setenv("FARHAND_TOKEN", "from-the-variable")
    assert Secret(token="from-the-variable", token_file=token_file).read() == TOKEN
    monkeypatch.setenv("FARHAND_TOKEN_FILE", token_file)
    assert Secret(token="from-the-flag", token_file=token_file).read() == "from-the-flag"


@pytest.mark.parametrize(
    "content", [None, b"", b"two secret words", b"\xff" * 30, b"x" * 5000], ids=range(5)
)
def test_a_bad_token_file_is_named_and_not_shown(tmp_path, content):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    with pytest.raises(ValueError, match=f"can't use the token in {tmp_path}/token") as caught:
        Secret(token=None, token_file=str(tmp_path / "token")).read()
    assert "secret" not in str(caught.value)


def test_daemons_with_a_token_file_leave_in_good_order_on_sighup(start, token_file, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        coordinator = start("coordinator", "--listen", address, "--token-file", token_file)
        worker = start("worker", "--coordinator", address, "--task", 0, "--token-file", token_file)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
        kept = start("worker", "--coordinator", address, "--task", 1, "--token-file", token_file)
    finally:
        signal.signal(signal.SIGHUP, inherited)
    worker.ready(), kept.ready()
    monkeypatch.setenv("FARHAND_TOKEN_FILE", token_file)
    with fh.connect(address) as session:
        for daemon in (kept, worker):
            os.kill(daemon.pid, signal.SIGHUP)
        assert worker.process.wait(20) == 0
        assert session.manager.coordination_agent.task_states()[W0].state == "left"
        assert fh.ones(2, device=W1).sum().item() == 2
    os.kill(coordinator.pid, signal.SIGHUP)
    assert coordinator.process.wait(20) == 0


def test_a_forgotten_worker_is_not_shown_or_waited_for(rig):
    _, gone = rig.start(2, coordinator=True, heartbeat_timeout=SHORT)
    agent = rig.connect().manager.coordination_agent
    variables = {"FARHAND_COORDINATOR": rig.target, "FARHAND_TOKEN": TOKEN}
    assert "is still running" in error_of(run("forget", W1, **variables))
    gone.kill()
    wait_until(lambda: agent.members()[W1].state == "lost")
    with pytest.raises(fh.errors.DeadlineExceededError, match="task:1"):
        agent.wait_for_all_tasks(timeout=0.1)

    result = run("forget", W1, "/job:worker/task:9", **variables)
    assert result.stdout == f"{WORKER_1} is forgotten\n"
    assert "the cluster has no /job:worker/replica:0/task:9" in error_of(result)
    wait_until(lambda: list(agent.members()) == [WORKER_0])
    assert list(agent.wait_for_all_tasks(timeout=20)) == [WORKER_0]


def test_forgetting_outlasts_the_coordinator():

    lost = pb.Member(task=WORKER_0, incarnation=1, state=pb.Member.LOST)
    key = f"members{WORKER_0}"
    records = {key: pb.StoredMember(member=lost, joined=1, changed=1).SerializeToString()}
    machine = Coordinator(records, 0.0, heartbeat_timeout=1.0)
    machine.receive(0, pb.AgentMessage(hello={"agent": 1}), 0.0)
    done = machine.receive(0, pb.AgentMessage(call={"number": 1, "forget": {"task": W0}}), 0.0)
    assert Save((Erase.one(key),)) in done


def test_a_worker_is_unhealthy_while_it_is_refused_and_not_while_it_is_alone(rig):
    (worker,) = rig.start(1, coordinator=True)

    def health():
        return run("health", worker.address)

    rig.coordinator.kill()
    assert health().returncode == 0
    rig.coordinator.settings["token"] = "another-token-for-the-coordinator"
    rig.coordinator.restart()
    wait_until(lambda: "is refused by it" in health().stderr)
    rig.coordinator.settings["token"] = TOKEN
    rig.coordinator.restart()
    wait_until(lambda: health().returncode == 0)


def test_status_shows_versions(cluster):
    variables = {"FARHAND_COORDINATOR": cluster.address, "FARHAND_TOKEN": cluster.token}
    printed = json.loads(run("status", "--json", **variables).stdout)
    assert printed["coordinator_release"] == fh.__version__
    found = {(task["release"], task["protocol"]) for task in printed["tasks"]}
    assert found == {(fh.__version__, versions.OWN.protocol)}


def test_daemons_refuse_a_client_of_another_protocol(cluster, monkeypatch):
    monkeypatch.setattr(versions, "OWN", LATER)
    with pytest.raises(fh.errors.FailedPreconditionError, match=f"this process {BOTH}"):
        fh.connect(cluster)
    with pytest.raises(fh.errors.FailedPreconditionError, match=f"this client {BOTH}"):
        fh.connect(cluster.spec, token=cluster.token)


def test_a_client_refuses_daemons_that_are_too_old_to_refuse_it(cluster, monkeypatch):
    monkeypatch.setattr(versions, "of", lambda stated: stated if stated is versions.OWN else LATER)
    with pytest.raises(fh.errors.FailedPreconditionError, match=f"the coordinator at .* {BOTH}"):
        fh.connect(cluster)
    with pytest.raises(fh.errors.FailedPreconditionError, match=rf"task:\d {BOTH}"):
        fh.connect(cluster.spec, token=cluster.token)
