"""Prometheus metrics, and logs as JSON."""

import datetime
import json
import re

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import farhand as fh
from farhand_core.net import auth
from tests.commands import Background, error_of, run
from tests.insight.support import ANY_PORT, WORKER_0, get
from tests.pages import ROOT
from tests.support import W0

TOKEN = "open-sesame-for-the-tests"
FLAGS = ("--token", TOKEN, "--metrics", ANY_PORT)


class Daemon:
    def __init__(self, process):
        self.address = process.ready()
        self.url = process.wait_to_print(r"serving metrics at (\S+)")[1]

    def scrape(self):
        status, _, text = get(self.url, TOKEN)
        assert status == 200
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    with Background(tmp_path_factory.mktemp("logs")) as start:
        coordinator = Daemon(start("coordinator", "--listen", ANY_PORT, *FLAGS))
        flags = ("--coordinator", coordinator.address, "--memory-limit", "32MiB", *FLAGS)
        yield coordinator, Daemon(start("worker", *flags))


def test_metrics_are_behind_the_token(daemons):
    for daemon in daemons:
        offers = (None, "wrong", TOKEN, auth.view_key(TOKEN))
        assert [get(daemon.url, offer)[0] for offer in offers] == [401, 401, 200, 200]


@pytest.mark.parametrize("bulk", ["lane", "grpc"])
def test_a_workers_metrics_follow_its_work(daemons, monkeypatch, bulk):
    if bulk == "grpc":
        monkeypatch.setenv("FARHAND_BULK", bulk)
    coordinator, worker = daemons
    before = worker.scrape()
    with fh.connect(coordinator.address, token=TOKEN) as session:
        x = fh.asarray(np.ones(4 << 20, np.uint8), device=W0)
        (x[: 1 << 20] + 1).numpy()
        with pytest.raises(MemoryError):
            fh.ones(1 << 30, device=W0).numpy()
        session.publish("data", x)
        after = worker.scrape()
        session.unpublish("data")

    def rise(name, *labels):
        key = f"farhand_worker_{name}_total", *labels
        return after[key] - before.get(key, 0)

    assert rise("ops") == 2
    assert rise("errors", "OutOfMemoryError") == 1
    assert rise("received_bytes") == pytest.approx(4 << 20, rel=0.01)
    assert rise("sent_bytes") == pytest.approx(1 << 20, rel=0.01)
    assert rise("peer_bytes") == rise("recoveries") == 0
    assert after[("farhand_worker_published_bytes",)] == 4 << 20
    assert after["farhand_worker_memory_bytes", "CPU:0"] >= 4 << 20
    assert after["farhand_worker_memory_limit_bytes", "CPU:0"] == 32 << 20
    assert after["farhand_worker_info", WORKER_0] == after[("farhand_worker_sessions",)] == 1


def test_a_coordinators_metrics_follow_the_cluster(daemons):
    coordinator, _ = daemons
    with fh.connect(coordinator.address, token=TOKEN, task="/job:client/task:0") as session:
        session.manager.coordination_agent.put("key", "value")
        figures = coordinator.scrape()
    assert figures["farhand_coordinator_tasks", "alive"] == 2
    assert figures["farhand_coordinator_tasks", "lost"] == 0
    assert figures["farhand_coordinator_events_total", "replaced"] == 0
    assert figures[("farhand_coordinator_keys",)] == figures[("farhand_coordinator_leading",)] == 1


def test_the_manual_lists_every_metric(daemons):
    text = "".join(get(daemon.url, TOKEN)[2] for daemon in daemons)
    manual = (ROOT / "docs" / "dashboard.md").read_text()
    served = set(re.findall(r"# TYPE (farhand_\w+)", text))
    assert served == set(re.findall(r"`(farhand_(?:worker|coordinator)_\w+)", manual))
    pinned = (ROOT / "tests" / "api" / "public.txt").read_text()
    assert served == set(re.findall(r"^metric (\w+)", pinned, re.MULTILINE))


def test_a_missing_library_is_named(tmp_path):
    (tmp_path / "prometheus_client.py").write_text("raise ImportError")
    result = run("worker", "--listen", ANY_PORT, *FLAGS, PYTHONPATH=str(tmp_path))
    assert "install Farhand's extra `metrics`" in error_of(result)


NOISY_PLUGIN = """
import logging, threading, warnings
warnings.warn("careful")
try:
    1 / 0
except ZeroDivisionError:
    logging.getLogger("mine").exception('two\\n"lines" \\x1b[0m')

def fail(*_):
    raise ValueError("bad\\n2026-01-05 forged \\x1b[0m")

thread = threading.Thread(target=fail, name="helper")
thread.start()
thread.join()
type("Doomed", (), {"__del__": fail})()
"""


@pytest.fixture
def noisy_log(start, tmp_path):
    def lines(format):
        (tmp_path / "noisy.py").write_text(NOISY_PLUGIN)
        worker = start("worker", "--listen", ANY_PORT, "--plugin", "noisy", "--log-format", format)
        worker.wait_to_print("is listening")
        worker.process.terminate()
        worker.process.wait(20)
        return worker.output.splitlines()

    return lines


def test_an_errors_text_cannot_forge_a_record_or_drive_a_terminal(noisy_log):
    lines = noisy_log("text")
    assert all(line.isprintable() for line in lines)
    assert [line for line in lines if "forged \\x1b" in line and "raise" not in line] == [
        "    2026-01-05 forged \\x1b[0m"
    ] * 2


def test_every_line_of_a_json_log_is_a_record(noisy_log):
    warning, error, crash, ignored, *_, last = records = list(map(json.loads, noisy_log("json")))
    assert crash["message"] == "the thread helper has crashed"
    assert all("ValueError: bad" in record["exception"] for record in (crash, ignored))
    assert warning["level"] == "warning" and "careful" in warning["message"]
    assert (error["logger"], error["message"]) == ("mine", 'two\n"lines" \x1b[0m')
    assert "ZeroDivisionError" in error["exception"]
    assert last["message"].endswith("has stopped")
    for record in records:
        assert record["daemon"] == WORKER_0
        assert datetime.datetime.fromisoformat(record["time"]).tzinfo == datetime.UTC


def test_a_failure_to_start_is_a_record_too():
    result = run("coordinator", "--listen", "nowhere", FARHAND_LOG_FORMAT="json")
    record = json.loads(result.stderr)
    assert (result.returncode, record["level"]) == (1, "error")
    assert "'nowhere' is not an address" in record["message"]
