"""A session on a worker in this process, with a queue in place of its connection."""

import contextlib
import queue
import threading

import numpy as np
import pytest

from farhand_core.names import TaskName
from farhand_core.net.transport import Dialer
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.executor import Executor
from farhand_server.execution.replies import Replies
from farhand_server.hardware import devices
from farhand_server.serving.worker import Worker
from farhand_server.transfer.directory import Directory
from tests.support import wait_until


@contextlib.contextmanager
def attached(write, **terms):
    task = TaskName("worker", 0, 0)
    worker = Worker(task, devices.discover(task, 1 << 20)[:1], Dialer(), Directory(), 1)
    attach = pb.Attach(session="one", task=str(task), keep_alive_secs=60, heartbeat_timeout=10)
    attach.MergeFrom(pb.Attach(**terms))
    session, stream = worker.open(attach), Replies(write)
    session.attach(stream)
    (sender := threading.Thread(target=stream.serve)).start()
    try:
        yield session
    finally:
        session.end()
        sender.join()
        session._thread.join()


def put_and_fetch(number):
    put = pb.Put(id=number, tensor=wire.encode_array(np.arange(number)))
    commands = [pb.Command(put=put), pb.Command(fetch=pb.Fetch(request=number, ids=[number]))]
    return pb.Batch(number=number, code=[0, 0, 0, 1], commands=commands)


def test_work_goes_on_while_the_client_reads_no_replies():
    written, may_read = queue.SimpleQueue(), threading.Event()

    def write(message):
        if message and pb.Reply.FromString(message).number > 1:
            may_read.wait()
        written.put(message)

    with attached(write) as session:
        try:
            for number in range(1, 6):
                session.receive(put_and_fetch(number), 0)
                wait_until(lambda: number in session.executor.values and session.executor.is_idle)  # noqa: B023
        finally:
            may_read.set()
        replies = [pb.Reply.FromString(written.get()) for _ in range(5)]
    assert [reply.number for reply in replies] == [1, 2, 3, 4, 5]


def test_a_prompt_reply_is_all_that_its_thread_writes():
    written = []
    stream = Replies(written.append)
    for message in (b"prompt", b"large", b"behind that"):
        stream.add(message)
    stream.write_now(b"prompt")
    stream.write_now(b"behind that")
    assert written == [b"prompt"]
    stream.close()
    stream.serve()
    assert written == [b"prompt", b"large", b"behind that", None]


def test_spilling_asks_for_the_disk_without_waiting_for_a_session():
    """A read that arrives has the session's lock, and may be waiting for the spill to end."""
    written = queue.SimpleQueue()
    with attached(written.put, replay=pb.Replay()) as session:
        spiller = threading.Thread(target=session.executor._cpu.memory.disk.reclaim)
        with session._lock:
            spiller.start()
            wait_until(lambda: not spiller.is_alive())
        assert pb.Reply.FromString(written.get()).needs_disk


@pytest.mark.parametrize("fault", [KeyError(3), IndexError("mine"), StopIteration()])
def test_a_fault_of_the_worker_is_not_blamed_on_the_batch(monkeypatch, caplog, fault):
    def run_command(self, command):
        raise fault

    monkeypatch.setattr(Executor, "run_command", run_command)
    written = queue.SimpleQueue()
    with attached(written.put) as session:
        session.receive(put_and_fetch(1), 0)
        error = pb.Reply.FromString(written.get()).ended
    assert error.kind == "InternalError"
    assert error.message == f"a fault in the worker, whose log has the details: {fault!r}"
    assert "in run_command" in caplog.text
