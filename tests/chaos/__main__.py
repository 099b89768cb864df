"""Random programs under random faults.

With recovery, sharded programs must give the bits that they gave with no fault, and planned stops
must lose no update of a shared variable. Without it, each result must equal NumPy's or name a lost
worker. The run also fails if a step hangs, if a daemon dies by itself, if mere cuts cause an error,
or if the cluster is not whole and empty at the end.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import logging
import operator
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time

import farhand as fh
from farhand._remote.recovery import cuts
from farhand.errors import WorkerLostError
from tests.chaos.network import Loopback, Namespaces
from tests.chaos.programs import Program
from tests.chaos.sharded import Sharded
from tests.faults.rig import SHORT, TOKEN, full_name, launch, meanwhile
from tests.support import wait_until

WORKERS = 3
TASKS = [full_name(task) for task in range(WORKERS)]
PROGRAMS = 2
LEASE = 10.0
HANG = 60.0  # one step can meet a lost worker several times over, but not this often


class Cluster:
    """The daemons, with a method for each fault. Every fault is over when its method returns."""

    def __init__(self, network, rng, cleanup):
        self.rng = rng
        self.faults = collections.Counter()
        self.fresh = 0  # how many have struck since the last were made good
        shared = {"heartbeat_timeout": SHORT}
        self.coordinator = launch("farhand_coordination", shared | {"listen": f"{network.hub}:0"})
        cleanup.callback(self.coordinator.kill)
        shared |= {"coordinator": self.coordinator.wait().address, "threads": 1}
        self.workers = {}
        for task in range(WORKERS):
            host = network.add_host()
            own = {"task": task, "listen": f"{host.address}:0"}
            own["spill_dir"] = cleanup.enter_context(tempfile.TemporaryDirectory())
            own["advertise"] = host.relay and host.relay.address
            with host.entered():
                worker = self.workers[host] = launch("farhand_server", shared | own, host.relay)
            cleanup.callback(worker.kill)
            worker.wait()

    def strike(self, faults):
        fault = self.rng.choice(faults)
        host, worker = self.rng.choice(list(self.workers.items()))
        logging.info("FAULT: %s, task %d", fault.__name__, worker.settings["task"])
        self.fresh += 1
        fault(host, worker)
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
        self._restart(host, worker)

    def wreck(self, host, worker):
        """The worker's disk is lost with it."""
        worker.daemon.kill()
        for folder in os.scandir(worker.settings["spill_dir"]):
            shutil.rmtree(folder)
        self._restart(host, worker)

    def stop(self, host, worker):
        os.kill(worker.daemon.pid, signal.SIGTERM)
        wait_until(lambda: worker.daemon.status == 0, HANG)
        self._restart(host, worker)

    def kill_coordinator(self, host, worker):
        self.coordinator.kill()
        self.coordinator.restart()

    def _restart(self, host, worker):
        with host.entered():
            worker.restart(move=self.rng.random() < 0.5)

    def _linger(self):
        """Lets a fault last, for less than the timeout as often as for more."""
        time.sleep(self.rng.uniform(0, 2 * SHORT))


def endure(cluster, programs, faults, count, is_whole=lambda: True):
    """Runs the programs, each on a thread, while `count` faults strike one after another."""
    stop = threading.Event()

    def run(program):
        program.step_began = time.monotonic()
        while not stop.is_set():
            program.step()

    def wait(is_over):
        while not is_over():
            if any(time.monotonic() - program.step_began > HANG for program in programs):
                faulthandler.dump_traceback()
                print(f"a step has hung for {HANG:g} s", file=sys.stderr, flush=True)
                os._exit(1)  # its thread would keep this process from ending
            time.sleep(0.02)

    def reads():
        return [program.counts["reads"] for program in programs]

    def settle():
        deadline = time.monotonic() + HANG
        wait(lambda: is_whole() or has_ended() or time.monotonic() > deadline)
        assert time.monotonic() < deadline, "the last fault has not been made good"
        before = reads()
        wait(lambda: all(map(operator.gt, reads(), before)) or has_ended())

    def has_ended():
        return any(run.done() for run in runs)

    runs = [meanwhile(run, program) for program in programs]
    try:
        for _ in range(count):
            if cluster.rng.random() < 0.75:  # the others strike during the recovery from the last
                settle()
                cluster.fresh = 0
            if not has_ended():
                time.sleep(cluster.rng.uniform(0, 0.1))
                cluster.strike(faults)
    finally:
        stop.set()
    wait(lambda: all(run.done() for run in runs))
    for run in runs:
        run.result()


def with_recovery(cluster, session, seed, faults):
    seeds = range(seed, seed + PROGRAMS + faults // 20)
    programs = [
        Sharded(TASKS, seeds[n::PROGRAMS], lambda: cluster.fresh > 1) for n in range(PROGRAMS)
    ]

    def is_whole():
        return not any(x.is_away or x.log.is_due or x.log.is_behind for x in session._links())

    for program, task in zip(programs, TASKS, strict=False):
        program.tally = fh.Variable(0, device=task, shared_name="tally")
    endure(cluster, programs, [cluster.stop] * 2 + [cluster.cut], faults // 4, is_whole)
    for program in programs:
        assert not program.counts["losses"], "a planned stop has lost something"
        assert int(program.tally) == program.counts["updates"]
        program.tally = program.tally.delete()
    harmful = [cluster.kill, cluster.kill, cluster.wreck, cluster.partition, cluster.freeze]
    others = [cluster.stop, cluster.stop, cluster.cut, cluster.kill_coordinator]
    endure(cluster, programs, 2 * harmful + others, faults - faults // 4, is_whole)
    return programs


def without_recovery(cluster, session, seed, faults):
    programs = [Program(session, TASKS, seed + index) for index in range(PROGRAMS)]
    harmless = [cluster.cut] * 8 + [cluster.kill_coordinator]
    endure(cluster, programs, harmless, faults // 2)
    assert not any(program.counts["losses"] for program in programs), "a cut was noticed"
    harmful = [cluster.partition, cluster.freeze, cluster.kill] * 3
    endure(cluster, programs, harmless + harmful, faults - faults // 2)
    return programs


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
    parser.add_argument("--faults", type=int, default=200, help="with recovery")
    parser.add_argument("--final", type=int, default=30, help="how many more without it")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--relays", action="store_true", help="use no namespaces, even as root")
    parser.add_argument("--verbose", action="store_true", help="tell of each fault and recovery")
    options = parser.parse_args()
    logging.basicConfig(
        level=logging.INFO if options.verbose else logging.ERROR, format="%(asctime)s %(message)s"
    )
    network = choose_network(options.relays)
    print(f"seed {options.seed}, {network.description}", flush=True)
    cuts.LOG_BYTES = 100_000  # so that faults often meet a cut

    with contextlib.ExitStack() as cleanup:
        cluster = Cluster(network, random.Random(options.seed), cleanup)
        for run, faults in (with_recovery, options.faults), (without_recovery, options.final):
            if faults:
                trial(cluster, run, options.seed, faults)


def trial(cluster, run, seed, faults):
    cluster.faults.clear()
    recover = run is with_recovery
    address, lease = cluster.coordinator.address, HANG if recover else LEASE
    with fh.connect(address, token=TOKEN, keep_alive_secs=lease, recover=recover) as session:
        programs = run(cluster, session, seed, faults)
        counts = sum((program.counts for program in programs), collections.Counter())
        longest = max(program.longest for program in programs)
        programs.clear()
        check_recovered(session, TASKS)
    assert counts["reads"], "nothing was checked"
    kinds = ", ".join(f"{count} {name}" for name, count in sorted(cluster.faults.items()))
    print(
        f"{run.__name__.replace('_', ' ')}: {kinds}\n  {counts['steps']} steps, the slowest "
        f"{longest:.1f} s; {counts['reads']} reads were right, {counts['losses']} steps raised "
        "WorkerLostError, and none hung",
        flush=True,
    )


if __name__ == "__main__":
    main()
