"""Starts daemons and commands as forks of a process that has already done their imports.

The tests start a thousand of them, and importing takes nine tenths of each start. A fork has the
arguments, environment, folder and streams that a new process would. Only its hash seed, its limits
and what `ps` shows are its origin's, so a test of those has the marker `fresh_processes`.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

_IMPORTS = {
    "farhand": ["farhand._cli", "cryptography.x509"],
    "farhand_coordination": ["farhand_coordination.daemon"],
    "farhand_server": ["farhand_server.daemon"],
}
_COMMANDS = [[sys.executable, "-P", "-m", module] for module in _IMPORTS]
_READ_AT_IMPORT = ("GRPC_", "OMP_", "OPENBLAS_", "PYTHON")
_Fresh = subprocess.Popen

origins = {}
"""The processes that fork, by their module and what it settles as it loads."""

_lock = threading.Lock()


def _network():
    """A thread may have a network namespace of its own, which only its own children inherit."""
    return os.path.realpath("/proc/thread-self/ns/net").rpartition("/")[2]


_OWN_NETWORK = _network()


class Popen(_Fresh):
    """Forks the `_COMMANDS`, and starts anything else as usual."""

    _reports = None

    def __init__(self, args, *others, **options):
        self._options = options
        super().__init__(args, *others, **options)

    def _execute_child(self, args, *others):
        options = self._options
        is_plain = isinstance(args, list) and not {"preexec_fn", "pass_fds"} & options.keys()
        if not (is_plain and args[:4] in _COMMANDS and _network() == _OWN_NETWORK):
            return super()._execute_child(args, *others)
        pipes = others[9:15]
        streams = [n if end < 0 else end for n, end in enumerate([pipes[0], pipes[3], pipes[5]])]
        variables = dict(options.get("env") or os.environ)
        folder = os.path.realpath(options.get("cwd") or ".", strict=True)
        request = args[3:], variables, folder, options.get("start_new_session")
        self._reports, theirs = socket.socketpair()
        weakref.finalize(self, self._reports.close)
        with theirs, _lock:
            socket.send_fds(_origin(args[3], variables).line, [b"."], [theirs.fileno(), *streams])
        self._reports.sendall(json.dumps(request, default=os.fspath).encode() + b"\n")
        self.pid = int(self._reports.recv(16))
        return self._close_pipe_fds(*pipes)

    def poll(self):
        return self._status(0) if self._reports else super().poll()

    def wait(self, timeout=None):
        if not self._reports:
            return super().wait(timeout)
        if self._status(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _status(self, timeout):
        """It stays in the socket, so that any number of threads may wait for it."""
        ready = select.poll()
        ready.register(self._reports, select.POLLIN)
        if ready.poll(timeout and max(0, timeout * 1000)):
            self.returncode = int(self._reports.recv(16, socket.MSG_PEEK))
        return self.returncode


@contextlib.contextmanager
def starting_with(kind):
    before, subprocess.Popen = subprocess.Popen, kind
    try:
        yield
    finally:
        subprocess.Popen = before


def fresh_processes():
    return starting_with(_Fresh)


def _origin(module, variables):
    ignored = [x for x in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(x) is signal.SIG_IGN]
    read = sorted(x for x in variables.items() if x[0].startswith(_READ_AT_IMPORT))
    key = repr((module, ignored, read))
    if key not in origins:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", __file__, module]
            origins[key] = _Fresh(command, env=variables, stdin=theirs, stdout=theirs)
        origins[key].line = ours
    return origins[key]


def lines():
    """Returns the descriptors by which a child that inherits them can `borrow` the origins."""
    return {key: origin.line.fileno() for key, origin in origins.items()}


def borrow(lent):
    subprocess.Popen = Popen
    for key, descriptor in lent.items():
        origins[key] = SimpleNamespace(line=socket.socket(fileno=descriptor))


def end_origins():
    while origins:
        _, origin = origins.popitem()
        origin.line.close()
        origin.kill()
        origin.wait()


def _serve(module):
    """Returns only in a fork, which is then ready to run `module`."""
    for name in _IMPORTS[module]:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # a handler could miss one, and leave a zombie
    with socket.socket(fileno=os.dup(0)) as line:
        while True:
            descriptors = socket.recv_fds(line, 1, 4)[1] or sys.exit()
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reports, *streams = descriptors
    with open(reports, closefd=False) as requests:
        sys.argv, variables, folder, is_leader = json.loads(requests.readline())
    if child := os.fork():
        _report_status(child, reports, streams)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    if is_leader:
        os.setsid()
    os.write(reports, b"%16d" % os.getpid())
    os.close(reports)


def _report_status(child, reports, streams):
    """Only a parent can learn how a process ended."""
    try:
        for stream in streams:
            os.close(stream)
        os.write(reports, b"%16d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
