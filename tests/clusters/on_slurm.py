"""Jobs on a real Slurm, whose two nodes are on this machine. `make test-clusters` runs these."""

import json
import os
import re
import subprocess

import pytest

from farhand._cluster.slurm import expand_hosts
from tests.clusters.hosts import SANDBOX
from tests.clusters.test_slurm import HOST_LISTS
from tests.pages import ROOT
from tests.support import wait_until

pytestmark = pytest.mark.skipif(SANDBOX not in os.environ, reason="use `make test-clusters`")


def slurm(*command, **variables):
    environment = os.environ | variables
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=60)


@pytest.fixture
def sbatch(tmp_path):
    """Runs a job to its end, and returns its output. `sbatch --wait` would look too seldom."""

    def run(*arguments, ending="COMPLETED", **variables):
        output = tmp_path / "output"
        job = slurm("sbatch", "--parsable", f"--output={output}", *arguments, **variables).strip()
        wait_until(lambda: not slurm("squeue", "--noheader"), 100, explain=output.read_text)
        assert f"JobState={ending} " in slurm("scontrol", "show", "job", job), output.read_text()
        return output.read_text()

    return run


@pytest.mark.parametrize("text", HOST_LISTS)
def test_host_lists_mean_what_they_do_to_slurm(text):
    assert list(expand_hosts(text)) == slurm("scontrol", "show", "hostnames", text).split()


@pytest.mark.parametrize(("nodes", "interface"), [(1, "127.0.0.1"), (2, "0.0.0.0")])
def test_the_demo(sbatch, nodes, interface):
    output = sbatch(f"--nodes={nodes}", "examples/digits.sbatch")
    assert float(re.search(r"held-out accuracy: (\S+)", output)[1]) >= 0.93
    assert re.findall(r"is listening on (.*):\d+", output) == [interface] * 3
    assert output.count("has stopped") == 3


def test_the_solver_outlives_a_step_that_is_killed(sbatch):
    output = sbatch("--nodes=2", "examples/solver.sbatch")
    assert "without the kill: True" in output and "has been restarted" in output, output


def test_workers_share_their_nodes_memory_and_status_finds_them(sbatch, tmp_path):
    wait = "farhand.connect().manager.coordination_agent.wait_for_all_tasks({'ps': 3})"
    script = f"""
        farhand coordinator &
        srun farhand worker --job ps &
        python -c "import farhand; {wait}" && farhand status --json > {tmp_path}/status
    """
    sbatch(
        "--nodes=2",
        "--ntasks=3",
        "--mem=1000M",
        f"--wrap={script}",
        FARHAND_TOKEN="open-sesame-for-the-tests",
    )
    tasks = json.loads((tmp_path / "status").read_text())["tasks"]
    assert [task["task"] for task in tasks] == [f"/job:ps/replica:0/task:{n}" for n in range(3)]
    assert [task["devices"][0]["memory_limit"] >> 20 for task in tasks] == [400, 400, 800]


def test_scripts_under_srun_are_ranks(sbatch, tmp_path):
    (tmp_path / "ranks.py").write_text(
        "import farhand as fh\n"
        "with fh.connect() as session:\n"
        "    world = session.manager.enable_collective_ops()\n"
        "    total = fh.collectives.all_reduce(fh.asarray(world.rank + 1))\n"
        "    print(f'{session.manager.coordination_agent.task} of {world.size}: {int(total)}')\n"
    )
    script = f"farhand coordinator & srun python {tmp_path}/ranks.py"
    output = sbatch(
        "--nodes=2", "--ntasks=3", f"--wrap={script}", FARHAND_TOKEN="open-sesame-for-the-tests"
    )
    assert all(f"/job:client/replica:0/task:{n} of 3: 6" in output for n in range(3))


def test_two_steps_share_a_job(sbatch, tmp_path):
    (tmp_path / "ranks.py").write_text(
        "import sys, time, farhand as fh\n"
        "with fh.connect() as session:\n"
        "    agent = session.manager.coordination_agent\n"
        "    agent.wait_for_all_tasks(['/replica:0/job:client', '/replica:1/job:client'])\n"
        "    session.manager.enable_collective_ops()\n"
        "    print('total', int(fh.collectives.all_reduce(fh.asarray(int(sys.argv[1])))))\n"
        "    agent.increment('done')\n"
        "    while agent.get('done') < 4: time.sleep(0.1)\n"
    )
    step = f"srun --overlap python {tmp_path}/ranks.py"
    output = sbatch("--ntasks=2", f"--wrap=farhand coordinator & {step} 1 & {step} 10; wait $!")
    assert sorted(re.findall(r"total (\d+)", output)) == ["2", "2", "20", "20"]


def test_a_job_on_several_nodes_needs_a_token(sbatch):
    output = sbatch("--nodes=2", "--wrap=srun farhand worker", ending="FAILED")
    assert "needs a token: set FARHAND_TOKEN" in output
