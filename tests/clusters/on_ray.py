"""`RayCluster` on a real Ray. `make test-clusters` runs these."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import farhand as fh
from farhand_server.hardware.machine import default_memory_limit
from tests.clusters.hosts import SANDBOX
from tests.pages import ROOT
from tests.support import PS, W0, W1, wait_until

pytestmark = pytest.mark.skipif(SANDBOX not in os.environ, reason="use `make test-clusters`")


@pytest.fixture(scope="module", autouse=True)
def _ray():
    fh.RayCluster(0).close()  # which connects to Ray, and starts Ray's threads
    yield
    ray.shutdown()


@pytest.fixture(autouse=True)
def _ray_gets_its_cpus_back():
    yield
    wait_until(lambda: ray.available_resources().get("CPU") == 4, 60, ray.available_resources)


def daemons():
    modules = {"farhand_server", "farhand_coordination"}
    processes = psutil.process_iter(["cmdline"])
    return [process for process in processes if modules & set(process.info["cmdline"] or ())]


def works(task):
    with contextlib.suppress(fh.errors.UnavailableError, fh.errors.NotFoundError):
        return fh.ones(2, device=task).tolist() == [1, 1]


def test_the_demo():
    command = [sys.executable, ROOT / "examples" / "digits.py", "--on", "ray"]
    output = subprocess.check_output(command, text=True, timeout=100)
    assert float(re.search(r"held-out accuracy: (\S+)", output)[1]) >= 0.93


def test_the_solver_outlives_a_worker_that_is_killed():
    command = [sys.executable, ROOT / "examples" / "solver.py", "--on", "ray"]
    output = subprocess.check_output(command, text=True, timeout=100)
    assert "without the kill: True" in output and "has been restarted" in output, output


@pytest.mark.final_losses
def test_it_has_the_interface_of_a_local_cluster():
    with fh.RayCluster({"worker": 1, "ps": 1}, memory_limit="64MiB", threads=1) as cluster:
        assert repr(cluster) == f"<RayCluster at {cluster.address}, 2 workers>"
        with fh.connect(cluster) as session:
            assert session.stats(PS).memory_limit == 64 << 20
            assert cluster.add_worker() == "/job:worker/replica:0/task:1"
            doomed = fh.arange(3, device=PS).to_device(W1)
            assert doomed.tolist() == [0, 1, 2]
            cluster.restart(W1)
            with pytest.raises(fh.errors.WorkerLostError):
                (doomed + 1).numpy()
            wait_until(lambda: works(W1))
        with fh.connect(cluster.spec, token=cluster.token):
            assert works(W1)
        with pytest.raises(fh.errors.AuthenticationError):
            fh.connect(cluster.address, token="wrong")
        wait_until(lambda: ray.available_resources().get("CPU") == 1)
    assert not daemons()
    for call in (cluster.pid, cluster.restart):
        with pytest.raises(fh.errors.FailedPreconditionError):
            call(W0)


def test_a_worker_has_its_actors_folder_memory_and_cards(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data" / "x.npy", np.arange(3))
    root = os.path.relpath(tmp_path / "data")  # from where Ray was started
    monkeypatch.chdir(tmp_path / "data")
    environment = {"env_vars": {"CUDA_VISIBLE_DEVICES": "0,1"}}
    options = {"memory": 100 << 20, "runtime_env": environment}
    with fh.RayCluster(1, data_root=root, actor_options=options) as cluster:
        assert psutil.Process(cluster.pid(W0)).environ()["CUDA_VISIBLE_DEVICES"] == ""
        with fh.connect(cluster) as session, fh.device(W0):
            assert fh.io.load("x.npy").tolist() == [0, 1, 2]
            assert session.stats(W0).memory_limit == 80 << 20


def test_workers_keep_to_their_fractions_of_a_card():
    with fh.RayCluster(1, actor_options={"num_gpus": 0.25}) as cluster:
        environment = psutil.Process(cluster.pid(W0)).environ()
    assert environment["CUDA_VISIBLE_DEVICES"] == "0"
    assert environment["CUPY_GPU_MEMORY_LIMIT"] == "25%"


def test_the_token_is_in_no_log_command_line_or_environment():
    with fh.RayCluster(1, dashboard_port=0) as cluster, fh.connect(cluster):
        os.kill(cluster.pid(W0), signal.SIGKILL)  # Ray has more to say of an actor that died
        wait_until(lambda: works(W0), 60)
        processes = [str(each.info) for each in psutil.process_iter(["cmdline", "environ"])]
    files = Path(os.environ[SANDBOX], "ray", "session_latest", "logs").rglob("*")
    logs = [path.read_text(errors="replace") for path in files if path.is_file()]
    assert any("Keeper" in text for text in logs)
    assert not any(cluster.token in text for text in [*processes, *logs])


@pytest.mark.final_losses
def test_ray_restarts_whatever_dies():
    with fh.RayCluster(2, threads=2) as cluster, fh.connect(cluster) as session:
        beside_the_store = int(ray.cluster_resources()["memory"])
        limit = default_memory_limit(beside_the_store) // 2  # 2 CPUs of 4
        assert session.stats(W0).memory_limit == limit < default_memory_limit() // 2
        agent = session.manager.coordination_agent
        agent.put("kept", "yes")
        bystander = fh.arange(3, device=W0)

        for victim in ("daemon", "actor"):
            daemon = psutil.Process(cluster.pid(W1))
            (daemon if victim == "daemon" else daemon.parent()).kill()
            daemon.wait(20)
            assert cluster.pid(W1) != daemon.pid
            wait_until(lambda: works(W1), 60)

        (coordinator,) = (p for p in daemons() if "farhand_coordination" in p.cmdline())
        coordinator.kill()
        coordinator.wait(20)
        assert agent.get("kept") == "yes"
        assert bystander.to_device(W1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"plugins": ["no_such_module"]}, fh.errors.FarhandError, "didn't start.*no_such_module"),
        ({"actor_options": {"num_cups": 1}}, ValueError, "num_cups"),
        ({"threads": 64, "start_timeout": 15}, TimeoutError, "task:0 within 15 s.*'num_cpus': 64"),
    ],
)
def test_bad_settings_raise_and_leave_no_daemon(arguments, error, message):
    with pytest.raises(error, match=message):
        fh.RayCluster(1, **arguments)
    wait_until(lambda: not daemons())


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os.kill(os.getpid(), 9)", -signal.SIGKILL), ("ray.shutdown(); cluster.close()", 0)],
)
def test_the_daemons_end_with_their_script(ending, status):
    script = f"import os, ray, farhand; cluster = farhand.RayCluster(1); {ending}"
    assert subprocess.call([sys.executable, "-c", script], timeout=100) == status
    wait_until(lambda: not daemons(), 60)


def test_it_starts_no_ray_of_its_own(tmp_path):
    alone = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable]
    result = subprocess.run(
        [*alone, "-c", "import farhand; farhand.RayCluster(1)"],
        env=os.environ | {"RAY_TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "UnavailableError: RayCluster needs a running Ray" in result.stderr
