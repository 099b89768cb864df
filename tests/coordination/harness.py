"""Real coordinators, agents, scripts and etcd servers, all of which end with the test."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from farhand.testing._relay import Relay
from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.errors import FarhandError
from farhand_core.names import TaskName
from farhand_core.net.transport import Dialer
from tests.faults.rig import TOKEN as TOKEN
from tests.faults.rig import launch
from tests.support import free_port, wait_until

_SCRIPT_START = f"""
import os, signal, sys, time
from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.errors import *
from farhand_core.names import TaskName
from farhand_core.net.transport import Dialer

signal.signal(signal.SIGINT, signal.default_int_handler)
agent = Agent(sys.argv[1], Dialer({TOKEN!r}), member=Member(TaskName.parse(sys.argv[2])))
agent._start(30)
"""


def task(index, job="w"):
    return TaskName(job, 0, index)


class Process(subprocess.Popen):
    """A Python that a test talks to."""

    def __init__(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        super().__init__([sys.executable, "-u", *arguments], text=True, **pipes)

    def tell(self, line=""):
        print(line, file=self.stdin, flush=True)

    def hear(self):
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return line.strip()

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def end(self):
        self.kill()
        self.wait()


class Etcd(subprocess.Popen):
    def __init__(self, folder, name, peers, *flags, port=None, scheme="http"):
        self.port = port or free_port()
        self._status = f"http://127.0.0.1:{free_port()}"
        settings = {
            "name": name,
            "data-dir": folder / name,
            "heartbeat-interval": 30,
            "election-timeout": 300 if len(peers) > 1 else 150,
            "listen-client-urls": f"{scheme}://127.0.0.1:{self.port}",
            "advertise-client-urls": f"{scheme}://127.0.0.1:{self.port}",
            "listen-peer-urls": peers[name],
            "initial-advertise-peer-urls": peers[name],
            "initial-cluster": ",".join(f"{name}={url}" for name, url in peers.items()),
            "listen-metrics-urls": self._status,
        }
        command = ["etcd", *(f"--{flag}={value}" for flag, value in settings.items()), *flags]
        super().__init__(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def status(self, page):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            contextlib.suppress(OSError),
            direct.open(f"{self._status}/{page}", timeout=5) as reply,
        ):
            return reply.read().decode()
        return ""


class Harness(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._pool = self.enter_context(ThreadPoolExecutor(16))

    def background(self, function, *arguments, **options):
        return self._pool.submit(function, *arguments, **options)

    def coordinator(self, **config):
        return self._launch(config).wait()

    def refusal(self, **config):
        """Returns why a coordinator with these settings doesn't start."""
        coordinator = self._launch(config)
        with pytest.raises(FarhandError) as caught:
            coordinator.wait()
        assert exit_status(coordinator) == 1
        return str(caught.value)

    def agent(self, target, name=None, *, tls=None, on_superseded=None, timeout=30, **member):
        agent = Agent(
            getattr(target, "address", target),
            Dialer(TOKEN, tls),
            member=Member(name, **member) if name else None,
            on_superseded=on_superseded,
        )
        self.enter_context(agent)._start(timeout)
        return agent

    def agents(self, target, count):
        """Returns agents that have all heard of each other."""
        agents = [self.agent(target, task(index)) for index in range(count)]
        for agent in agents:
            agent.task_states()
        return agents

    def script(self, target, name, code="input()"):
        """Runs `code` in a new process, in which `agent` has registered as `name`."""
        program = _SCRIPT_START + "print('started')\n" + textwrap.dedent(code)
        process = self._own(Process("-c", program, getattr(target, "address", target), str(name)))
        assert process.hear() == "started"
        return process

    def relay(self, coordinator):
        return self.enter_context(contextlib.closing(Relay(coordinator.address)))

    def etcd(self, folder, *flags, **options):
        return self.etcd_cluster(folder, 1, *flags, **options)[0]

    def etcd_cluster(self, folder, size, *flags, **options):
        peers = {f"m{index}": f"http://127.0.0.1:{free_port()}" for index in range(size)}
        servers = [self._own(Etcd(folder, name, peers, *flags, **options)) for name in peers]
        wait_until(lambda: all('"true"' in server.status("health") for server in servers))
        return servers

    def _launch(self, config):
        coordinator = launch("farhand_coordination", config)
        self.callback(coordinator.kill)
        return coordinator

    def _own(self, process):
        self.enter_context(process)
        self.callback(process.kill)
        return process


def exit_status(process):
    wait_until(lambda: not process.daemon.is_running)
    return process.daemon.status


def wait_until_blocked(*agents):
    """Returns once the coordinator has the call that each agent is making on another thread."""
    for agent in agents:
        calls = agent._link._calls
        wait_until(lambda calls=calls: any(call.sent_through for call in calls.copy().values()))
        agent.task_states()


def state_of(agent, name):
    member = agent.members().get(name)
    return member and member.state
