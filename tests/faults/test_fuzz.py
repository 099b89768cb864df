"""Whatever a batch holds, a worker answers with values, failures or one typed refusal."""

import gc
import math
import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from farhand_core.errors import FarhandError, WorkerLostError
from farhand_core.limits import MAX_MESSAGE_BYTES
from farhand_core.names import TaskName
from farhand_core.net.transport import Dialer
from farhand_core.ops.base.registry import OPS
from farhand_core.transfer import chunks, wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.executor import Executor
from farhand_server.execution.peers import Peers
from farhand_server.hardware import devices
from farhand_server.serving.worker import Worker
from farhand_server.transfer.directory import Directory
from tests.marks import slow

NUMBERS = [0, 1, 2, 3, -1, -2, 7, 64, 1 << 40, (1 << 63) - 1, -(1 << 63)]
DTYPES = ["bool", "int8", "int64", "uint64", "float16", "float64", "complex64"]
IDS = range(1, 7)
TEMPLATE = 100


class NoPeers(Peers):
    """Dials nobody, whatever address a mangled batch names."""

    def dial(self, peer):
        raise WorkerLostError("there are no peers")


def attribute(rng, depth=0):
    if depth < 2 and rng.random() < 0.4:
        return tuple(attribute(rng, depth + 1) for _ in range(rng.randrange(4)))
    return rng.choice([*NUMBERS, *NUMBERS[:5], None, True, 0.5, math.nan, "", np.dtype("float32")])


def attribute_names(op):
    code = getattr(op.infer, "__code__", None)
    return code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount] if code else ()


def tensor(rng):
    shape = [rng.choice([0, 1, 2, 2, 2, 3]) for _ in range(rng.randrange(4))]
    data = wire.encode_array(np.full(shape, rng.choice([0, 1, 2]), rng.choice(DTYPES)))
    if rng.random() < 0.05:
        data.shape.append(rng.choice(NUMBERS))
    return data


def op_call(rng, ops):
    """Returns a template for a real op, and an instruction that runs it on anything."""
    op = rng.choice(ops)
    kinds = rng.choices(range(5), [20, 1, 3, 2, 1], k=rng.choice([0, 1, 1, 1, 2, 2, 3]))
    define = pb.Define(
        id=TEMPLATE,
        op=op.name,
        attrs={name: wire.encode_attribute(attribute(rng)) for name in attribute_names(op)},
        operands=kinds,
        results=rng.choice([1, 1, 1, 1, 2, 3]),
        donate=rng.random() < 0.2,
    )
    words = [TEMPLATE, 0]
    for kind in kinds:
        if kind == pb.OPERAND_KIND_TENSOR:
            words.append(rng.choice(IDS))
        else:
            words += rng.choices(NUMBERS[:-1], k=2 if kind == pb.OPERAND_KIND_COMPLEX else 1)
    return pb.Command(define=define), words + rng.sample(range(4, 10), define.results)


def other_command(rng):
    id, source = rng.choice(IDS), rng.choice(IDS)
    return rng.choice(
        [
            pb.Command(allocate=pb.Allocate(id=id, tensor=tensor(rng))),
            pb.Command(taken=pb.Taken(peer=id, count=source)),
            pb.Command(export=pb.Export(id=id, source=source)),
            pb.Command(move=pb.Move(id=id, source=source)),
            pb.Command(fetch=pb.Fetch(ids=[id, source], describe_only=rng.random() < 0.5)),
            pb.Command(fail=pb.Fail(id=id)),
            pb.Command(peer_lost=pb.PeerLost()),
            pb.Command(sync=pb.Sync()),
        ]
    )


def random_batch(rng, ops):
    batch = pb.Batch(number=1)

    def add(command, words=()):
        batch.code.extend([wire.COMMAND, len(batch.commands), *words])
        batch.commands.append(command)

    for id in IDS:
        add(pb.Command(put=pb.Put(id=id, tensor=tensor(rng))))
    for _ in range(10):
        add(*op_call(rng, ops))
        add(other_command(rng), [-rng.choice(IDS)] * (rng.random() < 0.1))
    return batch


def mangled(rng, batch):
    if rng.random() < 0.5:
        batch.code[rng.randrange(len(batch.code))] = rng.choice([*NUMBERS, TEMPLATE])
        return batch.SerializeToString()
    message = bytearray(batch.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        message[rng.randrange(len(message))] = rng.randrange(256)
    return bytes(message)


@pytest.mark.parametrize("seeds", [400, slow(4000)])
@pytest.mark.timeout(600)
def test_random_batches(seeds):
    task = TaskName("worker", 0, 0)
    worker = Worker(task, devices.discover(task, 1 << 20)[:1], Dialer(), Directory(), 1)
    ops = [op for _, op in sorted(OPS.items()) if op.infer.__module__.startswith("farhand_core")]
    for seed in range(seeds):
        rng, replies = random.Random(seed), []
        batch, is_sound = random_batch(rng, ops), seed % 2
        executor = Executor(worker, NoPeers(Dialer(), Directory()), replies.append)
        try:
            batch = batch if is_sound else pb.Batch.FromString(mangled(rng, batch))
            with np.errstate(all="ignore"):
                executor.run(batch)
        except (DecodeError, FarhandError):
            assert not is_sound, seed
        else:
            assert replies[-1].executed == batch.number, seed
        assert all(reply.ByteSize() < MAX_MESSAGE_BYTES for reply in replies), seed
        assert worker.devices[0].memory.used <= 1 << 20, seed
        executor.close()
    assert worker.ops_executed > seeds / 5, "the batches should reach kernels, too"
    gc.collect()
    assert worker.devices[0].memory.used == 0


def test_random_chunks_are_read_as_protobuf_reads_them():
    rng = random.Random(0)
    for _ in range(5000):
        message = bytearray(
            pb.Chunk(data=rng.randbytes(rng.choice([0, 1, 126, 200]))).SerializeToString()
        )
        message[rng.randrange(min(3, len(message)))] = rng.choice(
            [0, 0x0A, 0x80, rng.randrange(256)]
        )
        message = bytes(message) + rng.randbytes(rng.randrange(2))
        try:
            expected = pb.Chunk.FromString(message)
        except DecodeError:
            with pytest.raises(DecodeError):
                chunks.parse(message)
        else:
            assert chunks.parse(message) == (
                expected.data if expected.HasField("data") else expected
            )
