"""A short chaos run on each kind of network. `python -m tests.chaos` runs a longer one."""

import subprocess
import sys

import pytest

from tests.faults.rig import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--faults=4", "--final=0", "--relays"],
        ["--faults=8", "--final=6"],
        ["--faults=0", "--final=8", "--relays"],
    ],
)
def test_a_short_run(flags):
    command = [sys.executable, "-m", "tests.chaos", "--seed=1", *flags]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "none hung" in run.stdout
