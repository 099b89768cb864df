"""The manual's `grpcurl` commands, run against a real cluster."""

import json
import os
import shutil
import subprocess

import pytest

import farhand as fh
from tests.insight.support import SHELL_PRELUDE, WORKER_0
from tests.pages import ROOT, blocks
from tests.support import W0

pytestmark = pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")


@pytest.fixture
def manual(watched):
    """Returns a function that runs the manual's command that ends with the given words."""
    (script,) = (b for b in blocks(ROOT / "docs" / "protocol.md", "sh") if "grpcurl" in b)
    worker = next(iter(watched.spec.tasks.values()))
    script = script.replace("head:7470", watched.address).replace("node-a:7471", str(worker))
    definition, *commands = script.strip().splitlines()

    def run(pattern, token=watched.token):
        pattern = pattern.replace("COORDINATOR", watched.address).replace("WORKER", str(worker))
        (command,) = (command for command in commands if command.endswith(pattern))
        return subprocess.run(
            ["bash", "-c", f"{SHELL_PRELUDE}\n{definition}\n{command}"],
            env=os.environ | {"FARHAND_TOKEN": token},
            capture_output=True,
            text=True,
            timeout=60,
        )

    return run


def test_it_lists_and_describes_both_services(manual):
    assert "farhand.v1.Coordinator" in manual("COORDINATOR list").stdout.split()
    assert "farhand.v1.Worker" in manual("WORKER list").stdout.split()
    assert "rpc Run ( stream .farhand.v1.Batch )" in manual("describe farhand.v1.Worker").stdout


def test_it_calls_the_coordinator(manual):
    survey = json.loads(manual("Coordinator/Survey").stdout)
    assert survey["leading"] and survey["members"][0]["task"] == WORKER_0


def test_it_calls_a_worker(manual, watched):
    assert json.loads(manual("Worker/Describe").stdout)["task"] == WORKER_0
    with fh.connect(watched):
        x = fh.ones((3, 5), device=W0)
        x.handle.wait()
        (tensor,) = json.loads(manual("Worker/Inspect").stdout)["tensors"]
    assert (tensor["dtype"], tensor["shape"]) == ("float64", ["3", "5"])


def test_another_token_fails_the_handshake(manual):
    for daemon in ("COORDINATOR", "WORKER"):
        assert "signed by unknown authority" in manual(f"{daemon} list", token="wrong").stderr
