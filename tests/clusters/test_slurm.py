"""What Farhand makes of Slurm's variables. `on_slurm.py` checks them against a real Slurm."""

import contextlib
import itertools
import os
import socket

import pytest

import farhand as fh
from farhand._cluster import slurm
from farhand_core.net.addresses import Address
from farhand_server.hardware import machine
from tests.commands import Background, error_of, run

HOST_LISTS = {
    "head": "head",
    "a,b-1.example.org": "a b-1.example.org",
    "node[1-3]": "node1 node2 node3",
    "n[08-11]": "n08 n09 n10 n11",
    "n[9-11,007]": "n9 n10 n11 n007",
    "gpu[5,2-3],cpu7,big[01]": "gpu5 gpu2 gpu3 cpu7 big01",
    "rack[1-2]-n[01-02]": "rack1-n01 rack1-n02 rack2-n01 rack2-n02",
}


@pytest.fixture
def in_job(monkeypatch):
    """Sets the variables of a batch script, with these changes."""

    def enter(**changes):
        for name in [name for name in os.environ if name.startswith("SLURM")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("SLURMD_NODENAME", changes.pop("node", "n01"))
        for name, value in (
            {"JOB_ID": 1234567, "JOB_NODELIST": "n01", "PROCID": 0} | changes
        ).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return slurm.current_job()

    return enter


@pytest.mark.parametrize("text", HOST_LISTS)
def test_host_lists(text):
    assert list(slurm.expand_hosts(text)) == HOST_LISTS[text].split()


@pytest.mark.parametrize("text", ["n[1-", "n]", "n[]", "n[a-c]", "n[[1]]", "a,,b", "n[3-1]", "a b"])
def test_bad_host_lists(text):
    with pytest.raises(ValueError, match="Slurm host list"):
        list(slurm.expand_hosts(text))


def test_a_job_on_one_node_stays_on_loopback(in_job):
    job = in_job()
    assert job.coordinator == job.coordinator_listen() == "127.0.0.1:24567"


def test_a_job_on_several_nodes_meets_on_the_first(in_job):
    assert in_job(JOB_NODELIST="n[01-40]").coordinator_listen() == "0.0.0.0:24567"
    elsewhere = in_job(JOB_NODELIST="n[01-40]", node="n07")
    assert elsewhere.coordinator == "n01:24567"
    assert "on n01, and this is n07" in error_of(run("coordinator"))


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({}, None),
        ({"STEP_ID": 0, "PROCID": 3}, 3),
        ({"STEP_ID": 0, "PTY_PORT": 40000}, None),
        ({"STEP_ID": 4294967290}, None),
    ],
    ids=["batch script", "srun", "srun --pty", "salloc"],
)
def test_only_the_tasks_of_an_srun_have_ranks(in_job, variables, rank):
    assert in_job(**variables).rank == rank


@pytest.mark.parametrize(
    ("variables", "cores", "mebibytes"),
    [
        ({"CPUS_PER_TASK": 4, "CPUS_ON_NODE": 16, "MEM_PER_NODE": 1000}, 4, 400),
        ({"CPUS_ON_NODE": 16, "MEM_PER_CPU": 100}, 8, 640),
        ({"CPUS_PER_TASK": 64, "MEM_PER_NODE": 10}, 32, 4),
    ],
)
def test_a_task_takes_its_share_of_the_node(in_job, monkeypatch, variables, cores, mebibytes):
    monkeypatch.setattr(machine, "core_count", lambda: 32)
    in_job(STEP_ID=0, GTIDS="4,5", **variables)
    assert (slurm.core_share(), slurm.memory_share() >> 20) == (cores, mebibytes)


def test_a_job_with_no_memory_limit_shares_the_whole_node(in_job):
    in_job(STEP_ID=0, GTIDS="4,5", MEM_PER_NODE=0)
    assert slurm.memory_share() == machine.default_memory_limit() // 2


def test_a_bad_variable_is_named(in_job):
    with pytest.raises(ValueError, match="SLURM_PROCID should be a number, and is 'x'"):
        in_job(STEP_ID=0, PROCID="x")


def test_slurm_can_be_ignored(in_job, monkeypatch):
    monkeypatch.setenv("FARHAND_SLURM", "0")
    assert in_job() is None
    with pytest.raises(ValueError, match="needs a cluster"):
        fh.connect()


def test_a_given_cluster_comes_before_the_job(in_job, cluster):
    in_job(STEP_ID=0, PROCID=3)
    with fh.connect(cluster) as session:
        assert session.manager.coordination_agent.task is None


def test_daemons_and_clients_find_each_other(in_job, tmp_path):
    job_id = next(n for n in itertools.count(os.getpid()) if is_free(in_job(JOB_ID=n).coordinator))
    in_job(JOB_ID=job_id, STEP_ID=0, PROCID=3, GTIDS="2,3", MEM_PER_NODE=100)
    with Background(tmp_path) as start:
        daemons = [start("coordinator"), start("worker"), start("worker", "--task", 7)]
        assert all(daemon.ready().startswith("127.0.0.1:") for daemon in daemons)
        with fh.connect() as session:
            assert list(map(str, session.manager.coordination_agent.task_states())) == [
                "/job:client/replica:0/task:3",
                "/job:worker/replica:0/task:3",
                "/job:worker/replica:0/task:7",
            ]
            assert session.stats("/job:worker/task:3").memory_limit == 40 << 20


def is_free(address):
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind(Address.parse(address))
        return True
