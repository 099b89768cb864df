"""Multi-client mode and `farhand run`. The ranks' own assertions are in ranks.py."""

import re
import signal
import subprocess

import psutil
import pytest

import farhand as fh
from farhand import errors
from tests.commands import FARHAND
from tests.faults.rig import ROOT

RUN = [*FARHAND, "run"]
RANKS = ["-n", "3", "-m", "tests.collectives.ranks"]


def run(*arguments):
    return subprocess.run([*RUN, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=110)


def finished(done):
    return sorted(map(int, re.findall(r"rank (\d) is done", done.stdout)))


@pytest.mark.parametrize(
    "bulk", ["lane", pytest.param("grpc", marks=pytest.mark.slow)], indirect=True
)
def test_values_derivatives_keys_and_errors(bulk):
    done = run("--workers", "1", *RANKS, "all_that_can_go_on")
    assert (done.returncode, finished(done), done.stderr) == (0, [0, 1, 2], ""), done.stderr


@pytest.mark.parametrize(
    ("how", "status", "survivors"),
    [
        pytest.param("exit", 0, [0, 1, 2], marks=pytest.mark.slow),
        ("SIGKILL", 137, [0, 2]),
        pytest.param("SIGSTOP", 7, [0, 2], marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_is_gone_is_named(how, status, survivors):
    done = run("--heartbeat-timeout", "2", *RANKS, "lost", how)
    assert (done.returncode, finished(done)) == (status, survivors), done.stderr


@pytest.mark.slow
def test_the_example_matches_one_process():
    done = run("-n", "2", "-m", "examples.multi_client")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy: (\S+)", done.stdout)[1]) > 0.9
    assert float(re.search(r"losses: (\S+)", done.stdout)[1]) < 1e-3


def test_run_passes_arguments_on_and_stops_every_rank(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, signal, sys\n"
        "os.write(1, f\"{os.environ['FARHAND_RANK']} {sys.argv[1:]}\\n\".encode())\n"
        "signal.pause()\n"
    )
    command = [*RUN, "-n", "2", script, "-n", "5", "--help"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        lines = sorted(launcher.stdout.readline() for _ in range(2))
        children = psutil.Process(launcher.pid).children()
        launcher.send_signal(signal.SIGTERM)
    assert lines == [f"{rank} ['-n', '5', '--help']\n" for rank in range(2)]
    assert launcher.returncode == 130
    assert not any(child.is_running() for child in children)


def test_run_names_a_missing_script():
    done = run("nowhere.py")
    assert (done.returncode, done.stderr) == (1, "Error: there is no script 'nowhere.py'\n")


def test_what_enabling_needs(cluster):
    for target, need in [(cluster.spec, "through a coordinator"), (cluster, "needs a name")]:
        session = fh.connect(target, token=cluster.token)
        with session, pytest.raises(errors.FailedPreconditionError, match=need):
            session.manager.enable_collective_ops(1)
    # A task that has left is still listed, so this one stays out of the shared cluster.
    with fh.LocalCluster(0) as own, fh.connect(own, task="/job:lonely/task:0") as session:
        enable = session.manager.enable_collective_ops
        with pytest.raises(errors.InvalidArgumentError, match="the number of ranks"):
            enable()
        with pytest.raises(TimeoutError, match="/job:lonely/replica:0/task:1"):
            enable(2, timeout=0.2)
        assert repr(enable(1)) == "<World: rank 0 of 1>"
        assert float(fh.collectives.all_reduce(fh.asarray(2.0))) == 2
