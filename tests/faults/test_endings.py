"""A program that ends well has done what it was told, and one that is interrupted just ends."""

import signal
import textwrap
import time
import uuid

import numpy as np
import pytest

import farhand as fh
from farhand.errors import DeadlineExceededError, WorkerLostError
from tests.faults.rig import meanwhile
from tests.marks import slow
from tests.support import W0, W1, wait_until


@pytest.fixture
def total(shared):
    shared.connect()
    total = fh.Variable(0.0, shared_name=uuid.uuid4().hex, device=W0)
    yield total
    total.delete()


def start(rig, total, gate, work, ending):
    """Starts a script with `work()`, whose `held()` is a 1 that waits for the gate."""
    source = f"""
def held(x=None):
    x = fh.ones((), device=W0) if x is None else x
    return fh.apply_op("gate", x, folder={str(gate.folder)!r})
def work():
    total = fh.Variable(0.0, shared_name={total.shared_name!r}, device=W0)
{textwrap.indent(work, "    ")}
    print(flush=True)
{ending}
"""
    return rig.script(source)


UPDATES = "for _ in range(8): total.assign_add(held())"
TRACED = "add = fh.function(lambda x: [total.assign_add(x), x][1])\nfor _ in range(8): add(held())"
STEPS = "sgd = fh.optim.SGD(1.0)\nfor _ in range(8): sgd.apply([-held()], [total])"
CALLS = """def add(x): total.assign_add(held(x))
scheduler = fh.Scheduler()
for _ in range(8): scheduler.submit(add, np.float64(1))"""
WORK = {"updates": UPDATES, "traced": TRACED, "steps": STEPS, "calls": CALLS}

ENDINGS = {
    "last line": "connect(); work()",
    "close": "session = connect(); work(); session.close()",
    "block": "with connect(): work()",
    "exit in a block": "with connect(): work(); sys.exit(0)",
    "caught error": "try:\n    with connect(): work(); 1 / 0\nexcept ArithmeticError: pass",
    "exit handler": "import atexit; atexit.register(lambda: (connect(), work()))",
    "forked child": "import multiprocessing\n"
    "child = multiprocessing.get_context('fork').Process(target=lambda: (connect(), work()))\n"
    "child.start(); child.join(); sys.exit(child.exitcode)",
}
QUICK = [("updates", "last line"), ("calls", "exit in a block")]


@pytest.mark.parametrize(
    ("work", "ending"),
    [
        pytest.param(work, ending, marks=[] if (work, ending) in QUICK else pytest.mark.slow)
        for work in WORK
        for ending in ENDINGS
        if (work == "updates" or ending == "last line") or (work, ending) in QUICK
    ],
)
def test_lasting_work_is_finished(shared, total, gate, work, ending):
    client = start(shared, total, gate, WORK[work], ENDINGS[ending])
    client.stdout.readline()
    gate.wait_until_reached()
    time.sleep(2.5 if ending == "last line" else 0.3)  # longer than other work would get
    assert client.poll() is None
    gate.open()
    assert client.communicate(timeout=20) == ("", "")
    assert (client.returncode, float(total)) == (0, 8)


@pytest.mark.slow
def test_work_after_the_last_update_is_not_waited_for(shared, total, gate):
    client = start(shared, total, gate, "total.assign_add(1); held()", ENDINGS["last line"])
    assert client.communicate(timeout=20) == ("\n", "")
    assert (client.returncode, float(total)) == (0, 1)


@pytest.mark.parametrize("when", ["in the program", slow("in a block"), slow("during the wait")])
def test_ctrl_c_drops_lasting_work(shared, total, gate, when):
    # One long wait would miss a signal that came just before it, or that another thread caught.
    idle = "import time; print(flush=True); [time.sleep(0.01) for _ in iter(int, 1)]"
    tell = (
        "import atexit; atexit.register(sys.setprofile, lambda frame, *_: "
        "frame.f_code.co_name == 'wait_for' and [sys.setprofile(None), print(flush=True)])"
    )
    ending = {
        "in the program": f"connect(); work(); {idle}",
        "in a block": f"with connect(): work(); {idle}",
        "during the wait": f"connect(); work(); {tell}",
    }
    client = start(shared, total, gate, UPDATES, ending[when])
    client.stdout.readline()
    client.stdout.readline()  # past the finalizers of `work`, in which Python would swallow it
    client.send_signal(signal.SIGINT)
    assert client.wait(20) != 0
    assert float(total) == 0


FAILURES = {
    "update": "total.assign_add(fh.ones(3, device=W0)[fh.asarray([7])][0])",
    "call": "fh.Scheduler().submit(lambda x: x[fh.asarray([7])], np.ones(3))",
}


@pytest.mark.parametrize(
    ("failure", "ending"),
    [
        ("update", "last line"),
        *[pytest.param("update", e, marks=pytest.mark.slow) for e in ("block", "forked child")],
        *[pytest.param(f, "exit in a block", marks=pytest.mark.slow) for f in FAILURES],
        pytest.param("call", "last line", marks=pytest.mark.slow),
    ],
)
def test_an_unread_failure_shows_in_the_exit_status(shared, total, gate, tmp_path, failure, ending):
    unclosed = f"log = open({str(tmp_path / 'log')!r}, 'w')\n"
    last_words = "import atexit; atexit.register(log.write, 'kept')\n"
    client = start(shared, total, gate, FAILURES[failure], unclosed + last_words + ENDINGS[ending])
    assert "out of bounds" in client.communicate(timeout=20)[1]
    assert client.returncode != 0
    assert (tmp_path / "log").read_text() == "kept"


def test_closing_raises_the_errors_of_only_those_calls_that_nobody_looked_at(shared):
    def run(look):
        with shared.connect():
            total = fh.Variable(0.0, device=W0)

            def fail(x):
                total.assign_add(x[fh.asarray([7])][0])

            scheduler = fh.Scheduler()
            look(scheduler, [scheduler.submit(fail, np.ones(3)) for _ in range(4)])

    def join(scheduler, futures):
        with pytest.raises(IndexError):
            scheduler.join()

    run(join)
    run(lambda scheduler, futures: [future.exception() for future in futures])
    with pytest.raises(IndexError, match="also failed: 2"):
        run(lambda scheduler, futures: futures[0].exception())


@pytest.mark.final_losses
def test_closing_does_not_mind_the_loss_of_idle_workers(rig):
    workers = rig.start(2)
    with rig.connect():
        fh.fetch([fh.ones(2, device=task) for task in (W0, W1)])
        second = fh.find_device(W1)._link
        wait_until(lambda: not second.batches.has_work)
        workers[1].freeze()
        workers[0].kill()
        wait_until(lambda: second.batches.after(0))
        workers[1].kill()
        wait_until(lambda: second.failure)


@pytest.mark.parametrize("how", ["put", "increment", "barrier"])
def test_a_key_or_barrier_comes_after_earlier_updates(shared, total, gate, how):
    name = total.shared_name
    agent = shared.connect(task=f"/job:w{name}/task:0").manager.coordination_agent
    tell = {
        "put": lambda **options: agent.put(name, 1, **options),
        "increment": lambda **options: agent.increment(name, **options),
        "barrier": lambda **options: agent.barrier(name, tasks=[agent.task], **options),
    }[how]
    one = fh.ones((), device=W0)
    fh.Variable(0.0, shared_name=name, device=W0).assign(gate(one))
    with pytest.raises(DeadlineExceededError, match="yet to apply"):
        tell(timeout=0.05)
    assert agent.try_get(name) is None
    told = meanwhile(tell)
    gate.open()
    told.result(20)
    assert float(total) == 1


def test_a_key_waits_for_no_other_work(shared, total, gate):
    agent = shared.connect().manager.coordination_agent
    fh.Variable(0.0, shared_name=total.shared_name, device=W0).assign(1)
    gate(fh.ones((), device=W0))
    agent.put(total.shared_name, 1, timeout=20)
    assert float(total) == 1


@pytest.mark.final_losses
@pytest.mark.parametrize("is_back", [False, True])
def test_a_key_is_not_put_after_an_update_that_was_lost(rig, gate, is_back):
    (worker,) = rig.start(1, coordinator=True)
    agent = rig.connect().manager.coordination_agent
    fh.Variable(0.0, shared_name="total", device=W0).assign(gate(fh.ones((), device=W0)))
    worker.kill()
    if is_back:
        worker.restart()
        assert fh.ones(1, device=W0).tolist() == [1]
    with pytest.raises(WorkerLostError):
        agent.put("done", 1)
    assert agent.try_get("done") is None
    agent.put("gave up", 1)


def test_a_key_is_not_put_after_an_update_that_failed(shared, total):
    agent = shared.connect().manager.coordination_agent
    same = fh.Variable(0.0, shared_name=total.shared_name, device=W0)
    same.assign(fh.ones(3, device=W0)[fh.asarray([7])][0])
    with pytest.raises(IndexError):
        agent.put(total.shared_name, 1)
    assert agent.try_get(total.shared_name) is None


def test_a_cluster_that_closes_first_lets_its_session_finish():
    with fh.LocalCluster(1) as cluster:
        session = fh.connect(cluster)
        scheduler = fh.Scheduler()
        futures = [scheduler.submit(fh.sum, np.full(2, i)) for i in range(20)]
    session.close()
    assert [future.result(0) for future in futures] == list(range(0, 40, 2))
