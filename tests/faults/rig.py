"""Daemons that a test may kill, freeze and move, and the means to time what follows."""

import concurrent.futures
import contextlib
import dataclasses
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

import farhand as fh
from farhand._cluster import processes
from farhand.testing._process import Process
from farhand.testing._relay import Relay
from farhand_core.net import waits
from tests.faults import plugin
from tests.support import free_port, wait_until

ROOT = Path(__file__).parents[2]
TOKEN = "a-token-for-the-tests-of-faults"
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}

SHORT = 2.5
"""The heartbeat timeout of the tests that have to wait one out. It outlasts a stall of 2 s."""

HOUR = 3600.0
"""A timeout that no test could wait out. So a call that returns has not waited for it."""

GRACE = 5.0
"""By how much a timeout may be overrun. With `SHORT`, that is still less than the default."""


def full_name(task):
    return f"/job:worker/replica:0/task:{task}"


def large(mebibytes=8):
    """Returns an array that travels in chunks, and in which a misplaced one would show."""
    return np.arange(mebibytes << 17, dtype=np.int64)


def launch(module, settings, relay=None):
    """Starts a worker or a coordinator, with settings that no `LocalCluster` would give it."""
    # A port of the system's choice could go to another test before a restart takes it again.
    settings = {"listen": f"127.0.0.1:{free_port()}", "token": TOKEN, **settings}
    if tls := settings.get("tls"):
        settings["tls"] = dataclasses.asdict(tls)
    return Process(lambda now: processes.Daemon(module, now, module, ENVIRONMENT), settings, relay)


class Rig(contextlib.ExitStack):
    """Starts daemons and sessions, and ends them all when it is left."""

    def __init__(self):
        super().__init__()
        self.workers = []
        self.coordinator = None

    def start(self, count, *, coordinator=False, relayed=False, **settings):
        """Adds `count` workers, and returns them. `settings` are those of `WorkerConfig`."""
        if coordinator:
            shared = {key: settings[key] for key in ("heartbeat_timeout", "tls") if key in settings}
            if coordinator is not True:
                shared |= coordinator
            self.coordinator = self._launch("farhand_coordination", shared).wait()
        settings = {"plugins": [plugin.__name__], "threads": 1, **settings}
        if self.coordinator:
            settings["coordinator"] = self.coordinator.address
        for _ in range(count):
            relay = self.relay() if relayed else None
            own = {"task": len(self.workers), "advertise": relay and relay.address}
            self.workers.append(self._launch("farhand_server", own | settings, relay))
        return [worker.wait() for worker in self.workers[len(self.workers) - count :]]

    def borrowed(self):
        """Returns a rig with the same daemons, which ends only what it starts itself."""
        rig = Rig()
        rig.workers, rig.coordinator = list(self.workers), self.coordinator
        return rig

    def relay(self, target=None):
        return self.enter_context(contextlib.closing(Relay(target, f"127.0.0.1:{free_port()}")))

    @property
    def spec(self):
        return {"worker": [worker.address for worker in self.workers]}

    @property
    def target(self):
        return self.coordinator.address if self.coordinator else self.spec

    def connect(self, target=None, **options):
        """Returns a session that is dropped, without waiting for its work, with the rig."""
        session = fh.connect(target or self.target, **{"token": TOKEN, **options})
        self.callback(session.__exit__, KeyboardInterrupt)
        return session

    def connect_when_empty(self, target=None):
        """Waits too until the workers have let go of all that earlier tests left on them."""
        session = self.connect(target)
        wait_until(lambda: not any(session.stats(x).live_bytes for x in session.devices()))
        return session

    def script(self, source, **options):
        """Starts a client in a process of its own. `connect()` there connects to this rig."""
        prelude = f"""
            import os, signal, sys
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
            import numpy as np
            import farhand as fh
            import tests.faults.plugin
            W0, W1 = "/job:worker/task:0", "/job:worker/task:1"
            def connect(**options):
                return fh.connect({self.target!r}, token={TOKEN!r}, **options)
        """
        process = subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(source)],
            env=os.environ | ENVIRONMENT,
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def _launch(self, module, settings, relay=None):
        process = launch(module, settings, relay)
        self.callback(process.kill)
        return process


class Gate:
    """`gate(x)` is an op that returns `x`, but not until the gate is opened."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def __call__(self, x):
        return fh.apply_op("gate", x, folder=str(self.folder))

    def wait_until_reached(self):
        wait_until((self.folder / "reached").exists)

    def open(self):
        (self.folder / "open").touch()


def meanwhile(function, *arguments):
    """Returns the future of a call that runs on a thread of its own."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def when_blocked(action):
    """Has another thread do `action` once this one is in one of Farhand's waits."""
    thread = threading.get_ident()

    def watch():
        wait_until(lambda: sys._current_frames()[thread].f_code is waits.get_within.__code__)
        action()

    return meanwhile(watch)


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    took = time.monotonic() - start
    assert took < seconds, f"it took {took:.2f} s"
