"""Containers without an engine: hosts on a bridge, each with its own network, name and address."""

import concurrent.futures
import os
import subprocess
import sys

from tests.chaos.network import Namespaces
from tests.clusters.hosts import as_host
from tests.pages import ROOT

_PROGRAMS = {"python": [sys.executable], "farhand": [sys.executable, "-P", "-m", "farhand"]}

# What Docker does for a port that is published on loopback.
_PUBLISH = """
table ip published {{
    chain out {{ type nat hook output priority -100; {rules} }}
    chain back {{
        type nat hook postrouting priority 100
        ip saddr 127.0.0.1 oifname "hub" masquerade;
    }}
}}
"""


class Network:
    """Hosts that know each other by name, and the machine that they are on, which doesn't.

    That machine is a namespace too, with no way out. One thread lives in it and starts everything.
    With `like_debian`, each host takes its own name for a loopback address.
    """

    MACHINE = "machine"

    def __init__(self, folder, names, *, like_debian=False):
        self._folder = folder
        self._like_debian = like_debian
        self._started = []
        self._inside = concurrent.futures.ThreadPoolExecutor(1)
        bridge = self._call(Namespaces)
        self._hosts = {name: self._call(bridge.add_host) for name in names}
        self.addresses = {name: host.address for name, host in self._hosts.items()}

    def publish(self, ports):
        """Leads the machine's loopback ports to hosts' ports, given as {port: (host, port)}."""
        rules = [
            f"ip daddr 127.0.0.1 tcp dport {outer} dnat to {self.addresses[host]}:{inner};"
            for outer, (host, inner) in ports.items()
        ]
        script = 'echo 1 > /proc/sys/net/ipv4/conf/hub/route_localnet && echo "$0" | nft -f -'
        self._call(
            subprocess.check_call, ["sh", "-c", script, _PUBLISH.format(rules=" ".join(rules))]
        )

    def start(self, host, command, variables):
        """Starts a daemon, whose output goes to a file."""
        with (self._folder / f"{host}.log").open("a") as log:
            self._started.append(self._call(self._spawn, host, command, variables, log, log))
        return self._started[-1]

    def talk(self, host, command, variables, errors):
        """Starts a command with pipes to and from it."""
        pipe = subprocess.PIPE
        self._started.append(self._call(self._spawn, host, command, variables, pipe, errors, pipe))
        return self._started[-1]

    def filter(self, host, rule):
        """Has a host apply one rule of nftables to its packets, in place of the last."""
        self._call(self._hosts[host].filter, rule)

    def run(self, host, command, variables):
        """Runs a command to its end."""
        process = self._call(self._spawn, host, command, variables, *[subprocess.PIPE] * 2)
        self._started.append(process)
        output, errors = process.communicate(timeout=300)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def output(self, host, command, variables):
        result = self.run(host, command, variables)
        assert result.returncode == 0, result.stderr + self.logs()
        return result.stdout

    def logs(self):
        return "".join(f"\n{log.stem}:\n{log.read_text()}" for log in self._folder.glob("*.log"))

    def close(self):
        for process in self._started:
            process.kill()
            with process:
                pass
        for host in self._hosts.values():
            os.close(host.namespace)
        self._inside.shutdown()

    def _call(self, function, *arguments):
        return self._inside.submit(function, *arguments).result()

    def _spawn(self, host, command, variables, stdout, stderr, stdin=None):
        program, *arguments = command
        command = [*_PROGRAMS.get(program, [program]), *arguments]
        known = {} if host == self.MACHINE else self.addresses
        if self._like_debian:
            known = known | {host: "127.0.1.1"}
        command = as_host(host, known, self._folder / host, command)
        settings = {"cwd": ROOT, "env": os.environ | variables, "text": True, "stdin": stdin}
        if host == self.MACHINE:
            return subprocess.Popen(command, stdout=stdout, stderr=stderr, **settings)
        with self._hosts[host].entered():
            return subprocess.Popen(command, stdout=stdout, stderr=stderr, **settings)
