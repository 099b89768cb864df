"""What the dashboard's server tells, and to whom. test_page.py looks at it in a browser."""

import concurrent.futures
import inspect
import os
import re
import signal
import socket
import subprocess

import numpy as np
import psutil
import pytest

import farhand as fh
from farhand._cli.up import _beside
from farhand_coordination.dashboard import rows
from farhand_coordination.dashboard.watch import Source, Watch
from farhand_core.net import auth
from farhand_protos.v1.coordination_pb2 import TaskEvent
from tests.commands import error_of, run
from tests.faults import plugin as faults
from tests.insight.support import (
    ANY_PORT,
    SHELL_PRELUDE,
    WORKER_0,
    WORKER_1,
    base_url,
    get,
    rows_of,
    shown,
    states,
)
from tests.pages import ROOT, blocks
from tests.support import W0, W1, free_port, make_certificates


def test_the_state_is_behind_the_token(watched):
    url, key = watched.dashboard_url.split("#key=")
    for wrong in (None, "wrong", key[:-1], watched.token + "x", "é"):
        status, headers, text = get(url + "state", wrong)
        assert (status, headers["WWW-Authenticate"], text) == (401, "Bearer", auth.REFUSAL)
    assert get(f"{url}state?token={watched.token}")[0] == 401
    assert [get(url + "state", right)[0] for right in (key, watched.token)] == [200, 200]


def test_the_key_in_the_link_opens_nothing_else(watched):
    key = watched.dashboard_url.partition("#key=")[2]
    assert watched.token not in watched.dashboard_url
    for target in (watched.address, watched.spec):
        with pytest.raises(fh.errors.AuthenticationError):
            fh.connect(target, token=key)


def test_the_manuals_command_prints_the_key(watched):
    (command,) = blocks(ROOT / "docs" / "dashboard.md", "sh")
    command, variables = (
        f"{SHELL_PRELUDE}\n{command}",
        os.environ | {"FARHAND_TOKEN": watched.token},
    )
    key = subprocess.check_output(command, shell=True, env=variables, text=True, timeout=60)
    assert watched.dashboard_url.endswith(f"#key={key.strip()}")


def test_it_serves_its_own_files_and_nothing_more(watched):
    url = base_url(watched)
    _, headers, page = get(url)
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assets = set(re.findall(r'(?:src|href)="([^"]*)"', page))
    assert assets == {"dashboard.css", "dashboard.js", "icon.svg"}
    assert all(get(url + asset)[0] == 200 for asset in assets)
    assert get(url + "../monitor.py", watched.token)[0] == 404
    assert get(url + "state", watched.token, method="POST")[0] == 501


def test_it_shows_memory_sessions_and_the_largest_tensors(watched):
    columns = "tasks", "shape", "bytes", "variable", "name"
    expected = [
        ([WORKER_0], [1024, 1024], 8 << 20, False, ""),
        ([WORKER_1], [500_000], 4_000_000, True, ""),
        ([WORKER_1], [1000], 8000, True, "weights"),
        ([WORKER_1], [1000], 1000, False, ""),
    ]
    with fh.connect(watched) as session:
        held = [fh.ones((1024, 1024), device=W0), fh.ones(1000, dtype=fh.int8, device=W1)]
        with fh.device(W1):
            held.append(fh.Variable(fh.zeros(500_000)))
            held.append(fh.Variable(fh.zeros(1000), shared_name="weights"))
        session.sync()
        # A census may date from any moment above, so only the whole table tells that it is recent.
        state = shown(watched, lambda s: rows_of(s, "tensors", *columns) == expected and s)
        held.pop().delete()
    assert state["tasks"][0]["devices"] == [{"name": "CPU:0", "used": 8 << 20, "limit": 64 << 20}]
    (client,) = state["sessions"]
    assert f"[{os.getpid()}] on {socket.gethostname()}" in client["client"]
    assert sorted(client["tasks"]) == [WORKER_0, WORKER_1]
    assert client["bytes"] == (8 << 20) + 4_000_000 + 1000
    shown(watched, lambda state: not state["sessions"] and not state["tensors"])


def test_it_plots_ops_and_bytes(watched):
    with fh.connect(watched):

        def work(state):
            (fh.asarray(np.ones(1 << 17), device=W0) + 1).numpy()
            latest = state["history"][-1]
            return latest["ops"] > 0 and min(latest["sent"], latest["received"]) > 1 << 18

        assert shown(watched, work)


def test_views_count_once_and_a_sharded_tensor_is_one_row(watched):
    columns = "bytes", "shape", "whole", "tiles", "view", "tasks"
    with fh.connect(watched) as session:
        with fh.Mesh(session.devices()):
            sharded = fh.ones((1024, 512))
        whole, parent = fh.ones((512, 512), device=W0), fh.ones(100_000, device=W1)
        views = [fh.apply_op("alias", x, count=10) for x in (whole, whole, parent)]
        del parent
        session.sync()
        expected = [
            (4 << 20, [512, 512], [1024, 512], 2, False, [WORKER_0, WORKER_1]),
            (2 << 20, [512, 512], None, 1, False, [WORKER_0]),
            (800_000, [10], None, 1, True, [WORKER_1]),
        ]
        state = shown(watched, lambda s: rows_of(s, "tensors", *columns) == expected and s)
        assert rows_of(state, "sessions", "bytes") == [((6 << 20) + 800_000,)]

        session.publish("table", sharded)
        published = [("table", 4 << 20, [WORKER_0, WORKER_1])]
        shown(watched, lambda s: rows_of(s, "published", "name", "bytes", "tasks") == published)
        shown(watched, lambda s: rows_of(s, "tensors", *columns) == expected[1:])
        session.unpublish("table")
        del views


def test_it_shows_traffic_between_workers_and_spilled_bytes(watched):
    with fh.connect(watched):
        held = [fh.full(3 << 20, float(number), device=W0) for number in range(3)]

        def work(state):
            (held[0][: 1 << 17] + 1).to_device(W1).handle.wait()
            first = state["tasks"][0]
            return first.get("spilled", 0) >= 8 << 20 and first["rates"]["to_peers"] > 0

        assert shown(watched, work)


def test_traffic_is_counted_for_each_pair_whichever_way_it_goes():
    with fh.LocalCluster(2, dashboard_port=0) as cluster, fh.connect(cluster) as session:
        for size in (10, 1 << 17):  # in a parcel or a note, and then read from the sender
            fh.ones(size, device=W0).to_device(W1).handle.wait()
            fh.fetch(fh.collectives.all_reduce([fh.ones(size, device=x) for x in (W0, W1)]))
        back = 80 + (1 << 20)
        assert [session.stats(x).bytes_to_peers for x in (W0, W1)] == [2 * back, back]
        expected = {(WORKER_0, WORKER_1, 2 * back), (WORKER_1, WORKER_0, back)}
        shown(
            cluster, lambda x: set(rows_of(x, "traffic", "source", "target", "bytes")) == expected
        )


def test_the_traffic_of_a_crowd_is_ten_rows_with_the_busiest_first():
    watches = {}
    for target in range(200):
        watch = watches[f"w{target}"] = Watch(None, None)
        watch.sources = [Source(0, 1000 * target + n, f"w{n}") for n in range(10)]
    watches["w3"].sources[0] = Source(5.0, 5, "w4")
    first, second, *rest = rows.traffic(watches)
    assert first == {"rate": 5, "bytes": 5, "source": "w4", "target": "w3"}
    assert (second["source"], second["target"], len(rest)) == ("w9", "w199", 8)


def test_errors_have_a_row_for_each_line_and_message(watched):
    with fh.connect(watched):
        x = fh.ones(1, device=W1)
        line = inspect.currentframe().f_lineno + 4
        for step in range(50):
            texts = "no good", f"nor is step {step}"
            with pytest.raises(ValueError):
                (fh.apply_op("complain", x, text=texts[step % 2]) + 1).numpy()
            with pytest.raises(ValueError):
                fh.apply_op("complain", x, text="no good").numpy()
    expected = [(line + 2, 50, "no good"), (line, 25, "nor is step 49"), (line, 25, "no good")]

    def has_all(state):
        found = rows_of(state, "errors", "line", "count")
        return found == [(f"{__file__}:{at}", count) for at, count, _ in expected] and state

    for error, (*_, text) in zip(shown(watched, has_all)["errors"], expected, strict=True):
        assert (error["tasks"], error["op"]) == ([WORKER_1], "complain")
        assert text in error["message"]


def test_events_that_come_together_share_a_row():
    times = {"a": 100, "b": 101, "c": 200}
    lost = [TaskEvent(task=x, kind="LOST", time=time, count=1) for x, time in times.items()]
    found = rows.events([*lost, TaskEvent(task="a", kind="LEFT", time=102, count=2)], [], 0)
    assert [(x["kind"], x["tasks"], x["time"], x["count"]) for x in found] == [
        ("lost", ["c"], 200, 1),
        ("left", ["a"], 102, 2),
        ("lost", ["b", "a"], 101, 1),
    ]


def test_it_shows_whom_a_barrier_waits_for(watched):
    with (
        fh.connect(watched, task="/job:client/task:0") as first,
        fh.connect(watched, task="/job:client/task:1") as second,
        concurrent.futures.ThreadPoolExecutor(1) as thread,
    ):
        waiting = thread.submit(first.manager.coordination_agent.barrier, "epoch", timeout=60)
        (barrier,) = shown(watched, lambda state: state["barriers"])
        second.manager.coordination_agent.barrier("epoch")
        waiting.result()
    assert barrier["description"] == "the barrier 'epoch'"
    assert (barrier["arrived"], barrier["awaited"]) == (1, ["/job:client/replica:0/task:1"])
    shown(watched, lambda state: not state["barriers"])


@pytest.mark.final_losses
@pytest.mark.slow
def test_it_tells_busy_from_frozen_and_follows_a_restart():
    settings = {"heartbeat_timeout": 3, "plugins": [faults.__name__]}
    with fh.LocalCluster(1, dashboard_port=0, **settings) as cluster:

        def until(*wanted):
            return shown(cluster, lambda s: states(s)[WORKER_0] in wanted and s)

        with fh.connect(cluster):
            result = fh.apply_op("hog", fh.ones(1, device=W0), seconds=6)
            until("busy")
            result.numpy()
        until("alive")
        os.kill(cluster.pid(W0), signal.SIGSTOP)
        assert until("lost")["events"][0]["kind"] == "lost"
        cluster.restart(W0)
        assert shown(cluster, lambda state: state["tasks"][0].get("devices"))


def test_it_uses_the_clusters_tls(tmp_path):
    files = make_certificates(tmp_path)
    tls = fh.TLS(ca=files.ca, cert=files.cert, key=files.key)
    with fh.LocalCluster(1, dashboard_port=0, tls=tls) as cluster:
        assert cluster.dashboard_url.startswith("https://")
        with pytest.raises(OSError):
            get(base_url(cluster).replace("https", "http"))
        assert shown(cluster, lambda state: state["tasks"][0].get("devices"), ca=files.ca)


def test_up_prints_a_link_that_works(start):
    up = start("up", "--workers", 1, "--port", 0)
    url, key = up.wait_to_print(r"Watch: +(\S+)#key=(\w+)\n").groups()
    assert WORKER_0 in get(url + "state", key)[2]
    up.process.terminate()
    assert up.process.wait(20) == 0


@pytest.mark.slow
@pytest.mark.fresh_processes
def test_up_keeps_its_link_and_restarts_its_coordinator_with_its_keys(start):
    port, links = next(filter(_beside, iter(free_port, None))), set()
    for _ in range(2):
        up = start("up", "--workers", 1, "--port", port)
        links.add(up.wait_to_print(r"Watch: +(\S+)\n")[1])
        with fh.connect(f"127.0.0.1:{port}") as session:
            session.manager.coordination_agent.put("step", "7")  # the last cluster's is gone
        children = psutil.Process(up.pid).children()
        next(x for x in children if "farhand_coordination" in x.cmdline()).kill()
        up.wait_to_print("the coordinator was killed by signal 9.*restarting")
        with fh.connect(f"127.0.0.1:{port}") as session:
            session.manager.coordination_agent.wait_for_all_tasks({"worker": 1})
            assert session.manager.coordination_agent.try_get("step") == "7"
        children = psutil.Process(up.pid).children()
        up.process.terminate()
        assert up.process.wait(20) == 0
        assert not any(child.is_running() for child in children)
    assert len(links) == 1


def test_up_takes_any_port_for_its_dashboard_if_the_usual_one_is_taken():
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        port = taken.getsockname()[1]
        assert _beside(port - 10) == _beside(0) == _beside(65535) == 0
    assert _beside(port - 10) == port


def test_an_open_address_needs_a_token():
    result = run("coordinator", "--listen", ANY_PORT, "--dashboard", "0.0.0.0:0")
    assert "other machines can reach 0.0.0.0:0, so it needs a token" in error_of(result)


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(fh.errors.UnavailableError, match=f"dashboard on 127.0.0.1:{port}"):
            fh.LocalCluster(0, dashboard_port=port)
