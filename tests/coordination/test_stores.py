"""Coordinators that die, with their state in SQLite or in etcd."""

import asyncio
import contextlib
import os
import shutil
import signal
import sqlite3
import threading
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farhand_coordination.daemon import SERVICE_NAME
from farhand_coordination.limits import MAX_VALUE_BYTES
from farhand_coordination.machines.instructions import Erase, Save, Write
from farhand_coordination.members import Member
from farhand_coordination.stores import Deposed
from farhand_coordination.stores.sqlite import FILE_NAME, SqliteStore
from farhand_core.net.addresses import Address
from farhand_core.net.transport import Dialer
from farhand_protos.v1.coordination_pb2 import SurveyRequest
from farhand_protos.v1.coordination_pb2_grpc import CoordinatorStub
from tests.coordination.harness import (
    TOKEN,
    Process,
    exit_status,
    state_of,
    task,
    wait_until_blocked,
)
from tests.coordination.simulation import apply
from tests.faults.rig import SHORT
from tests.support import free_port, make_certificates, wait_until

SAMPLE = Path(__file__).with_name("state_format_1.sql")

needs_etcd = pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")


class Writer:
    """Writes without pause, and remembers what was acknowledged."""

    def __init__(self, harness, agent):
        self.count = 0
        self._agent = agent
        self._stop = threading.Event()
        harness.callback(self._stop.set)
        self._running = harness.background(self._run)

    def _run(self):
        while not self._stop.is_set():
            self._agent.put(f"written/{self.count}", self.count)
            assert self._agent.increment("count") == self.count + 1
            self.count += 1

    def wait_for_progress(self):
        target = self.count + 10
        wait_until(lambda: self.count >= target or self._running.done(), timeout=40)

    def check(self, reader):
        self._stop.set()
        self._running.result()
        assert reader.get("count") == self.count
        assert reader.list("written") == {f"written/{n}": n for n in range(self.count)}


def leads(coordinator):
    with Dialer(TOKEN).channel(Address.parse(coordinator.address)) as channel:
        request = health_pb2.HealthCheckRequest(service=SERVICE_NAME)
        reply = health_pb2_grpc.HealthStub(channel).Check(request)
    return reply.status == reply.SERVING


def leader_of(coordinators):
    [leader] = wait_until(lambda: [each for each in coordinators if leads(each)])
    return leader


def test_a_killed_coordinator_comes_back_with_its_keys_members_and_waits(harness, tmp_path):
    coordinator = harness.coordinator(state_dir=str(tmp_path / "new"), heartbeat_timeout=SHORT)
    first, second, third = harness.agents(coordinator, 3)
    doomed = harness.script(coordinator, task(0, "doomed"))
    before = first.task_states("/job:w")
    barrier = harness.background(first.barrier, "b", tasks=[task(0), task(1)])
    getting = harness.background(second.get, "late")
    wait_until_blocked(first, second)
    writer = Writer(harness, third)
    for _ in range(3):
        writer.wait_for_progress()
        coordinator.restart()
    coordinator.kill()
    doomed.end()
    assert {name: first.members()[name] for name in before} == before
    coordinator.restart()

    newcomer = harness.agent(coordinator)
    writer.check(newcomer)
    second.barrier("b", tasks=[task(0), task(1)])
    newcomer.put("late", "here")
    assert (barrier.result(), getting.result()) == (None, "here")
    wait_until(lambda: state_of(newcomer, task(0, "doomed")) == "lost")
    assert newcomer.task_states("/job:w") == before


def restore_sample(folder, *statements, sample=SAMPLE):
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as database:
        database.executescript(sample.read_text() + ";".join(statements))


def test_tasks_stored_by_an_earlier_run_neither_count_nor_fail_barriers(harness, tmp_path):
    coordinator = harness.coordinator(state_dir=str(tmp_path), heartbeat_timeout=SHORT)
    old = harness.agents(coordinator, 3)
    coordinator.kill()
    for agent in old:
        agent.close()
    coordinator.restart()

    first = harness.agent(coordinator, task(0))
    with pytest.raises(TimeoutError, match=f"missing: {task(1)}"):
        first.wait_for_all_tasks({"w": 2}, timeout=0.05)
    waiting = harness.background(first.barrier, "start", tasks=[task(0), task(1)])
    wait_until_blocked(first)
    second = harness.agent(coordinator, task(1))
    second.barrier("start", tasks=[task(0), task(1)])
    waiting.result()
    assert len(first.wait_for_all_tasks({"w": 2})) == 2
    for _ in range(2):  # while the third still counts as alive, and once it is lost
        waiting = harness.background(first.barrier, "step")
        second.barrier("step")
        waiting.result()


def test_stored_tasks_count_again_once_they_are_back(harness, tmp_path):
    coordinator = harness.coordinator(state_dir=str(tmp_path), heartbeat_timeout=60)
    relay = harness.relay(coordinator)
    harness.agent(relay, task(0))
    relay.target = None
    coordinator.restart()
    observer = harness.agent(coordinator)
    waiting = harness.background(observer.wait_for_all_tasks)
    with pytest.raises(TimeoutError, match=f"missing: {task(0)}"):
        observer.wait_for_all_tasks(timeout=0.1)
    relay.target = coordinator.address
    assert list(waiting.result(20)) == [task(0)]


def test_state_in_format_1_is_read(harness, tmp_path):
    restore_sample(tmp_path)
    agent = harness.agent(harness.coordinator(state_dir=str(tmp_path)))
    assert agent.list() == {"run/name": "naïve", "run/step": 41, "run/weights": b"\0\xff"}
    members = agent.members()
    assert members[task(0)] == Member(task(0), 11, Address("a", 1), Address("b", 2), ("CPU:0",))
    assert (members[task(1)].state, str(members[task(1)].error)) == ("failed", "bad batch")
    assert agent.increment("run/step") == 42


def test_format_1_becomes_format_2_and_loses_nothing(harness, tmp_path):
    restore_sample(tmp_path)
    coordinator = harness.coordinator(state_dir=str(tmp_path))
    with harness.agent(coordinator) as agent:
        agent.put("new", 1)
        before = agent.list(), agent.members()[task(1)]
    coordinator.kill()
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
    coordinator.restart()
    agent = harness.agent(coordinator)
    assert (agent.list(), agent.members()[task(1)]) == before


def test_state_in_format_2_is_read(harness, tmp_path):
    restore_sample(tmp_path, sample=SAMPLE.with_stem("state_format_2"))
    coordinator = harness.coordinator(state_dir=str(tmp_path), heartbeat_timeout=600)
    assert harness.agent(coordinator).list() == {"run/step": 41}
    dialer, address = Dialer(TOKEN), Address.parse(coordinator.address)
    with dialer.channel(address) as channel:
        info = CoordinatorStub(channel).Survey(SurveyRequest(), metadata=dialer.metadata(address))
    assert [(x.task, x.Kind.Name(x.kind), x.time - 1.8e9, x.message) for x in info.events] == [
        (task(1), "LOST", 5, ""),
        (task(1), "RETURNED", 7, ""),
        (task(2), "LEFT", 5, ""),
        (task(2), "RESTARTED", 7, ""),
        (task(3), "REPLACED", 7, ""),
        (task(3), "FAILED", 7, "bad batch"),
    ]


def test_ended_tasks_in_format_1_are_read(harness, tmp_path):
    restore_sample(tmp_path, sample=SAMPLE.with_stem("state_format_1_endings"))
    agent = harness.agent(harness.coordinator(state_dir=str(tmp_path)))
    assert agent.list() == {"balance": -7}
    states = [(member.state, member.preempted) for member in agent.members().values()]
    assert states == [("alive", True), ("left", False), ("lost", False)]
    assert agent.members()[task(2)].error.task == task(2)


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (
            "PRAGMA user_version = 3",
            "has format 3, and this version of Farhand reads formats up to 2",
        ),
        ("PRAGMA application_id = 1", "belongs to some other program"),
        ("UPDATE records SET record = x'ff'", "damaged"),
        (None, "file is not a database"),
    ],
)
def test_state_that_cant_be_read_is_refused_and_left_alone(harness, tmp_path, damage, text):
    if damage:
        restore_sample(tmp_path, damage)
    else:
        (tmp_path / FILE_NAME).write_text("notes " * 100)
    before = (tmp_path / FILE_NAME).read_bytes()
    assert text in harness.refusal(state_dir=str(tmp_path))
    header = 100  # It records the journal mode.
    assert (tmp_path / FILE_NAME).read_bytes()[header:] == before[header:]


def test_two_coordinators_cant_share_a_folder(harness, tmp_path):
    first = harness.coordinator(state_dir=str(tmp_path))
    assert "another coordinator is using it" in harness.refusal(state_dir=str(tmp_path))
    assert harness.agent(first).increment("n") == 1


async def check_interface(make_store):
    """Commits saves that overlap and that outgrow a transaction, then reads them back."""
    saves = [Save((Write(f"a/{n % 150}", b"%d" % n),)) for n in range(400)]
    saves += [Save((Write(f"big/{n}", bytes(MAX_VALUE_BYTES)),)) for n in range(5)]
    saves += [
        Save((Write("b", b""), Write("b/\0", b""), Write("b/é", b""), Write("b0", b"kept"))),
        Save((Erase.one("b"), Erase.under("b"))),
        Save((Write("b/again", b"1"),)),
        Save((Erase.one("a/1"),)),
    ]
    expected = {}
    for save in saves:
        apply(save, expected)
    for before, to_commit in (({}, saves), (expected, [])):
        async with contextlib.aclosing(make_store()) as store:
            await store.open()
            assert await store.lead() == before
            await store.commit(to_commit)


def test_sqlite_keeps_what_it_is_given(tmp_path):
    asyncio.run(check_interface(lambda: SqliteStore(str(tmp_path))))


@needs_etcd
def test_etcd_keeps_what_it_is_given_and_fences_a_replaced_leader(harness, tmp_path):
    url = f"etcd://127.0.0.1:{harness.etcd(tmp_path).port}"
    # grpc.aio stays out of the test process, where it would leave a thread behind.
    code = f"import tests.coordination.test_stores as t; t.asyncio.run(t.check_etcd({url!r}))"
    with Process("-c", f"import sys; sys.path[:0] = [{str(SAMPLE.parents[2])!r}]; {code}") as child:
        assert child.communicate() == ("", "")


async def check_etcd_layout(url):
    """These keys are part of the format, and a store in format 1 is taken over."""
    from farhand_coordination.stores.etcd import EtcdStore, rpc

    store = EtcdStore(f"{url}/layout", None, 60)
    for key, value in (b"/layout/format", b"1"), (b"/layout/state/keys/old", b"kept"):
        put = rpc.TxnRequest(success=[{"request_put": {"key": key, "value": value}}])
        await store._etcd.transact(put, 10)
    await store.open()
    assert await store.lead() == {"keys/old": b"kept"}
    await store.commit([Save((Write("keys/a", b"record"), Erase.one("keys/old")))])
    reply = await store._etcd.read(rpc.RangeRequest(key=b"/layout/", range_end=b"/layout0"), 10)
    stored = {pair.key: pair.value for pair in reply.kvs}
    assert stored.pop(b"/layout/leader")
    assert stored == {b"/layout/format": b"2", b"/layout/state/keys/a": b"record"}
    await store.aclose()


async def check_etcd(url):
    from farhand_coordination.stores.etcd import EtcdStore

    await check_interface(lambda: EtcdStore(url, None, 60))
    await check_etcd_layout(url)
    old, new = (EtcdStore(f"{url}/another/cluster", None, 60) for _ in range(2))
    assert await old.lead() == {}
    await old._etcd.revoke(old._lease, 10)  # As if it had run out while `old` was frozen.
    assert await new.lead() == {}
    with pytest.raises(Deposed, match="another coordinator leads"):
        await old.commit([Save((Write("k", b"stale"),))])
    await new.aclose()
    assert await old.lead() == {}
    await old.aclose()


@needs_etcd
@pytest.mark.parametrize("fault", ["kill", pytest.param("freeze", marks=pytest.mark.slow)])
def test_agents_fail_over_when_the_leader_of_three_goes(harness, tmp_path, fault, capfd):
    store = f"etcd://127.0.0.1:{free_port()},127.0.0.1:{harness.etcd(tmp_path).port}"
    coordinators = [harness.coordinator(store=store, heartbeat_timeout=4) for _ in range(3)]
    target = ",".join(each.address for each in coordinators)
    first, second, third = harness.agents(target, 3)
    before, seen = first.task_states(), []
    first.watch(seen.append)
    barrier = harness.background(first.barrier, "b", tasks=[task(0), task(1)])
    writer = Writer(harness, third)
    writer.wait_for_progress()

    old = leader_of(coordinators)
    getattr(old, fault)()
    coordinators.remove(old)
    new = leader_of(coordinators)
    writer.wait_for_progress()
    if fault == "freeze":
        old.thaw()
        wait_until(lambda: not leads(old))
    capfd.readouterr()
    os.kill(new.daemon.pid, signal.SIGTERM)
    assert (exit_status(new), capfd.readouterr().err) == (0, "")
    writer.wait_for_progress()

    second.barrier("b", tasks=[task(0), task(1)])
    barrier.result()
    newcomer = harness.agent(target)
    writer.check(newcomer)
    assert newcomer.members() == before
    assert seen == []


@needs_etcd
def test_a_coordinator_outlasts_a_restart_of_etcd_over_mutual_tls(harness, tmp_path):
    files = make_certificates(tmp_path / "tls")
    flags = [f"--cert-file={files.cert}", f"--key-file={files.key}"]
    flags += [f"--trusted-ca-file={files.ca}", "--client-cert-auth"]
    etcd = harness.etcd(tmp_path / "etcd", *flags, scheme="https")
    coordinator = harness.coordinator(store=f"etcds://127.0.0.1:{etcd.port}", store_tls=vars(files))
    agent = harness.agent(coordinator, task(0))
    writer = Writer(harness, agent)
    writer.wait_for_progress()
    etcd.kill()
    etcd.wait()
    wait_until(lambda: not leads(coordinator))
    harness.etcd(tmp_path / "etcd", *flags, scheme="https", port=etcd.port)
    writer.wait_for_progress()
    writer.check(agent)


@needs_etcd
@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_nothing_is_lost_with_the_leader_of_three_etcd_servers(harness, tmp_path, fault):
    servers = harness.etcd_cluster(tmp_path, 3)
    servers.sort(key=lambda server: "etcd_server_is_leader 1" not in server.status("metrics"))
    store = "etcd://" + ",".join(f"127.0.0.1:{server.port}" for server in servers)
    agent = harness.agent(",".join(harness.coordinator(store=store).address for _ in "ab"), task(0))
    seen = []
    agent.watch(seen.append)
    writer = Writer(harness, agent)
    writer.wait_for_progress()
    servers[0].send_signal(fault)
    writer.wait_for_progress()
    writer.check(agent)
    assert seen == []


@pytest.mark.slow
def test_an_unreachable_etcd_is_named(harness):
    address = f"127.0.0.1:{free_port()}"
    assert f"etcd at {address}" in harness.refusal(store=f"etcd://{address}")
