"""Malformed batches and requests past the limits: each gets an error, and harms nobody else."""

import contextlib
import queue
import uuid

import grpc
import numpy as np
import pytest

import farhand as fh
from farhand.errors import LimitExceededError
from farhand_core import limits
from farhand_core.net.addresses import Address
from farhand_core.net.transport import Dialer
from farhand_protos.v1 import worker_pb2 as pb
from tests.faults.rig import HOUR, TOKEN, full_name
from tests.support import W0, wait_until


@contextlib.contextmanager
def raw_session(worker):
    """Yields a function that sends batches, or bytes, and returns the first error to come back."""
    address, dialer = Address.parse(worker.address), Dialer(TOKEN)
    requests = queue.SimpleQueue()

    def first_error(*batches):
        for batch in batches:
            requests.put(batch if isinstance(batch, bytes) else batch.SerializeToString())
        for reply in replies:
            if reply.HasField("ended"):
                return reply.ended
            if reply.results:
                return reply.results[0].failure.error

    attach = pb.Attach(
        session=uuid.uuid4().hex, task=full_name(0), keep_alive_secs=0.01, heartbeat_timeout=10
    )
    requests.put(pb.Batch(attach=attach).SerializeToString())
    with dialer.channel(address) as channel:
        run = channel.stream_stream("/farhand.v1.Worker/Run", None, pb.Reply.FromString)
        replies = run(iter(requests.get, None), metadata=dialer.metadata(address), timeout=30)
        try:
            yield first_error
        finally:
            requests.put(None)


@pytest.fixture
def send(shared):
    """A raw session beside a proper one, which must come to no harm."""
    session = shared.connect()
    bystander = fh.asarray([1, 2], device=W0)
    with raw_session(shared.workers[0]) as send:
        yield send
    assert (bystander + 1).numpy().tolist() == [2, 3]
    wait_until(lambda: session.stats(W0).sessions == 1 and session.stats(W0).live_bytes == 16)


def batch(*instructions, number=1):
    """Makes a batch of commands and plain words, which ends by fetching the tensor 1."""
    made = pb.Batch(number=number)
    for instruction in (*instructions, pb.Command(fetch=pb.Fetch(request=1, ids=[1]))):
        if isinstance(instruction, pb.Command):
            made.code.extend([0, len(made.commands)])
            made.commands.append(instruction)
        else:
            made.code.append(instruction)
    return made


def put(dtype, shape, data, id=1):
    return pb.Command(put=pb.Put(id=id, tensor=pb.TensorData(dtype=dtype, shape=shape, data=data)))


def allocate(*shape):
    tensor = pb.TensorData(dtype="float64", shape=shape)
    return pb.Command(allocate=pb.Allocate(id=1, tensor=tensor))


def define(op, operands=1, id=9, **fields):
    fields = {"operands": [pb.OPERAND_KIND_TENSOR] * operands, "results": 1} | fields
    return pb.Command(define=pb.Define(id=id, op=op, **fields))


SCALAR = put("int8", [], b"x", id=2)

MALFORMED = {
    "unknown op": (batch(SCALAR, define("nope"), 9, 0, 2, 1), "NotFound", "'nope'"),
    "unknown operand": (batch(define("negative"), 9, 0, 7, 1), "NotFound", "no tensor"),
    "unknown fetch": (batch(), "NotFound", "no tensor"),
    "unknown template": (batch(9, 0, 2, 1), "InvalidArgument", "no template"),
    "unknown device": (batch(define("negative", device=7)), "InvalidArgument", "device number 7"),
    "unknown command": (batch(pb.Command()), "InvalidArgument", "doesn't know"),
    "unknown attribute": (
        batch(SCALAR, define("negative", attrs={"out": pb.Attribute(integer=1)}), 9, 0, 2, 1),
        "InvalidType",
        "out",
    ),
    "too few bytes": (batch(put("float32", [3], b"1234")), "InvalidArgument", "4 bytes"),
    "too many bytes": (batch(put("int8", [1], b"12")), "InvalidArgument", "2 bytes"),
    "a size to infer": (batch(put("int8", [-1], b"12")), "InvalidArgument", "(-1,)"),
    "object dtype": (batch(put("object", [1], bytes(8))), "InvalidType", "object"),
    "huge put": (batch(put("int8", [1 << 50], b"")), "InvalidArgument", "0 bytes"),
    "huge allocation": (batch(allocate(1 << 50)), "OutOfMemory", "memory limit"),
    "impossible allocation": (batch(allocate(1 << 62, 1 << 62)), "LimitExceeded", "too big"),
    "negative allocation": (batch(allocate(-1)), "InvalidArgument", "negative"),
    "too many axes": (batch(allocate(*[1] * 65)), "LimitExceeded", "64 axes"),
    "too many results": (batch(define("negative", results=1 << 31)), "LimitExceeded", "65536"),
    "cut short": (pb.Batch(number=1, code=[0]), "InvalidArgument", "cut short"),
    "no such command": (pb.Batch(number=1, code=[0, 5]), "InvalidArgument", "no command 5"),
    "out of order": (batch(number=3), "InvalidArgument", "message 3"),
    "false acknowledgement": (pb.Batch(acknowledged=5), "InvalidArgument", "never sent"),
    "not protobuf": (b"\xff\xff\xff", "InvalidArgument", "malformed"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_batch(send, name):
    message, kind, text = MALFORMED[name]
    error = send(message)
    assert error.kind == f"{kind}Error"
    assert text in error.message


@pytest.mark.slow
def test_too_many_templates(send):
    defines = [define("negative", id=id + 1) for id in range(limits.MAX_TEMPLATES + 1)]
    assert f"at most {limits.MAX_TEMPLATES} templates" in send(batch(*defines)).message


def test_a_message_past_the_limit(send):
    with pytest.raises(grpc.RpcError, match=str(limits.MAX_MESSAGE_BYTES)):
        send(batch(put("int8", [limits.MAX_MESSAGE_BYTES], bytes(limits.MAX_MESSAGE_BYTES))))


@pytest.mark.slow
def test_too_much_queued_work(send, gate):
    hold = define("gate", attrs={"folder": pb.Attribute(text=str(gate.folder))})
    filler = put("int8", [32 << 20], bytes(32 << 20))
    flood = (batch(filler, number=number) for number in range(2, 11))
    assert "bytes of work are queued" in send(batch(SCALAR, hold, 9, 0, 2, 1), *flood).message
    gate.open()


def test_limits_are_refused_at_the_call(shared):
    session = shared.connect()
    x = fh.ones(1, device=W0)
    with pytest.raises(LimitExceededError, match="at most 64 axes, not 65"):
        fh.reshape(x, (1,) * 65)
    with pytest.raises(LimitExceededError, match="at most 65536 operands"):
        fh.concat([x] * (limits.MAX_OPERANDS + 1))
    with pytest.raises(LimitExceededError, match="attributes take at most"):
        fh.apply_op("gate", x, folder="x" * limits.MAX_MESSAGE_BYTES)
    assert fh.reshape(x, (1,) * 64).numpy().shape == (1,) * 64
    assert np.array_equal(fh.concat([x] * limits.MAX_OPERANDS), np.ones(limits.MAX_OPERANDS))
    session.sync()


def test_a_failure_with_an_enormous_message_does_not_end_the_session(shared):
    session = shared.connect()
    x = fh.ones(1, device=W0)
    results = [fh.apply_op("gate", x, folder="x" * (1 << 20)) for _ in range(100)]
    with pytest.raises(fh.errors.InternalError, match="too long"):
        session.sync()
    assert (x + len(results)).numpy().tolist() == [101]


def test_one_session_too_many(rig):
    rig.start(1, max_sessions=2)
    first, _ = rig.connect(), rig.connect()
    with pytest.raises(LimitExceededError, match=r"2 sessions.*--max-sessions"):
        rig.connect(timeout=HOUR)
    first.close()
    rig.connect()
    assert fh.ones(2, device=W0).numpy().tolist() == [1, 1]
