"""Each message that the troubleshooting page quotes is one that its mistake really gives."""

import os
import re
import signal
import socket
import subprocess
import sys
import warnings

import numpy as np
import pytest

import farhand as fh
from farhand_core.net import auth
from farhand_core.net.addresses import Address
from tests.commands import Background, error_of, run
from tests.faults.rig import SHORT
from tests.pages import ROOT, pattern
from tests.support import W0, W1, wait_until

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs" / "troubleshooting.md"


def quoted(heading):
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return re.findall(r"^\| `([^`]+)`", section, re.MULTILINE)


def check(heading, *messages):
    """Takes a message for each row under the heading, in order."""
    for quote, message in zip(quoted(heading), messages, strict=True):
        assert pattern(quote).search(message)


def message(mistake, *arguments, **options):
    with warnings.catch_warnings(), pytest.raises(Exception) as raised:
        warnings.simplefilter("error")
        mistake(*arguments, **options)
    return str(raised.value)


def last_error(script, cluster):
    """Runs a script that fails, in a process that has none of this one's sessions and ops."""
    result = subprocess.run(
        [sys.executable, "-c", f"import farhand as fh, os, sys\n{script}", cluster.address],
        env=os.environ | {"FARHAND_TOKEN": cluster.token},
        capture_output=True,
        text=True,
    )
    return result.stderr


@pytest.fixture
def closed_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_starting():
    with fh.LocalCluster(1, heartbeat_timeout=SHORT) as cluster:
        flags = "--task", 0, "--coordinator", cluster.address
        check(
            "A daemon won't start, or stops",
            message(auth.server_token, Address("0.0.0.0", 7471), None),
            message(auth.server_token, Address("0.0.0.0", 7471), "sesame"),
            error_of(run("worker", "--listen", cluster.address)),
            error_of(run("worker", *flags, FARHAND_TOKEN=cluster.token)),
        )


def test_connecting(cluster, closed_address):
    second = cluster.spec.as_dict()["worker"][1]
    check(
        "I can't connect",
        message(fh.connect),
        message(fh.connect, "localhost"),
        message(fh.connect, closed_address, timeout=SHORT),
        message(fh.connect, cluster.address),
        message(fh.connect, cluster.address, token=cluster.token, tls=fh.TLS()),
        message(fh.connect, second, token=cluster.token),
        message(fh.connect, {"worker": [second]}, token=cluster.token),
    )


def test_devices(cluster, session):
    with fh.connect(cluster):
        stale = fh.ones(3, device=W0)
    forking = f"fh.connect(sys.argv[1]); x = fh.ones(3, device='{W0}')\n"
    forking += "os.wait() if os.fork() else x.numpy()"
    check(
        "A device isn't there",
        last_error(f"fh.ones(3, device='{W0}')", cluster),
        message(fh.ones, 3, device="/job:worker/task:9"),
        message(fh.ones, 3, device=f"{W0}/gpu:9"),
        message(fh.ones, 3, device="worker0"),
        message(stale.numpy),
        last_error(forking, cluster),
    )


@pytest.mark.final_losses
def test_losing_workers(closed_address, tmp_path):
    cluster = fh.LocalCluster(2, heartbeat_timeout=SHORT, auto_restart=False)
    with cluster, fh.connect(cluster) as session:
        x, y = fh.ones(3, device=W0), fh.ones(3, device=W1)
        session.sync()
        os.kill(cluster.pid(W0), signal.SIGKILL)
        killed = message(x.numpy)
        cluster.restart(W1)
        restarted = message(y.numpy)

        with Background(tmp_path) as start:
            flags = "--task", 2, "--coordinator", cluster.address, "--advertise", closed_address
            start("worker", *flags, FARHAND_TOKEN=cluster.token).ready()
            session.manager.coordination_agent.wait_for_all_tasks("/job:worker/task:2")
            unreachable = message(lambda: fh.ones(3, device="/job:worker/task:2").numpy())

        asleep = sleep_past_the_lease(cluster, session)
    check("A worker is lost", unreachable, killed, restarted, asleep)


def sleep_past_the_lease(cluster, session):
    script = (
        "import farhand as fh, sys; fh.connect(sys.argv[1], keep_alive_secs=1); "
        f"x = fh.ones(3, device='{W1}'); print(x, flush=True); input(); x.numpy()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, cluster.address],
        env=os.environ | {"FARHAND_TOKEN": cluster.token},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as client:
        client.stdout.readline()
        client.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: session.stats(W1).live_tensors == 0, 30)
        finally:
            client.send_signal(signal.SIGCONT)
        return client.communicate("\n")[1]


def test_ops(cluster, session):
    def leave_unread():
        with fh.connect(cluster):
            fh.ones(3, device=W0)[fh.asarray([7], device=W0)]

    unknown = "fh.connect(sys.argv[1])\n"
    unknown += "op = fh.register_op('same', shape_rule=lambda x: x, kernel=lambda xp, x: x)\n"
    unknown += f"op(fh.ones(3, device='{W0}')).numpy()"
    check(
        "An op fails",
        message(leave_unread),
        message(lambda: fh.ones(2**45, device=W0).numpy()),
        message(fh.io.load, "x.npy", device=W0),
        last_error(unknown, cluster),
        message(lambda: fh.ParallelDevice([W0, W1]).device_ids.numpy()),
        message(hash, fh.ones(3)[0]),
    )


def test_gradients(cluster):
    x = fh.Variable(1.0)
    with fh.GradientTape() as tape:
        y = x * x
    tape.gradient(y, x)
    no_rule = "fh.grad(fh.register_op('same', shape_rule=lambda x: x, kernel=lambda xp, x: x))(1.0)"
    check(
        "A gradient is missing",
        message(tape.gradient, y, x),
        message(fh.grad(lambda x: np.apply_along_axis(np.sum, 0, x)), fh.ones(3)),
        last_error(no_rule, cluster),
    )


def test_tracing():
    x, scaled = fh.ones(()), fh.function(lambda x, factor: x * factor)
    check(
        "A traced function misbehaves",
        message(fh.function(lambda x: 1 if x > 0 else 2), x),
        message(fh.function(lambda x: fh.Variable(x)), x),
        message(fh.function(lambda x: x.fill(0)), x),
        message(lambda: [scaled(x, factor) for factor in range(10)]),
    )


def test_waiting(session):
    agent = session.manager.coordination_agent
    check(
        "It seems to hang",
        message(agent.wait_for_all_tasks, {"worker": 3}, timeout=0.1),
        message(agent.barrier, "start"),
    )
