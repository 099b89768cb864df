"""Random programs under random faults. Each result must equal NumPy's or name a lost worker.

The run also fails if a step hangs, if a daemon dies by itself, if mere cuts cause an error, or if
the cluster is not whole and empty at the end.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import os
import random
import sys
import threading
import time

import farhand as fh
from farhand.errors import WorkerLostError
from tests.chaos.network import Loopback, Namespaces
from tests.chaos.programs import Program
from tests.faults.rig import TOKEN, full_name, launch, meanwhile
from tests.support import wait_until

WORKERS = 3
PROGRAMS = 2
HEARTBEAT_TIMEOUT = 2.0
LEASE = 5.0
HANG = 30.0  # one step can meet a lost worker several times over, but not this often


class Cluster:
    """The daemons, with a method for each fault. Every fault is over when its method returns."""

    def __init__(self, network, rng, cleanup):
        self.rng = rng
        self.faults = collections.Counter()
        shared = {"heartbeat_timeout": HEARTBEAT_TIMEOUT}
        self.coordinator = launch("farhand_coordination", shared | {"listen": f"{network.hub}:0"})
        cleanup.callback(self.coordinator.kill)
        shared |= {"coordinator": self.coordinator.wait().address, "threads": 1}
        self.workers = {}
        for task in range(WORKERS):
            host = network.add_host()
            own = {"task": task, "listen": f"{host.address}:0"}
            own["advertise"] = host.relay and host.relay.address
            with host.entered():
                worker = self.workers[host] = launch("farhand_server", shared | own, host.relay)
            cleanup.callback(worker.kill)
            worker.wait()

    def strike(self, faults):
        fault = self.rng.choice(faults)
        fault(*self.rng.choice(list(self.workers.items())))
        self.faults[fault.__name__] += 1
        for process in (self.coordinator, *self.workers.values()):
            assert process.daemon.is_running, f"a daemon died by itself: {process.settings}"

    def cut(self, host, worker):
        host.cut()
        time.sleep(self.rng.uniform(0, 0.05))
        host.heal()

    def partition(self, host, worker):
        host.partition()
        self._linger()
        host.heal()

    def freeze(self, host, worker):
        worker.freeze()
        self._linger()
        worker.thaw()

    def kill(self, host, worker):
        worker.daemon.kill()
        self._linger()
        with host.entered():
            worker.restart(move=self.rng.random() < 0.5)

    def kill_coordinator(self, host, worker):
        self.coordinator.kill()
        self._linger()
        self.coordinator.restart()

    def _linger(self):
        """Lets a fault last, for less than the timeout as often as for more."""
        time.sleep(self.rng.uniform(0, 2 * HEARTBEAT_TIMEOUT))


def endure(cluster, programs, faults, seconds):
    """Runs the programs, each on a thread, while faults strike one after another."""
    stop = threading.Event()

    def run(program):
        program.step_began = time.monotonic()
        while not stop.is_set():
            program.step()

    runs = [meanwhile(run, program) for program in programs]
    deadline = time.monotonic() + seconds
    try:
        while not all(run.done() for run in runs):
            if time.monotonic() > deadline or any(run.done() for run in runs):
                stop.set()
            else:
                cluster.strike(faults)
            time.sleep(cluster.rng.uniform(0.3, 1))
            if any(time.monotonic() - program.step_began > HANG for program in programs):
                faulthandler.dump_traceback()
                print(f"a step has hung for {HANG:g} s", file=sys.stderr, flush=True)
                os._exit(1)  # its thread would keep this process from ending
    finally:
        stop.set()
    for run in runs:
        run.result()


def check_recovered(session, tasks):
    def is_whole():
        with contextlib.suppress(WorkerLostError):
            x = fh.asarray([1, 2], device=tasks[-1])
            for task in tasks:
                x = x.to_device(task) + 1
            return x.numpy().tolist() == [1 + WORKERS, 2 + WORKERS]

    def held():
        gc.collect()
        return sum(session.stats(task).live_bytes for task in tasks)

    wait_until(is_whole, HANG)
    wait_until(lambda: not held(), HANG, explain=lambda: f"{held()} bytes leaked")
    with contextlib.suppress(WorkerLostError):
        session.sync()


def choose_network(use_relays):
    if not use_relays:
        try:
            return Namespaces()
        except OSError as error:
            print(f"no network namespaces: {error}")
    return Loopback()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--relays", action="store_true", help="use no namespaces, even as root")
    options = parser.parse_args()
    network = choose_network(options.relays)
    print(f"seed {options.seed}, {options.seconds:g} s, {network.description}", flush=True)

    with contextlib.ExitStack() as cleanup:
        cluster = Cluster(network, random.Random(options.seed), cleanup)
        address = cluster.coordinator.address
        session = cleanup.enter_context(
            fh.connect(address, token=TOKEN, keep_alive_secs=LEASE, recover=False)
        )
        tasks = [full_name(task) for task in range(WORKERS)]
        programs = [Program(session, tasks, options.seed + index) for index in range(PROGRAMS)]

        harmless = [cluster.cut] * 8 + [cluster.kill_coordinator]
        endure(cluster, programs, harmless, options.seconds / 4)
        assert not any(program.counts["losses"] for program in programs), "a cut was noticed"
        harmful = [cluster.partition, cluster.freeze, cluster.kill] * 3
        endure(cluster, programs, harmless + harmful, options.seconds * 3 / 4)

        counts = sum((program.counts for program in programs), collections.Counter())
        longest = max(program.longest for program in programs)
        programs.clear()
        check_recovered(session, tasks)
    assert counts["reads"], "nothing was checked"
    print("faults:", ", ".join(f"{count} {name}" for name, count in cluster.faults.items()))
    print(
        f"{counts['steps']} steps, the slowest {longest:.1f} s; {counts['reads']} reads equalled "
        f"NumPy's, {counts['losses']} steps raised WorkerLostError, and none hung"
    )


if __name__ == "__main__":
    main()
