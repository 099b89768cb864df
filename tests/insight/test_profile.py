"""`fh.profile`."""

import collections
import concurrent.futures
import inspect
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import farhand as fh
from farhand._remote.connections import linking
from farhand_core.timeline import MAX_SPANS, timing
from tests.insight import plugin
from tests.insight.support import ANY_PORT, MARKUP, WORKER_0, WORKER_1
from tests.support import W0, W1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


@pytest.fixture
def session(watched):
    with fh.connect(watched) as session:
        yield session


def nap(x, seconds):
    return fh.apply_op("nap", x, seconds=seconds)


def line_above():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno - 1}"


def slices(path):
    """Returns lists of a trace's slices, by process, category and name."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    found = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            found[names[event["pid"]], event["cat"], event["name"]].append(event)
    return dict(found)


def end(event):
    return event["ts"] + event["dur"]


def calls(profile):
    return {(cost.name, cost.task): cost.calls for cost in profile.ops}


def test_the_timeline_has_ops_transfers_waits_and_lines(session, path):
    with fh.profile(path):
        x = fh.asarray(np.ones((300, 300)), device=W0)
        y = fh.tanh(x)
        line = line_above()
        y.to_device(W1).numpy()
        fh.arange(3)
    found = slices(path)
    (issued,), (ran,) = found["client", "issue", "tanh"], found[WORKER_0, "op", "tanh"]
    assert ran["args"] == issued["args"] == {"line": line, "detail": "float64[300, 300]"}
    assert (issued["bind_id"], issued["flow_out"], ran["flow_in"]) == (ran["bind_id"], True, True)
    (source,) = found["client", "line", os.path.basename(line)]
    assert source["args"]["detail"] == "y = fh.tanh(x)"
    assert source["ts"] <= issued["ts"] and end(issued) <= end(source)
    assert "703.1 KiB to" in found["client", "transfer", "upload"][0]["args"]["detail"]
    assert f"703.1 KiB from {WORKER_1}" in found["client", "wait", "read"][0]["args"]["detail"]
    assert (WORKER_1, "transfer", f"copy from {WORKER_0}") in found
    assert ("client", "op", "arange") in found


def test_the_tables_name_the_costliest_op_and_the_line_that_blocked(session):
    x = fh.ones(4, device=W0)
    with fh.profile() as profile:
        for _ in range(3):
            y = fh.apply_op("nap", x + 1, seconds=0.2)
            costly = line_above()
            y.numpy()
            blocking = line_above()
    op, wait = profile.ops[0], profile.waits[0]
    assert (op.name, op.task, op.line, op.calls) == ("nap", WORKER_0, costly, 3)
    assert (wait.name, wait.line, wait.calls) == ("read", blocking, 3)
    assert 0.6 <= op.seconds <= profile.seconds
    for text in (str(profile), profile._repr_html_()):
        assert "nap" in text.partition("Lines that blocked")[0]
        assert "y.numpy()" in text.partition("Lines that blocked")[2]


def test_a_worker_with_another_clock_lands_on_the_same_timeline(path, tmp_path, start):
    (tmp_path / "skew.py").write_text(
        f"import time, {plugin.__name__}\n"
        "from farhand_core import timeline\n"
        "from farhand_server.execution import timing\n"
        "timing.clock = timeline.clock = lambda: int(time.perf_counter_ns() * 1.5) + 10**15\n"
    )
    root = os.path.dirname(os.path.dirname(os.path.dirname(plugin.__file__)))
    address = start("worker", "--listen", ANY_PORT, "--plugin", "skew", PYTHONPATH=root).ready()
    with fh.connect({"worker": [address]}), fh.profile(path):
        for _ in range(3):
            nap(fh.ones(1, device=W0), 0.3).numpy()
    found = slices(path)
    issues, naps = found["client", "issue", "nap"], found[WORKER_0, "op", "nap"]
    slack = 50_000  # microseconds: half of a round trip, on a machine that may be overloaded
    for issued, ran, read in zip(issues, naps, found["client", "wait", "read"], strict=True):
        assert issued["ts"] - slack <= ran["ts"] <= end(ran) <= end(read) + slack


def test_only_the_blocks_work_is_in_it(session):
    x = fh.ones(4, device=W0)
    nap(x, 0.2)
    for _ in range(2):
        with fh.profile() as profile:
            x * 2
        x - 1
        assert calls(profile) == {("multiply", WORKER_0): 1}


def test_it_follows_a_session_that_opens_and_closes_within_it(watched):
    with fh.profile() as profile, fh.connect(watched):
        fh.ones(4, device=W1) * 2
    assert calls(profile)["multiply", WORKER_1] == 1


def test_it_covers_threads_functions_collectives_and_derivatives(session, path):
    def double(x):
        return x * 2

    parts = [fh.ones(4, device=task) for task in (W0, W1)]
    with fh.profile(path) as profile, concurrent.futures.ThreadPoolExecutor(1, "side") as thread:
        thread.submit(lambda: fh.exp(parts[1]).numpy()).result()
        assert fh.collectives.all_reduce(parts)[0].numpy().tolist() == [2] * 4
        assert fh.function(double)(parts[0]).numpy().tolist() == [2] * 4
        assert fh.grad(lambda x: fh.sum(x * x))(parts[0]).numpy().tolist() == [2] * 4
    ran = calls(profile)
    assert {("exp", WORKER_1), ("all_reduce", WORKER_0), ("all_reduce", WORKER_1)} <= ran.keys()
    assert any("double" in name for name, _ in ran)
    assert '"side_0"' in path.read_text()


def test_a_scheduled_call_is_charged_to_the_line_that_submitted_it(session):
    def double(x):
        return x * 2

    with fh.profile() as profile, fh.Scheduler() as scheduler:
        scheduler.submit(double, np.ones(3))
        line = line_above()
    assert {cost.line for cost in profile.ops if "double" in cost.name} == {line}
    assert {cost.line for cost in profile.waits if cost.name == "read"} == {line}


def test_a_block_that_raises_still_leaves_its_trace(session, path):
    with pytest.raises(ValueError, match="<img") as raised, fh.profile(path) as profile:
        fh.apply_op("complain", fh.ones(1, device=W0), text=MARKUP).numpy()
    assert f"called at {__file__}" in str(raised.value)
    assert slices(path)[WORKER_0, "op", "complain"][0]["args"]["detail"] == "failed"
    assert "<img" not in profile._repr_html_()


@pytest.mark.slow
def test_an_interrupted_block_does_not_wait_for_a_slow_worker(session):
    with pytest.raises(KeyboardInterrupt), fh.profile() as profile:
        nap(fh.ones(1, device=W0), 6)
        raise KeyboardInterrupt
    assert f"{WORKER_0} was still at work" in str(profile)
    with fh.profile() as profile:
        fh.ones(1, device=W0)
    assert calls(profile) == {("full", WORKER_0): 1}


@pytest.mark.final_losses
@pytest.mark.filterwarnings("error")
def test_a_lost_worker_is_named_and_the_rest_is_kept():
    with fh.LocalCluster(2) as cluster, fh.connect(cluster), fh.profile() as profile:
        kept, lost = fh.ones(4, device=W0), fh.ones(4, device=W1)
        cluster.restart(W1)
        with pytest.raises(fh.errors.WorkerLostError):
            lost.numpy()
        kept.numpy()
    assert calls(profile) == {("full", WORKER_0): 1}
    assert f"{WORKER_1} was lost" in str(profile)


@pytest.mark.slow
def test_a_long_run_has_a_bounded_timeline_and_whole_totals(session, path):
    y = x = fh.ones(1, device=W0)
    with fh.profile(path) as profile:
        for _ in range(MAX_SPANS + 1000):
            y = y + x
    assert calls(profile) == {("add", WORKER_0): MAX_SPANS + 1000}
    assert len(slices(path)[WORKER_0, "op", "add"]) == MAX_SPANS
    assert "The tables count all" in str(profile)


def test_mistakes_are_refused_before_the_block_runs(tmp_path):
    with pytest.raises(OSError, match="can't write"), fh.profile(tmp_path / "absent" / "t.json"):
        pytest.fail("the block ran")
    with fh.profile() as outer:
        with pytest.raises(fh.errors.FailedPreconditionError, match="already"), fh.profile():
            pytest.fail("the block ran")
        fh.arange(3)
    assert [cost.name for cost in outer.ops] == ["arange"]


def test_each_kind_of_wait_is_charged_to_the_users_line(watched):
    with fh.profile() as profile, fh.connect(watched, synchronous=True) as session:
        agent = session.manager.coordination_agent
        fh.nonzero(fh.ones(2, device=W0))
        session.sync()
        session.stats(W0)
        agent.put("profiled", 1, overwrite=True)
        agent.get("profiled")
        agent.wait_for_all_tasks([WORKER_0])
    names = {wait.name for wait in profile.waits}
    assert names >= {"result", "sync", "stats", "key", "all tasks", "close"}
    assert all(wait.line.startswith(__file__) for wait in profile.waits)


def test_nothing_of_it_is_left_on_the_path_of_an_op():
    with pytest.raises(ZeroDivisionError), fh.profile():
        assert timing.observer and linking.observer
        raise ZeroDivisionError
    assert timing.observer is linking.observer is None


def test_nothing_is_imported_before_it_is_needed():
    unwanted = {
        "farhand._profiling.recording",
        "farhand._tensor.html",
        "http.server",
        "prometheus_client",
    }
    modules = "farhand, farhand_server.daemon, farhand_coordination.daemon"
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert "farhand_server.daemon" in loaded
    assert not unwanted & set(loaded.split())


@pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])
@pytest.mark.parametrize("place", [W0, "/job:localhost"])
def test_a_backward_op_is_charged_to_its_forward_line(session, wrap, place):
    lines = []

    def loss(x):
        y = fh.tanh(x)
        lines.append(line_above())
        return fh.sum(y)

    x, step = fh.ones(4, device=place), wrap(fh.grad(loss))
    with fh.profile() as profile:
        step(x)
    assert {cost.line for cost in profile.ops if cost.name.startswith("tanh")} == set(lines)
    assert {"tanh", "tanh_slope"} <= {cost.name for cost in profile.ops}


def test_the_peak_is_that_of_the_block(session):
    fh.ones(1 << 21, device=W0).handle.wait()
    with fh.profile() as profile:
        fh.arange(1 << 18, device=W0).handle.wait()
        line = line_above()
    assert 2 << 20 <= profile.peak_bytes[WORKER_0] < 16 << 20
    assert "Peak memory" in repr(profile) and os.path.basename(line) in repr(profile)


def test_the_line_is_the_users_and_not_a_librarys(session):
    x = fh.ones(4, device=W0)
    with fh.profile() as profile:
        collections.Counter(a=x).update(a=x)
        line = line_above()
    assert [cost.line for cost in profile.ops if cost.name == "add"] == [line]
