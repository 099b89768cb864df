"""Puts, gets and copies, over the bulk lane and over gRPC alone."""

import contextlib
import logging
import socket
import threading
import time

import numpy as np
import psutil
import pytest

import farhand as fh
from farhand import errors
from farhand._remote import moves
from farhand_core.net.addresses import Address
from farhand_core.net.transport import Dialer
from farhand_core.transfer import chunks
from farhand_core.transfer.errands import Route
from farhand_core.transfer.lane import Connection, Lane
from farhand_core.transfer.transfers import Transfer
from farhand_protos.v1 import worker_pb2 as pb
from tests.collectives.support import start_with_lane_relay
from tests.faults.rig import GRACE, SHORT, TOKEN, full_name, large, meanwhile, within
from tests.support import W0, W1, free_port, make_certificates, wait_until

MIB = 1 << 20


def round_trip(array):
    np.testing.assert_array_equal(fh.asarray(array, device=W0).numpy(), array, strict=True)


def carrier(rig, lane, bulk):
    return lane if bulk == "lane" else rig.workers[0].relay


def test_put_copy_and_get(rig, bulk):
    lane = start_with_lane_relay(rig)
    rig.start(1)
    rig.connect()
    square = large(18).reshape(1536, 1536)
    odd = np.arange(17 * MIB + 1, dtype=np.uint8)
    for array in (large(1), odd, square.T, square[::-1, ::2], square.astype(">i8")):
        x = fh.asarray(array, device=W0)
        assert np.array_equal(x.to_device(W1).numpy(), array)
    assert np.array_equal(x.T[::-1].numpy(), square.T[::-1])
    assert fh.zeros((0, 3), device=W0).to_device(W1).numpy().shape == (0, 3)
    used, unused = (lane, rig.workers[0].relay)[:: 1 if bulk == "lane" else -1]
    assert used.moved > 140 * MIB
    assert unused.moved < MIB


def test_any_range_of_any_layout():
    square = large(3).reshape(-1, 512)
    for array in (square, square.T, square[::2, ::-3], square.astype(">i8")):
        whole = np.ascontiguousarray(array, np.int64).tobytes()
        for start, end in [(0, len(whole)), (5, 5), (3, 11), (len(whole) // 3 + 1, len(whole) - 1)]:
            assert b"".join(chunks.views(array, start, end)) == whole[start:end]


def test_connections_are_striped_and_pooled(rig):
    lane = start_with_lane_relay(rig)
    rig.connect()
    round_trip(large(1))
    assert lane.connections == 1
    for _ in range(3):
        round_trip(large(16))
    assert lane.connections == 2


def test_a_cut_is_resumed(rig, bulk):
    relay = carrier(rig, start_with_lane_relay(rig), bulk)
    rig.start(1)
    rig.connect()
    array = large(24)
    x = fh.asarray(array, device=W0)
    for move in (lambda: fh.asarray(array, device=W0), lambda: x, lambda: x.to_device(W1)):
        cuts = []

        def cut(cuts=cuts):
            cuts.append(relay.cut())
            if len(cuts) < 5:
                relay.after(3 * MIB + 17, cut)

        relay.after(3 * MIB + 17, cut)
        assert np.array_equal(move().numpy(), array)
        assert len(cuts) == 5


@pytest.mark.parametrize("direction", ["put", "get"])
@pytest.mark.parametrize("harm", ["close", "partition"])
@pytest.mark.sampled
def test_grpc_takes_over_from_a_lane_that_fails_midway(rig, direction, harm):
    lane = start_with_lane_relay(rig)
    rig.connect(heartbeat_timeout=SHORT)
    array = large(24)
    x = fh.asarray(array, device=W0) if direction == "get" else None
    lane.after(10 * MIB + 3, getattr(lane, harm))
    x = fh.asarray(array, device=W0) if x is None else x
    assert np.array_equal(x.numpy(), array)
    assert rig.workers[0].relay.moved > 10 * MIB


@contextlib.contextmanager
def obstacle(kind):
    """Yields a port that refuses, one that never answers, or one where a stranger listens."""
    received = []
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if kind != "refused":
            listener.listen()

        def eavesdrop():
            with listener.accept()[0] as caller, contextlib.suppress(OSError):
                caller.sendall(bytes(16))
                received.extend(iter(lambda: caller.recv(MIB), b""))

        stranger = threading.Thread(target=eavesdrop if kind == "stranger" else None)
        stranger.start()
        yield listener.getsockname()[1]
        stranger.join()
    assert sum(map(len, received)) < 4096  # the start of a handshake


@pytest.mark.parametrize("kind", ["refused", "silent", "stranger"])
def test_a_blocked_lane_costs_little_time_and_one_line(rig, caplog, kind):
    with obstacle(kind) as port:
        rig.start(1, relayed=True, advertise_lane_port=port)
        rig.connect()
        with caplog.at_level(logging.INFO, "farhand.lane"), within(2 + GRACE):
            for _ in range(3):
                round_trip(large(1))
    (line,) = caplog.messages
    assert f"bulk lane of {full_name(0)} at 127.0.0.1:{port}" in line


def test_each_caller_warns_once_and_counts_its_stripes_as_one_try(caplog):
    with obstacle("refused") as port:
        for task in ("earlier", "later"):
            lane = Lane(task, Address("127.0.0.1", port), Dialer(TOKEN))
            assert [lane.open(pb.Ticket(port=port)) for _ in range(4)] == [None] * 4
            assert not lane.is_worth_a_try
            assert lane._shunned_until <= time.monotonic() + 30
    assert [record.args[0] for record in caplog.records] == ["earlier", "later"]


def test_one_cut_while_connecting_is_no_reason_to_give_up(rig, caplog):
    lane = start_with_lane_relay(rig)
    rig.connect()
    lane.after(1, lane.cut)
    round_trip(large(1))
    assert (lane.connections, caplog.messages) == (2, [])
    assert lane.moved > 2 * MIB


def test_each_address_has_its_own_lane_port(rig):
    own, inner, outer = free_port(), 1234, 5678
    (process,) = rig.start(
        1,
        lane_port=own,
        advertise="inside:1",
        advertise_lane_port=inner,
        advertise_external="outside:2",
        advertise_external_lane_port=outer,
    )
    with contextlib.closing(Route("", Address.parse(process.address), Dialer(TOKEN))) as route:
        for address, port in [
            (process.address, own),
            ("inside:1", inner),
            ("outside:2", outer),
            ("tunnel:3", 0),
        ]:
            request = pb.TicketRequest(address=address, patience=1)
            assert route.admit(request, metadata=route.metadata).port == port


def test_a_ticket_admits_one_connection(rig):
    (process,) = rig.start(1)
    rig.connect()
    with contextlib.closing(Route("", Address.parse(process.address), Dialer(TOKEN))) as route:
        request = route.lane.ticket_request()
        ticket = route.admit(request, metadata=route.metadata)
        request.machine = "another"
        from_afar = route.admit(request, metadata=route.metadata)
        with pytest.raises(Exception, match="UNAUTHENTICATED"):
            route.admit(request)

    def answer_to(secret, frame=None):
        with socket.create_connection(("127.0.0.1", ticket.port), 10) as caller:
            caller.sendall(secret)
            answer = caller.recv(16)
            if frame is not None:
                Connection(caller).send_frame(frame)
                assert caller.recv(1) == b""
            return answer

    assert answer_to(bytes(16)) == b""
    assert answer_to(b"\0" + ticket.proof[1:]) == b""
    assert answer_to(from_afar.secret) == b""  # that one needs TLS
    assert answer_to(ticket.secret, frame=b"\xff not a request") == ticket.proof
    assert answer_to(ticket.secret) == b""
    round_trip(large(1))


def test_the_lane_is_encrypted_and_checks_its_callers(rig, tmp_path):
    files = make_certificates(tmp_path)
    tls = fh.TLS(ca=files.ca, cert=files.cert, key=files.key, mutual=True)
    lane = start_with_lane_relay(rig, tls=tls)
    rig.connect(tls=tls)
    round_trip(large(17))
    assert lane.moved > 34 * MIB
    address = Address.parse(rig.workers[0].address)
    with contextlib.closing(Route("", address, Dialer(TOKEN, tls))) as trusted:
        for lesser in (None, fh.TLS(ca=files.ca)):
            request = pb.TicketRequest(address=str(address), patience=5)
            ticket = trusted.admit(request, metadata=trusted.metadata)
            with pytest.raises(OSError):
                Lane("", address, Dialer(TOKEN, lesser))._dial(Address.parse(lane.address), ticket)


def test_a_read_outwaits_a_long_op_on_the_lane(rig, gate):
    lane = start_with_lane_relay(rig)
    rig.connect(heartbeat_timeout=SHORT)
    x = gate(fh.arange(MIB, device=W0))
    reading = meanwhile(x.numpy)
    gate.wait_until_reached()
    wait_until(lambda: lane.moved > 300)  # many signs of life, over several timeouts
    gate.open()
    assert np.array_equal(reading.result(), np.arange(MIB))
    assert lane.moved > 8 * MIB


@pytest.mark.final_losses
def test_a_worker_that_freezes_midway_is_lost_in_time(rig):
    lane = start_with_lane_relay(rig, heartbeat_timeout=SHORT)
    rig.start(1)  # whose answers show that the client is not offline
    rig.connect(heartbeat_timeout=SHORT)
    x = fh.ones(8 * MIB, device=W0)
    x.handle.wait()
    lane.after(MIB, rig.workers[0].freeze)
    with within(SHORT + GRACE), pytest.raises(errors.WorkerLostError, match=full_name(0)):
        x.numpy()


@pytest.mark.final_losses
@pytest.mark.slow
def test_a_partition_ends_a_transfer_by_itself_in_time(rig):
    """As between two workers, when the client still reaches both and so has no news for them."""
    lane = start_with_lane_relay(rig)
    rig.connect()
    x = fh.ones(MIB, device=W0)
    link, timeout = x.device._link, 8
    export, attachment = moves._export(link, x.handle), link.attachment
    x.handle.wait()
    name = pb.Transfer(
        incarnation=attachment.info.incarnation, session=attachment.attach.session, id=export.id
    )
    dialer = Dialer(TOKEN, heartbeat_timeout=timeout)
    with contextlib.closing(Route(full_name(0), link.route.address, dialer)) as route:
        transfer = Transfer(route, name, np.empty(MIB))
        lane.after(MIB, lambda: (lane.partition(), rig.workers[0].relay.partition()))
        with within(timeout + GRACE):
            assert transfer.read().error.kind == "WorkerLostError"


def test_bad_settings_are_refused(rig, monkeypatch):
    taken = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
    with pytest.raises(errors.UnavailableError, match="for the bulk lane"):
        rig.start(1, lane_port=taken.getsockname()[1])
    with pytest.raises(errors.InvalidArgumentError, match="needs --advertise-external"):
        rig.start(1, advertise_external_lane_port=1)
    monkeypatch.setenv("FARHAND_BULK", "pigeon")
    with pytest.raises(errors.InvalidArgumentError, match="FARHAND_BULK is 'lane' or 'grpc'"):
        rig.start(1)


def test_spare_buffers_give_way_and_expire(rig):
    (process,) = rig.start(1, memory_limit="100MiB", spill_limit=0)
    session = rig.connect()
    resident = psutil.Process(process.daemon.pid).memory_info
    round_trip(large(1))
    idle = resident().rss
    for mebibytes in (60, 60, 61, 90):
        x = fh.asarray(large(mebibytes), device=W0)
        x += 1  # there is no room for this but in place
        assert int(x[-1]) == mebibytes << 17
        del x
        wait_until(lambda: session.stats(W0).live_bytes == 0)
        assert resident().rss < idle + 110 * MIB
    assert float(fh.ones(90 << 17, device=W0)[0]) == 1
    round_trip(large(50))
    wait_until(lambda: resident().rss < idle + 25 * MIB)
