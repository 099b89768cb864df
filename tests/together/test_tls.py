"""The bulk lane under TLS, seen from the wire through relays that keep what they forward."""

import contextlib
import dataclasses
import socket

import numpy as np
import pytest

import farhand as fh
from farhand import collectives
from farhand.testing._relay import Relay
from tests.faults.rig import Rig
from tests.support import W0, W1, free_port, make_certificates

PHRASE = b"a private tensor"
MIB = 1 << 20


class Tap(Relay):
    """A relay that keeps what it forwards, in `seen`."""

    def __init__(self, target):
        self.seen = bytearray()
        super().__init__(target)

    def _pump(self, source, sink, is_reply=False):
        super()._pump(Recorded(source, self.seen), sink, is_reply)

    def _drop(self, end):
        super()._drop(end.end if isinstance(end, Recorded) else end)


@dataclasses.dataclass
class Recorded:
    end: socket.socket
    seen: bytearray

    def recv(self, nbytes):
        data = self.end.recv(nbytes)
        self.seen += data
        return data


class Wire(Rig):
    """Two workers, each with a relay before its gRPC port and a tap before its lane."""

    def __init__(self, tls):
        super().__init__()
        self.tls, self.taps = tls, []

    def start_tapped(self):
        port = free_port()
        tap = self.enter_context(contextlib.closing(Tap(f"127.0.0.1:{port}")))
        self.taps.append(tap)
        advertised = int(tap.address.rpartition(":")[2])
        self.start(1, relayed=True, lane_port=port, advertise_lane_port=advertised, tls=self.tls)

    def watch(self, session, action, *arguments):
        """Returns the result of `action`, the lanes' traffic, and the size of gRPC's."""
        for tap in self.taps:
            tap.seen.clear()
        before = sum(worker.relay.moved for worker in self.workers)
        result = action(*arguments)
        session.sync()
        over_grpc = sum(worker.relay.moved for worker in self.workers) - before
        return result, b"".join(tap.seen for tap in self.taps), over_grpc


@pytest.fixture(scope="module", params=["plain", "token", "tls", "mutual"])
def wire(request, tmp_path_factory):
    files = make_certificates(tmp_path_factory.mktemp("certificates"))
    tls = fh.TLS(**vars(files), mutual=request.param == "mutual")
    with Wire({"plain": False, "token": None}.get(request.param, tls)) as wire:
        for _ in range(2):
            wire.start_tapped()
        yield wire


@pytest.fixture
def session(wire):
    # Only mutual TLS asks a certificate of the client.
    tls = wire.tls if not wire.tls or wire.tls.mutual else fh.TLS(ca=wire.tls.ca)
    with wire.borrowed() as rig:
        yield rig.connect(tls=tls)


def private(nbytes):
    """Returns bytes in which the phrase alternates with a count, so that their order shows."""
    rows = np.zeros((nbytes // 32, 4), np.uint64)
    rows[:, :2] = np.frombuffer(PHRASE, np.uint64)
    rows[:, 2] = np.arange(len(rows))
    return rows


@fh.function
def across(x):
    flipped = ~x
    with fh.device(W1):
        return ~flipped


MOVES = {
    "put": lambda array, x: [fh.asarray(array, device=W1)],
    "get": lambda array, x: [x.numpy()],
    "copy": lambda array, x: [x.to_device(W1)],
    "function": lambda array, x: [across(x)],
    "collective": lambda array, x: collectives.all_reduce([x, fh.zeros_like(x, device=W1)]),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.sampled
def test_tensors_take_the_lane_and_can_be_read_there_only_without_tls(wire, session, move):
    array = private(MIB)
    x = fh.asarray(array, device=W0)
    results, on_lanes, over_grpc = wire.watch(session, MOVES[move], array, x)
    assert len(on_lanes) >= MIB and over_grpc < MIB / 20
    assert (PHRASE in on_lanes) == (wire.tls is False)
    for result in results:
        np.testing.assert_array_equal(result, array)


@pytest.mark.sampled
def test_a_striped_transfer_resumes_on_the_lane_after_each_cut(wire, session):
    array = private(17 * MIB)
    x, cuts = array, []
    for tap, move in [
        (wire.taps[0], lambda x: fh.asarray(x, device=W0)),
        (wire.taps[0], lambda x: x.to_device(W1)),
        (wire.taps[1], lambda x: x.numpy()),
    ]:
        tap.after(5 * MIB + 3, lambda tap=tap: cuts.append(tap.cut()))
        x, on_lanes, over_grpc = wire.watch(session, move, x)
        assert over_grpc < MIB / 20
        assert (PHRASE in on_lanes) == (wire.tls is False)
    assert cuts == [True] * 3
    assert np.array_equal(x, array)
