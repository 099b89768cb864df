"""Coordinators that come back without their state, or can't write it."""

import grpc
import pytest

from farhand._cli import states
from farhand._cluster.slurm import Job
from farhand_coordination.limits import MAX_VALUE_BYTES
from farhand_core import errors
from farhand_core.net.addresses import Address
from tests.coordination.harness import task
from tests.coordination.test_stores import needs_etcd
from tests.support import free_port, wait_until


def test_counters_do_not_start_again_in_silence(harness, coordinator):
    old, idle = harness.agent(coordinator), harness.agent(coordinator)
    assert [old.increment("run/shard") for _ in range(2)] == [1, 2]
    coordinator.restart()
    new = harness.agent(coordinator)
    for agent in (old, old, idle, new):
        with pytest.raises(errors.FailedPreconditionError, match="restarted without its keys"):
            agent.increment("run/shard")
    assert new.increment("unrelated") == 1
    new.delete("run")
    assert new.increment("run/shard") == 1
    with pytest.raises(errors.FailedPreconditionError, match="restarted without its keys"):
        old.increment("run/shard")
    old.put("run/shard", 2, overwrite=True)
    assert [agent.increment("run/shard") for agent in (old, idle, new)] == [3, 4, 5]


def test_a_worker_that_comes_back_late_keeps_its_name(harness):
    coordinator = harness.coordinator(heartbeat_timeout=60)
    relay = harness.relay(coordinator)
    old = harness.agent(relay, task(0), incarnation=1, address=Address("127.0.0.1", free_port()))
    relay.target = None
    coordinator.restart()
    harness.agent(coordinator, task(0), incarnation=2, address=Address("127.0.0.1", free_port()))
    relay.target = coordinator.address
    assert old.task_states()[task(0)].incarnation == 1


def test_each_attempt_at_a_slurm_job_has_a_state_of_its_own(monkeypatch, tmp_path):
    def folder(id, attempt):
        return states.default_folder("0.0.0.0:1", Job(id, attempt, None, ("n",), "n", None, None))

    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert len({folder(1, 0), folder(1, 0), folder(1, 1), folder(2, 0)}) == 3
    (scratch,) = tmp_path.iterdir()
    scratch.chmod(0o777)
    with pytest.raises(errors.FailedPreconditionError, match="not this user's alone"):
        folder(1, 0)


@needs_etcd
def test_a_full_etcd_is_named_and_serves_again_once_it_has_room(harness, tmp_path):
    rpc = pytest.importorskip("aetcd.rpc")
    etcd = harness.etcd(tmp_path, f"--quota-backend-bytes={3 * MAX_VALUE_BYTES}")
    store = f"etcd://127.0.0.1:{etcd.port}"
    agent = harness.agent(coordinator := harness.coordinator(store=store))

    other = harness.agent(coordinator)
    assert other.increment("count") == 1

    def fill():
        while True:
            agent.put("large", bytes(MAX_VALUE_BYTES), overwrite=True)

    filling = harness.background(fill)
    wait_until(lambda: "is full (NOSPACE)" in (agent._link.outage() or ""))
    with pytest.raises(TimeoutError, match=r"can't lead: etcd at \S+ is full \(NOSPACE\)"):
        agent.put("more", 1, timeout=0.1)
    assert "NOSPACE" in harness.refusal(store=store)
    agent.close()
    assert isinstance(filling.exception(), errors.CancelledError)

    with grpc.insecure_channel(f"127.0.0.1:{etcd.port}") as channel:
        keys, maintenance = rpc.KVStub(channel), rpc.MaintenanceStub(channel)
        revision = keys.Range(rpc.RangeRequest(key=b"any")).header.revision
        keys.Compact(rpc.CompactionRequest(revision=revision, physical=True))
        maintenance.Defragment(rpc.DefragmentRequest())
        for alarm in maintenance.Alarm(rpc.AlarmRequest(action="GET")).alarms:
            disarm = {"action": "DEACTIVATE", "memberID": alarm.memberID, "alarm": alarm.alarm}
            maintenance.Alarm(rpc.AlarmRequest(**disarm))
    assert other.increment("count") == 2
