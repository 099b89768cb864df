import os
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from farhand_coordination.agent import Agent
from farhand_core import errors
from farhand_core.net.addresses import Address
from farhand_core.net.tls import TLS
from farhand_core.net.transport import Dialer
from farhand_protos.v1 import coordination_pb2 as pb
from farhand_protos.v1 import coordination_pb2_grpc
from tests.coordination.harness import TOKEN, exit_status, task, wait_until_blocked
from tests.support import make_certificates

SIGNED = Dialer(TOKEN).metadata(Address("127.0.0.1", 1))


@pytest.fixture
def channel(shared_coordinator):
    with Dialer(TOKEN).channel(Address.parse(shared_coordinator.address)) as channel:
        yield channel


def test_only_health_is_served_without_the_token(channel):
    check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert check.status == check.SERVING

    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    question = [reflection_pb2.ServerReflectionRequest(list_services="")]
    [answer] = reflect(iter(question), metadata=SIGNED)
    assert "farhand.v1.Coordinator" in [s.name for s in answer.list_services_response.service]

    attach = coordination_pb2_grpc.CoordinatorStub(channel).Attach
    for method, requests in [(reflect, question), (attach, [pb.AgentMessage(hello={})])]:
        for metadata in ((), (("authorization", "Bearer wrong"),)):
            with pytest.raises(grpc.RpcError) as raised:
                list(method(iter(requests), metadata=metadata))
            assert raised.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_a_refused_token_fails_start_at_once(shared_coordinator):
    with pytest.raises(errors.AuthenticationError, match=shared_coordinator.address):
        Agent(shared_coordinator.address, Dialer("wrong"))._start(None)


def test_malformed_messages_get_errors_and_harm_nobody(harness, shared_coordinator, channel):
    bystander = harness.agent(shared_coordinator, task(0))
    attach = coordination_pb2_grpc.CoordinatorStub(channel).Attach

    def converse(*messages):
        return list(attach(iter([pb.AgentMessage(**each) for each in messages]), metadata=SIGNED))

    assert converse({"call": {"sync": {}}}) == []
    for member in ({"task": "?"}, {"task": "/job:w/task:0", "incarnation": 1, "address": "?"}):
        [answer] = converse({"hello": {"member": member}})
        assert answer.refusal.error.kind == "InvalidArgumentError"

    calls = [
        {},
        {"put": {"key": "k", "value": {"data": bytes(2 << 20)}}},
        {"get": {"key": "k" * 2000}},
        {"arrive": {"name": "b", "tasks": ["nonsense"]}},
        {"arrive": {"purpose": 99}},
        {"arrive": {"name": "b", "timeout": float("nan")}},
    ]
    hello = {"hello": {"agent": 1, "member": {"task": "/job:w/task:1", "incarnation": 1}}}
    numbered = [{"call": {"number": number, **call}} for number, call in enumerate(calls, 1)]
    answers = converse(hello, *numbered, {})
    assert [each.reply.result.error.kind for each in answers if each.HasField("reply")] == [
        "UnsupportedError",
        *["LimitExceededError"] * 2,
        *["InvalidArgumentError"] * 3,
    ]
    assert any(each.refusal.error.message for each in answers)

    garbage = channel.stream_stream("/farhand.v1.Coordinator/Attach")
    with pytest.raises(grpc.RpcError) as raised:
        list(garbage(iter([b"\xff\xff"]), metadata=SIGNED))
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert bystander.task_states()[task(0)].alive


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, "parent gone"])
def test_it_stops_cleanly_and_silently_with_agents_waiting(capfd, harness, coordinator, how):
    agent = harness.agent(coordinator, task(0))
    harness.background(agent.get, "never")
    wait_until_blocked(agent)
    if how == "parent gone":
        coordinator.daemon._input.close()
    else:
        os.kill(coordinator.daemon.pid, how)
    assert exit_status(coordinator) == 0
    assert (coordinator.daemon._output.read(), capfd.readouterr().err) == (b"", "")


def test_a_taken_port_is_named(harness, shared_coordinator, capfd):
    assert shared_coordinator.address in harness.refusal(listen=shared_coordinator.address)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"heartbeat_timeout": 0}, "heartbeat_timeout is a number of seconds above 0"),
        ({"state_dir": "a", "store": "etcd://127.0.0.1:1"}, "not both"),
        ({"store": "etcd://me:secret@127.0.0.1:1"}, "'etcd://...@127.0.0.1:1' is not a store"),
    ],
)
def test_a_bad_configuration_is_named(harness, config, text):
    assert text in harness.refusal(**config)


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_lets_in_only_those_that_it_should(harness, tmp_path, mutual):
    ours, theirs = (make_certificates(tmp_path / name) for name in ("ours", "theirs"))
    coordinator = harness.coordinator(tls=TLS(**vars(ours), mutual=mutual))
    agent = harness.agent(
        coordinator, task(0), tls=TLS(**vars(ours)) if mutual else TLS(ca=ours.ca)
    )
    assert agent.increment("n") == 1

    refused = [None, TLS(ca=theirs.ca)]
    if mutual:
        refused += [TLS(ca=ours.ca), TLS(ca=ours.ca, cert=theirs.cert, key=theirs.key)]
    for tls in refused:
        with pytest.raises(errors.AuthenticationError, match=coordinator.address):
            harness.agent(coordinator, tls=tls)
