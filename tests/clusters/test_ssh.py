"""SSH against real servers. Of the cluster's network, the laptop can reach only one port 22."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import textwrap

import psutil
import pytest

import farhand as fh
from tests.chaos.network import Namespaces
from tests.cli.test_cli import has_ended
from tests.clusters.hosts import can_make_namespaces
from tests.clusters.network import Network
from tests.pages import ROOT, blocks
from tests.support import wait_until

LAPTOP = Network.MACHINE
SSHD = shutil.which("sshd", path=f"{os.defpath}:/usr/sbin")
TOKEN = "a-token-for-the-tests-of-ssh"
FROM_LAPTOP = f"ip saddr {Namespaces.hub}"

SERVER = """
ListenAddress {address}
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PidFile none
StrictModes no
UsePAM no
SetEnv HOME={folder} XDG_CONFIG_HOME={folder}/config
"""

CLIENT = """
Host login
    HostName {login}
    LocalForward 127.0.0.1:1 127.0.0.1:1
    RemoteCommand tmux
Host node-a
    HostName {node}
    ProxyJump login
Host *
    IdentityFile {folder}/key
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {folder}/known_hosts
    StrictHostKeyChecking accept-new
    KexAlgorithms curve25519-sha256
"""

PROMPT = """
import json, os, signal, sys, time
import numpy as np
import farhand as fh
W0, W1 = "/job:worker/task:0", "/job:worker/task:1"
for line in sys.stdin:
    answer = None
    try:
        exec(json.loads(line))
    except (Exception, KeyboardInterrupt) as error:
        answer = f"{type(error).__name__}: {error}"
    print("answer", json.dumps(answer), flush=True)
"""


class Site:
    """A login host with a coordinator on it, and a node behind it with two workers."""

    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        (folder / ".bashrc").write_text("printf 'Welcome!\\nNo line ends here'")
        login, node = network.addresses["login"], network.addresses["node-a"]
        (folder / "ssh_config").write_text(CLIENT.format(login=login, node=node, folder=folder))
        # OpenSSH takes no variable for the user's configuration.
        ssh = folder / "bin" / "ssh"
        ssh.parent.mkdir()
        ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
        ssh.chmod(0o755)
        self.variables = {"PATH": f"{ssh.parent}:{os.environ['PATH']}", "FARHAND_TOKEN": TOKEN}
        for host, address in network.addresses.items():
            config = folder / f"{host}.conf"
            config.write_text(SERVER.format(address=address, folder=folder))
            script = f"mount -t tmpfs none /run && mkdir /run/sshd && exec {SSHD} -Def {config}"
            network.start(host, ["sh", "-c", script], {})
        network.filter("node-a", f"{FROM_LAPTOP} drop")
        self.open_the_door()
        self.start("login", "coordinator --listen 0.0.0.0:7470 --store memory")
        self.workers = [self.start_worker(task) for task in range(2)]
        wait_until(lambda: network.logs().count("listening on") == 5, 60, network.logs)

    def start(self, host, command, **variables):
        command = ["farhand", *command.split(), "--heartbeat-timeout", "3"]
        return self.network.start(host, command, {"FARHAND_TOKEN": TOKEN, **variables})

    def start_worker(self, task):
        listen = f"--listen 0.0.0.0:{7471 + task} --lane-port {7481 + task}"
        return self.start("node-a", f"worker --task {task} {listen} --coordinator login:7470")

    def open_the_door(self):
        self.network.filter("login", f"{FROM_LAPTOP} tcp dport != 22 drop")

    def shut_the_door(self):
        """Resets the SSH connections, and refuses new ones."""
        self.network.filter("login", f"{FROM_LAPTOP} meta l4proto tcp reject with tcp reset")

    def sessions(self):
        command = ["farhand", "status", "--json", "login:7470"]
        tasks = json.loads(self.network.output("login", command, self.variables))["tasks"]
        return sum(task["sessions"] or 0 for task in tasks)


class Laptop:
    """A Python prompt there. Calling it runs code, and returns what that left in `answer`."""

    def __init__(self, site, log):
        self.log = log
        with log.open("w") as errors:
            command = ["python", "-c", PROMPT]
            self.process = site.network.talk(LAPTOP, command, site.variables, errors)

    def send(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)

    def receive(self):
        line = next(line for line in self.process.stdout if line.startswith("answer "))
        return json.loads(line.removeprefix("answer "))

    def __call__(self, code):
        self.send(code)
        return self.receive()

    def mourners(self):
        return [c.pid for c in psutil.Process(self.process.pid).children() if c.name() == "sh"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not (SSHD and can_make_namespaces() and shutil.which("nft")):
        assert not os.environ.get("CI") or os.geteuid() != 0
        pytest.skip("this needs root on Linux, with unshare, ip, nft and sshd")
    folder = tmp_path_factory.mktemp("ssh")
    with contextlib.closing(Network(folder, ["login", "node-a"])) as network:
        yield Site(network, folder)


@pytest.fixture(autouse=True)
def _no_leaks():
    """The site's workers come and go. Its `close` ends all that was started."""


@pytest.fixture
def laptop(site, tmp_path):
    laptop = Laptop(site, tmp_path / "laptop")
    yield laptop
    site.open_the_door()
    laptop.process.communicate(timeout=30)
    wait_until(lambda: not processes_with(f"{site.folder}/ssh_config"))


def processes_with(text):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if text in " ".join(process.info["cmdline"] or ())]


def on_the_page(text):
    (code,) = (block for block in blocks(ROOT / "docs" / "cluster.md", "py") if text in block)
    return code.replace("ada@", "")


@pytest.mark.slow
def test_one_port_leads_to_the_whole_cluster(site, laptop):
    assert "UnavailableError" in laptop(
        f"fh.connect('{site.network.addresses['login']}:7470', timeout=0.3)"
    )
    assert laptop(on_the_page("ssh=").replace("head:", "login:")) is None
    assert laptop("""
        session = fh.connect("login:7470", ssh="login")
        a = np.arange(4_000_000.0)
        x = fh.asarray(a, device=W0).to_device(W1) * 2
        agent = session.manager.coordination_agent
        agent.put("greeting", "hello")
        pooled = [len(link.route.lane._idle) for link in session._links()]
        answer = np.array_equal(x.numpy(), a * 2), agent.get("greeting"), any(pooled)
    """) == [True, "hello", True]
    assert "nothing can call" in laptop("session.manager.enable_collective_ops(1)")
    assert laptop.log.read_text() == ""


@pytest.mark.slow
def test_a_dropped_tunnel_is_an_outage_and_a_killed_client_is_not(site, laptop):
    laptop("""
        session = fh.connect("login:7470", ssh="login", recover=False)
        x = fh.arange(1_000_000.0, device=W0)
        session.sync()
    """)
    first = wait_until(laptop.mourners)
    site.shut_the_door()
    laptop.send("answer = (x + 1).numpy()[-1]")
    wait_until(lambda: "seems to be offline" in laptop.log.read_text(), 20, laptop.log.read_text)
    assert re.search("can't log in to login: .*Connection refused", laptop.log.read_text())
    assert site.sessions() == 1
    site.open_the_door()
    assert laptop.receive() == 1_000_000
    assert laptop("answer = len(session.manager.coordination_agent.task_states())") == 2

    wait_until(lambda: laptop.mourners() not in (first, []))
    laptop.process.kill()
    wait_until(lambda: site.sessions() == 0)


@pytest.mark.slow
def test_a_dead_worker_is_told_from_a_dropped_tunnel(site, laptop):
    """With no coordinator, only the refusal behind the tunnel can keep the session from waiting."""
    laptop("""
        session = fh.connect({"worker": {1: "node-a:7472"}}, ssh="login", recover=False)
        x = fh.ones(3, device=W1)
        session.sync()
    """)
    site.workers[1].kill()
    assert re.match("WorkerLostError: .*Connection refused, from login", laptop("x.numpy()"))
    ready = site.network.logs().count("is listening on")
    site.workers[1] = site.start_worker(1)
    wait_until(lambda: site.network.logs().count("is listening on") > ready, 60)


@pytest.mark.slow
def test_loopback_is_the_hosts_own_and_so_is_its_token(site):
    config = {"XDG_CONFIG_HOME": str(site.folder / "config"), "FARHAND_TOKEN": ""}
    up = site.start("login", "up --workers 1 --port 7400", **config)
    wait_until(lambda: "Ctrl-C" in site.network.logs(), 60)
    command = shlex.split("farhand status 127.0.0.1:7400 --ssh login")
    assert "alive" in site.network.output(LAPTOP, command, site.variables | {"FARHAND_TOKEN": ""})
    up.terminate()


@pytest.mark.slow
def test_an_ssh_cluster_ends_with_its_program(site, laptop):
    assert laptop("""
        cluster = fh.SSHCluster(["login", "node-a", "node-a"], dashboard_port=0)
        session = fh.connect(cluster)
        x = fh.arange(1_000_000.0, device=W0).to_device(W1)
        limits = [session.stats(device).memory_limit for device in session.devices()]
        from urllib.request import ProxyHandler, build_opener
        page = build_opener(ProxyHandler({})).open(cluster.dashboard_url)
        answer = x.numpy()[-1], round(limits[0] / limits[1]), page.status
    """) == [999_999, 2, 200]
    token, *pids = laptop("answer = cluster.token, *map(cluster.pid, session.devices())")
    daemons = [psutil.Process(pid) for pid in pids]
    assert all("farhand_server" in daemon.cmdline() for daemon in daemons)
    assert not processes_with(token)
    laptop.process.kill()
    wait_until(lambda: all(map(has_ended, daemons)))


@pytest.mark.slow
def test_an_ssh_cluster_grows_restarts_and_closes(site, laptop):
    assert (
        laptop(on_the_page("SSHCluster").replace('"head"', '"login"').replace("node-b", "login"))
        is None
    )
    laptop("""
        cluster = fh.SSHCluster({"ps": ["node-a"]})
        session = fh.connect(cluster)
        pids = [cluster.pid("/job:ps")]
        cluster.restart("/job:ps")
        added = cluster.add_worker()
    """)
    assert laptop("answer = fh.ones(3, device=added).to_device('/job:ps').sum().item()") == 3
    pids = laptop("answer = [*pids, cluster.pid(added), cluster.pid('/job:ps')]; cluster.close()")
    assert len(set(pids)) == 3
    wait_until(lambda: not {p.pid for p in processes_with("farhand_server")} & {*pids})


@pytest.mark.slow
def test_what_goes_wrong_is_named(site, laptop):
    assert re.match(
        "UnavailableError: can't log in to nobody@login: .*Permission denied",
        laptop("fh.connect('login:7470', ssh='nobody@login')"),
    )
    assert "Connection refused" in laptop("fh.connect('login:1', ssh='login', timeout=5)")
    assert "wrong token" in laptop("fh.connect('login:7470', ssh='login', token='x' * 30)")
    hostile = f"python; touch {site.folder}/touched"
    assert "on login exited with status 127" in laptop(
        f"fh.SSHCluster(['login'], python={hostile!r})"
    )
    assert not (site.folder / "touched").exists()


@pytest.mark.parametrize("host", ["-oProxyCommand=true", "", "two words", 7])
def test_a_host_is_never_taken_for_an_option(host):
    with pytest.raises(fh.errors.InvalidArgumentError, match="an SSH host is written"):
        fh.connect("127.0.0.1:7470", ssh=host)
    with pytest.raises(fh.errors.InvalidArgumentError, match="an SSH host is written"):
        fh.SSHCluster([host])
