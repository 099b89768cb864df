"""The benchmarks' machinery and Farhand's side of them. No test here judges a speed."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import manual, report, schedule
from benchmarks.arrays import LARGE, name_of
from benchmarks.goals import goals
from benchmarks.peers import PEERS
from benchmarks.relay import relay
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS

USUAL = [name for name, w in WORKLOADS.items() if w.workers == 2 and name == w.work]


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


def cells(table, work):
    line = next(line for line in table.splitlines() if line.startswith(f"| {work}"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


@pytest.mark.slow
def test_farhand_runs_every_usual_workload(tmp_path):
    done = bench(*USUAL, "trip@20ms", "--quick", "--on", "farhand", "--output", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "log.txt").read_text()

    results = Results(tmp_path / "figures.json")
    assert all(results.figure(name) > 0 for name in USUAL)
    assert results.figure("trip@20ms") >= 20_000
    assert "numpy" in json.loads((tmp_path / "figures.json").read_text())["versions"]
    assert cells((tmp_path / "report.md").read_text(), "Chain (ops/s)")[0]
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")


@pytest.mark.slow
def test_a_mesh_gets_numpys_checksums(tmp_path):
    done = bench("array-*", "--quick", "--on", "mesh", "--output", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "log.txt").read_text()
    assert "Warning" not in (tmp_path / "log.txt").read_text()
    assert cells((tmp_path / "report.md").read_text(), "`svd`")[0]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_goal_has_a_figure(tmp_path):
    ours = [name for name, peer in PEERS.items() if not peer.needs_isolation]
    done = bench("--quick", "--on", *ours, "--output", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "log.txt").read_text()
    for goal in goals(Results(tmp_path / "figures.json")):
        assert goal.ours is not None, goal
        is_peers = goal.against.startswith(
            ("TensorFlow", "Dask", "gloo", "Ray", "DTensor", "JAX", "PyTorch")
        ) or goal.against in ("transformers", "xarray on Dask")
        assert goal.value is not None or is_peers, goal


def test_the_relay_delays_each_way_and_keeps_the_bytes():
    data = os.urandom(8 << 20)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        relay(f"127.0.0.1:{listener.getsockname()[1]}", 0.1) as address,
        socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as near,
        listener.accept()[0] as far,
    ):
        for sender, receiver in (near, far), (far, near):
            start = time.monotonic()
            sender.sendall(b"x")
            assert receiver.recv(1) == b"x"
            assert time.monotonic() - start >= 0.05

        near.sendall(data)  # with nobody reading yet, since any amount can be in flight
        near.shutdown(socket.SHUT_WR)
        with far.makefile("rb") as stream:
            assert stream.read() == data


def test_the_report_takes_medians_and_each_peers_best_mode(tmp_path):
    results = Results(tmp_path / "figures.json")
    for ours, asynchronous in (300, 10), (340, 9), (900, 20):
        results.add("chain", "farhand", {"default": ours})
        results.add("chain", "tensorflow", {"async": asynchronous, "sync": 5})
    results.add("trip", "farhand", {"default": 300})
    results.add("trip", "tensorflow", {"async": 900, "sync": 600})
    results.add("trip", "torch", "RuntimeError: no room")
    results.add("trip", "ray", schedule.TIMED_OUT)

    tables = report.tables(results)
    figures, verdicts = tables["ops and moves"], tables["goals for ops"]
    assert cells(figures, "Chain") == ["**340**", "10", "", ""]
    assert cells(figures, "Trip") == ["**300**", "600", "failed", "timed out"]
    assert cells(verdicts, "Chain") == ["", "TensorFlow", "34", "≥ 35", "**missed**"]
    assert cells(verdicts, "Trip") == ["", "TensorFlow", "0.5", "≤ 0.6", "met"]
    assert "RuntimeError: no room" in report.markdown(results)


def test_a_mesh_is_judged_by_its_worst_program(tmp_path):
    results = Results(tmp_path / "figures.json")
    for name in LARGE:
        results.add(name_of(name), "mesh", {"default": 2 if name == "sort" else 0.25})
        results.add(name_of(name), "dask-array", {"default": 1})
    verdicts = report.tables(results)["goals for array programs"]
    assert cells(verdicts, "Mesh of two: `sort`") == ["", "Dask", "0.5", "≥ 1", "**missed**"]
    assert cells(verdicts, "Mesh of two: the large")[2:] == ["3.25", "≥ 3.5", "**missed**"]


def test_every_table_has_one_place_in_the_manual_and_no_old_figure_stays(tmp_path):
    results = Results(tmp_path / "figures.json")
    results.add("trip", "farhand", {"default": 12_300})
    tables, pages = report.tables(results), "".join(p.read_text("utf-8") for p in manual.PAGES)
    assert sorted(manual.PLACE.findall(pages)) == sorted(tables)

    filled = manual.filled(pages, tables)
    assert cells(filled, "One op and its read")[1] == cells(filled, "Trip")[0] == "**12,300**"
    assert "| Chain (ops/s)" not in filled
    assert manual.PLACE.sub("", filled) == manual.PLACE.sub("", pages)


def test_a_rerun_replaces_only_its_own_figures(tmp_path):
    path = tmp_path / "figures.json"
    first = Results(path)
    first.add("chain", "farhand", {"default": 1})
    first.add("chain", "ray", {"default": 2})
    Results(path).add("chain", "farhand", {"default": 3})
    assert [Results(path).figure("chain", peer) for peer in ("farhand", "ray")] == [3, 2]


def test_systems_take_turns():
    turns = schedule.plan(["chain", "trip", "chain@10x"], ["farhand", "tensorflow"], rounds=2)
    assert [turn.peer for turn in turns] == ["farhand", "tensorflow"] * 3
    assert [turn.names for turn in turns] == [["chain", "trip"]] * 4 + [["chain@10x"]] * 2


def test_every_work_has_a_system_and_the_reverse():
    assert set().union(*(p.works for p in PEERS.values())) == {w.work for w in WORKLOADS.values()}


def test_a_failure_costs_only_its_own_cell(tmp_path):
    def take(timeout, seconds_left):
        turn = schedule.Turn("numpy", ["idle", "traced"])  # Local NumPy has no workers to be idle.
        deadline = time.monotonic() + seconds_left
        log = tmp_path / "log.txt"
        return dict(schedule.take(turn, quick=True, timeout=timeout, deadline=deadline, log=log))

    outcomes = take(60, 100)
    assert outcomes["idle"].startswith("NotImplementedError")
    assert outcomes["traced"]["default"] > 0
    assert set(take(0, 100).values()) == {schedule.TIMED_OUT}
    assert set(take(60, 0).values()) == {schedule.OUT_OF_TIME}
