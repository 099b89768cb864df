"""The `farhand` command: flags, the life of each daemon, `up`, `status` and `health`."""

import dataclasses
import json
import os
import re
import shlex
import signal
import socket
import sys

import psutil
import pytest
import typer

import farhand as fh
from farhand._cli import app
from farhand_coordination.config import CoordinatorConfig
from farhand_coordination.members import Member
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_server.config import WorkerConfig
from farhand_server.daemon import _warn_if_hidden
from tests.commands import Background, error_of, run, status
from tests.marks import slow
from tests.pages import ROOT, blocks
from tests.support import PS, W0, W1, free_port, wait_until

COMMANDS = typer.main.get_command(app).commands
ANY_PORT = ("--listen", "127.0.0.1:0")
WORKER_0 = "/job:worker/replica:0/task:0"
WORKER_1 = "/job:worker/replica:0/task:1"


@pytest.fixture
def start(tmp_path):
    with Background(tmp_path) as start:
        yield start


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture
def closed_address():
    """An address that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def flags_of(command):
    options = [each for each in COMMANDS[command].params if each.opts[0].startswith("--")]
    return {option.opts[0]: option for option in options}


# Flags


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_a_variable_and_is_in_the_manual(command):
    docs = ROOT / "docs"
    manual = (docs / "cluster.md").read_text() + (docs / "security.md").read_text()
    for name, option in flags_of(command).items():
        variable = "FARHAND" + name[1:].upper().replace("-", "_")
        assert option.envvar == (None if name in ("--end", "--delete") else variable)
        assert option.help
        assert re.search(f"`{name}[` ]", manual), name


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_an_example_that_parses(command):
    examples = re.findall(rf"^ +farhand {command}( .*)?$", COMMANDS[command].help, re.MULTILINE)
    assert examples
    for example in examples:
        COMMANDS[command].make_context(command, shlex.split(example))


@pytest.mark.parametrize(
    ("command", "config"), [("worker", WorkerConfig), ("coordinator", CoordinatorConfig)]
)
def test_every_setting_has_a_flag(command, config):
    for field in dataclasses.fields(config):
        name = f"--{field.name.replace('_', '-')}".replace("plugins", "plugin")
        name = name.replace("any-task", "task")  # which is set by leaving that out
        wanted = {f"{name}-ca", f"{name}-cert", f"{name}-key"} if name.endswith("tls") else {name}
        assert wanted <= flags_of(command).keys()


def test_help_and_version():
    overview = run("--help").stdout
    assert all(command in overview for command in COMMANDS)
    assert run("--version").stdout == f"farhand {fh.__version__}\n"


def test_variables_set_a_worker_up_and_flags_win(start, tmp_path):
    for name in ("first", "second"):
        (tmp_path / f"{name}_plugin.py").write_text(f"print('{name} is loaded', flush=True)")
    worker = start(
        *("worker", "--task", 3),
        FARHAND_JOB="ps",
        FARHAND_TASK="1",
        FARHAND_LISTEN="127.0.0.1:0",
        FARHAND_MEMORY_LIMIT="1MiB",
        FARHAND_PLUGIN="first_plugin, second_plugin",
        FARHAND_TOKEN="open-sesame-for-the-tests",
    )
    with fh.connect({"ps": {3: worker.ready()}}, token="open-sesame-for-the-tests") as session:
        assert session.stats("/job:ps/task:3").memory_limit == 1 << 20
    assert "first is loaded\nsecond is loaded" in worker.output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("worker", "--listen", "nowhere"), "'nowhere' is not an address"),
        slow(("worker", *ANY_PORT, "--memory-limit", "lots"), "'lots' is not an amount of memory"),
        slow(("worker", *ANY_PORT, "--plugin", "absent"), "the plugin 'absent' failed to load"),
        (("coordinator", *ANY_PORT, "--cluster-spec", "a\nb.json"), r"cluster spec a\nb.json"),
        slow(("status", "absent.json"), "can't read the cluster spec absent.json"),
    ],
)
def test_bad_input_gets_one_line(arguments, complaint):
    assert complaint in error_of(run(*arguments))


# Daemons


@pytest.mark.parametrize("daemon", ["worker", "coordinator"])
def test_a_taken_port_is_named(daemon, taken_port):
    line = error_of(run(daemon, "--listen", f"127.0.0.1:{taken_port}"))
    assert f"can't listen on 127.0.0.1:{taken_port}: Address already in use" in line


@pytest.mark.final_losses
@pytest.mark.parametrize("number", [signal.SIGTERM, slow(signal.SIGINT)])
def test_a_signal_stops_each_daemon_cleanly(start, number):
    coordinator = start("coordinator", *ANY_PORT)
    worker = start("worker", "--coordinator", coordinator.ready())
    worker.ready()
    with fh.connect(coordinator.ready()) as session:
        held = fh.ones(3, device=W0)
        session.sync()
        worker.process.send_signal(number)
        assert worker.process.wait(20) == 0
        with pytest.raises(fh.errors.WorkerLostError, match=WORKER_0):
            held.numpy()
        (member,) = session.manager.coordination_agent.task_states().values()
        assert member.state == "left"
    coordinator.process.send_signal(number)
    assert coordinator.process.wait(20) == 0
    for daemon in (worker, coordinator):
        assert all(" INFO " in line for line in daemon.output.splitlines()), daemon.output
        assert daemon.output.endswith("has stopped\n")


@pytest.mark.parametrize(
    ("flags", "kept"),
    [((), 1), slow(("--store", "memory"), None)],
)
def test_a_coordinator_keeps_its_keys_by_default(start, tmp_path, flags, kept):
    command = ("coordinator", "--listen", f"127.0.0.1:{free_port()}", *flags)
    first = start(*command, XDG_STATE_HOME=str(tmp_path))
    with fh.connect(first.ready()) as session:
        agent = session.manager.coordination_agent
        agent.put("key", 1)
        first.process.kill()
        first.process.wait()
        start(*command, XDG_STATE_HOME=str(tmp_path))
        assert agent.try_get("key") == kept
    assert (str(tmp_path) if kept else "in memory only") in first.output.splitlines()[0]


@pytest.mark.slow
def test_a_worker_is_healthy_once_its_coordinator_is_up(start):
    there, here = (f"127.0.0.1:{free_port()}" for _ in range(2))
    worker = start("worker", "--listen", here, "--coordinator", there)
    worker.wait_to_print("registering")
    assert "waiting for its coordinator" in error_of(run("health", here))
    start("coordinator", "--listen", there)
    worker.ready()
    wildcard = here.replace("127.0.0.1", "0.0.0.0")
    assert run("health", FARHAND_LISTEN=wildcard).stdout == f"{here} is serving\n"


@pytest.mark.parametrize(
    ("address", "coordinators", "warns"),
    [
        ("127.0.0.1:1", "head:7470", True),
        ("127.0.0.1:1", "localhost:7470, 127.0.0.1:7480", False),
        ("node-a:1", "head:7470", False),
    ],
)
def test_a_worker_that_only_its_own_machine_can_reach_warns(caplog, address, coordinators, warns):
    _warn_if_hidden(Member(TaskName.parse(W0), address=Address.parse(address)), coordinators)
    assert ("pass --listen" in caplog.text) == warns


@pytest.mark.slow
def test_a_worker_that_was_replaced_while_frozen_says_so(start):
    address = start("coordinator", *ANY_PORT, "--heartbeat-timeout", 2).ready()
    old = start("worker", "--coordinator", address)
    old.ready()
    old.process.send_signal(signal.SIGSTOP)
    start("worker", "--coordinator", address, "--task", 0).ready()
    old.process.send_signal(signal.SIGCONT)
    assert old.process.wait(60) == 1
    assert f"Error: another process has registered as {WORKER_0} while" in old.output


def test_output_fits_any_encoding():
    with fh.LocalCluster(0) as own, fh.connect(own, task="/job:client/task:0") as session:
        session.manager.coordination_agent.report_error("loss \u2192 nan")
        done = run("status", own.address, FARHAND_TOKEN=own.token, PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (0, "")
    assert r"loss \u2192 nan" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the figure is for Linux")
@pytest.mark.fresh_processes
def test_an_idle_worker_is_small_and_hides_its_token(start):
    worker = start("worker", *ANY_PORT, "--token", "open-sesame-for-the-tests")
    worker.ready()
    process = psutil.Process(worker.pid)
    # How much of its libraries is resident is up to the page cache: 30 to 42 MB for one worker.
    memory = process.memory_info()
    assert memory.rss - memory.shared <= 45e6
    assert process.cmdline()[-3:] == ["farhand", "worker", WORKER_0]
    assert "open-sesame-for-the-tests" not in " ".join(process.cmdline()) + worker.output


def test_a_client_that_cant_reach_the_inner_address_takes_the_outer(start, closed_address):
    address = start("coordinator", *ANY_PORT).ready()
    start(
        *("worker", "--coordinator", address),
        *("--advertise", closed_address, "--advertise-external", "127.0.0.1:0"),
    ).ready()
    with fh.connect(address):
        assert fh.sum(fh.ones(3, device=W0)).numpy() == 3
    worker = status(address)[WORKER_0]
    assert (worker["state"], worker["address"]) == ("alive", closed_address)


# up


def test_up_serves_a_client_that_knows_only_the_address(start):
    up = start("up", "--workers", 2, "--ps", 1, "--port", 0, "--memory-limit", "64MiB")
    with fh.connect(up.ready()) as session:
        assert len(session.devices()) == 3
        assert session.stats(PS).memory_limit == 64 << 20
        assert (fh.ones(2, device=W0).to_device(W1) + 1).numpy().tolist() == [2, 2]
    daemons = psutil.Process(up.pid).children()
    assert len(daemons) == 4
    up.process.send_signal(signal.SIGINT)
    assert up.process.wait(20) == 0
    assert not any(daemon.is_running() for daemon in daemons)
    assert up.output.endswith("Ctrl-C\n")


@pytest.mark.slow
def test_up_restarts_a_worker_that_dies_and_says_so(start):
    up = start("up", "--workers", 1, "--port", 0)
    with fh.connect(up.ready()):
        x = fh.arange(3, device=W0)
        (worker,) = (
            p for p in psutil.Process(up.pid).children() if "farhand_server" in p.cmdline()
        )
        worker.kill()
        assert x.tolist() == [0, 1, 2]
    up.wait_to_print(f"{WORKER_0} was killed by signal 9")
    assert "refused" not in up.output


def test_the_daemons_end_even_if_up_is_killed(start):
    up = start("up", "--workers", 1, "--port", 0)
    up.ready()
    daemons = psutil.Process(up.pid).children()
    assert len(daemons) == 2
    up.process.kill()
    wait_until(lambda: all(map(has_ended, daemons)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # not every init reaps its orphans
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_up_names_a_taken_port(taken_port):
    line = error_of(run("up", "--workers", 1, "--port", taken_port))
    assert f"can't listen on 127.0.0.1:{taken_port}" in line


# status


def test_status_shows_tasks_devices_and_memory(cluster, session):
    held = fh.asarray(bytearray(3 << 20), dtype=fh.uint8, device=W1)
    session.sync()
    variables = {"FARHAND_COORDINATOR": cluster.address, "FARHAND_TOKEN": cluster.token}

    tasks = status(**variables)
    assert list(tasks) == ["/job:ps/replica:0/task:0", WORKER_0, WORKER_1]
    figures = session.stats(W1)
    assert figures.live_bytes >= held.size
    assert tasks[WORKER_1]["live_tensors"] == figures.live_tensors
    assert tasks[WORKER_1]["sessions"] == figures.sessions
    assert tasks[WORKER_1]["devices"] == [
        {
            "name": "CPU:0",
            "live_bytes": figures.live_bytes,
            "memory_limit": figures.memory_limit,
            "spilled_bytes": 0,
            "peak_bytes": figures.peak_bytes,
        }
    ]

    shown = json.loads(blocks(ROOT / "docs" / "cluster.md", "json")[0])
    printed = json.loads(run("status", "--json", **variables).stdout)
    assert (printed.keys(), printed["version"]) == (shown.keys(), shown["version"])
    assert printed["tasks"][0].keys() == shown["tasks"][0].keys()

    heading, *rows = run("status", COLUMNS="40", **variables).stdout.splitlines()
    assert heading.split()[:5] == ["TASK", "STATE", "ADDRESS", "DEVICE", "MEMORY"]
    address = tasks[WORKER_1]["address"]
    assert rows[2].split()[:6] == [WORKER_1, "alive", address, "CPU:0", "3.0", "MiB"]


def test_status_by_spec_says_what_is_wrong_with_each_task(cluster, closed_address, tmp_path):
    first, second = cluster.spec.as_dict()["worker"]
    spec = tmp_path / "cluster.json"
    spec.write_text(json.dumps({"worker": [first, closed_address, second]}))
    good, absent, mistaken = status(spec, "--token", cluster.token).values()
    assert (good["state"], good["error"]) == ("alive", None)
    assert absent["state"] == mistaken["state"] == "unreachable"
    assert f"can't reach {closed_address}" in absent["error"]
    assert mistaken["error"] == f"the worker at {second} is {WORKER_1}"
    assert "wrong token" in error_of(run("status", spec, "--token", "wrong"))


def test_status_names_a_coordinator_that_is_not_there(closed_address):
    assert closed_address in error_of(run("status", closed_address, "--timeout", 0.3))


def test_status_shows_an_error_as_text(start):
    address = start("coordinator", *ANY_PORT).ready()
    message = "[bold]oops[/] :smile: \x1b[2J\nnext line"
    with fh.connect(address, task="/job:client/task:0") as session:
        session.manager.coordination_agent.report_error(message)
        table = run("status", address).stdout
        (client,) = status(address).values()
    assert (client["state"], client["error"]) == ("failed", message)
    assert table.endswith(r"task:0: [bold]oops[/] :smile: \x1b[2J\nnext line" + "\n")


@pytest.mark.slow
def test_status_and_health_answer_for_a_frozen_worker():
    with fh.LocalCluster(2, heartbeat_timeout=600) as cluster:
        frozen = psutil.Process(cluster.pid(W0))
        frozen.suspend()
        try:
            wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED)
            tasks = status(cluster.address, "--token", cluster.token)
            address = tasks[WORKER_0]["address"]
            assert address in error_of(run("health", address, "--timeout", 4))
        finally:
            frozen.resume()
    assert [task["state"] for task in tasks.values()] == ["unreachable", "alive"]


HOLD_THE_GIL = """
import ctypes, signal

def hold(*_):
    libc = ctypes.PyDLL(None)  # calls through this keep the GIL
    libc.write(2, b"holding", 7)
    libc.sleep(100)

signal.signal(signal.SIGUSR1, hold)
"""


@pytest.mark.slow
def test_busy_is_not_dead(start, tmp_path):
    (tmp_path / "hold.py").write_text(HOLD_THE_GIL)
    worker = start("worker", *ANY_PORT, "--plugin", "hold")
    address = worker.ready()
    os.kill(worker.pid, signal.SIGUSR1)
    worker.wait_to_print("holding")
    assert run("health", address, "--timeout", 4).stdout == f"{address} is busy\n"
    assert (
        status(TF_CONFIG=json.dumps({"cluster": {"worker": [address]}}))[WORKER_0]["state"]
        == "busy"
    )
