"""TLS from the token: whom a caller trusts, and that only its own settings make it go in clear."""

import concurrent.futures
import contextlib
import socket

import grpc
import numpy as np
import psutil
import pytest
from cryptography import x509

import farhand as fh
from farhand._cli.groups import Certificates
from farhand.errors import AuthenticationError, InvalidArgumentError
from farhand_core.net import auth, certificates, tls, tls_stream
from farhand_core.net.addresses import Address
from farhand_core.net.stream import Break
from farhand_core.net.tls import Credentials
from farhand_core.net.transport import Dialer, classify
from farhand_core.transfer import lane
from farhand_core.transfer.errands import Route
from tests.collectives.support import start_with_lane_relay
from tests.faults.rig import TOKEN, large
from tests.support import W0

OTHER_TOKEN = "the-token-of-another-cluster"


@pytest.fixture
def own_token(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("FARHAND_TOKEN", raising=False)
    return auth.server_token(Address("127.0.0.1", 0), None)


@contextlib.contextmanager
def stranger(credentials):
    """Yields the address of another program's gRPC server, and the calls that it gets."""
    calls = []

    class Recorder(grpc.GenericRpcHandler):
        def service(self, call):
            calls.append(call)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, handlers=[Recorder()])
        if credentials:
            port = server.add_secure_port("127.0.0.1:0", credentials.for_server())
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}", calls
        finally:
            server.stop(0).wait()


@pytest.mark.parametrize("kind", ["spec", "coordinator"])
@pytest.mark.parametrize(
    ("token", "advice"), [(None, "FARHAND_NO_TLS=1"), (OTHER_TOKEN, "wrong token")]
)
def test_another_program_on_the_port_gets_no_call(own_token, kind, token, advice):
    with stranger(Credentials.of_server(None, token)) as (address, calls):
        with pytest.raises(AuthenticationError, match=f"{address}.*{advice}"):
            fh.connect({"worker": [address]} if kind == "spec" else address)
        assert calls == []


def test_a_token_that_appears_after_a_channel_in_clear_is_not_sent(own_token):
    address = Address("127.0.0.1", 1)
    auth.token_path().unlink()
    dialer = Dialer().towards(address)
    auth.token_path().write_text(own_token)
    assert (dialer.credentials(address), dialer.metadata(address)) == (None, ())


@pytest.mark.final_losses
def test_a_successor_with_another_token_is_not_waited_for(rig):
    (worker,) = rig.start(1)
    rig.connect()
    x = fh.ones(2, device=W0)
    assert x.tolist() == [1, 1]
    worker.settings["token"] = OTHER_TOKEN
    worker.restart()
    with pytest.raises(fh.errors.WorkerLostError):
        (x + 1).numpy()


def test_a_handshake_that_gets_no_answer_is_silence_and_not_a_cut():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        channel = Dialer(TOKEN, heartbeat_timeout=0.2).channel(Address(*silent.getsockname()))
        with channel, pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary("/any/call")(b"")
    assert classify(raised.value) is Break.SILENT


def test_both_ends_must_ask_for_clear(rig, shared, monkeypatch):
    rig.start(1, tls=False)
    with pytest.raises(AuthenticationError, match="doesn't use TLS"):
        rig.connect()
    monkeypatch.setenv("FARHAND_NO_TLS", "1")
    with pytest.raises(AuthenticationError, match="has TLS turned off"):
        rig.connect(shared.spec)
    rig.connect()
    assert np.array_equal(fh.asarray(large(1), device=W0).numpy(), large(1))


def test_certificates_and_clear_exclude_each_other(monkeypatch):
    monkeypatch.setenv("FARHAND_NO_TLS", "0")
    assert tls.from_environment() is None
    monkeypatch.setenv("FARHAND_NO_TLS", "1")
    monkeypatch.setenv("FARHAND_TLS_CA", "ca.pem")
    with pytest.raises(InvalidArgumentError, match="not both"):
        tls.from_environment()


@pytest.mark.parametrize(("field", "value"), [("ca", "ca.pem"), ("server_name", "head")])
def test_a_variable_alone_means_to_connect_what_it_does_to_a_command(monkeypatch, field, value):
    monkeypatch.setenv(f"FARHAND_TLS_{field.upper()}", value)
    chosen = Certificates(**{f"tls_{field}": value}).choose()
    assert tls.from_environment() == chosen == fh.TLS(**{field: value})


def test_a_short_token_is_refused(own_token):
    advice = r"short enough to guess.*openssl rand -hex 32"
    with pytest.raises(InvalidArgumentError, match=advice):
        fh.LocalCluster(1, token="x" * (auth.MIN_TOKEN_LENGTH - 1))
    auth.token_path().write_text("sesame")
    with pytest.raises(InvalidArgumentError, match=f"{auth.token_path()} is {advice}"):
        auth.server_token(Address("127.0.0.1", 0), None)


def test_the_authority_is_the_tokens_and_each_certificate_is_fresh():
    """Daemons and clients of different releases must derive one key."""
    key = x509.load_pem_x509_certificate(certificates.authority(TOKEN).encode()).public_key()
    assert f"{key.public_numbers().x:x}"[:16] == "aa60f0e5a6443ec1"
    assert certificates.identity(TOKEN).key != certificates.identity(TOKEN).key


def test_a_launched_worker_does_not_load_cryptography(shared):
    maps = psutil.Process(shared.workers[0].daemon.pid).memory_maps()
    assert not any("cryptography" in each.path for each in maps)


@pytest.mark.parametrize("way", ["direct", "another machine", "another host", "mapped port"])
def test_only_a_lane_that_stays_on_the_machine_is_in_clear(rig, monkeypatch, way):
    if way == "mapped port":
        start_with_lane_relay(rig)
    else:
        rig.start(1)
    if way == "another machine":  # as when it dials 127.0.0.1 for a container's published port
        monkeypatch.setattr(lane, "machine", lambda: "elsewhere")
    if way == "another host":  # which leads back here
        monkeypatch.setattr(lane.Connection, "is_local", False)
    address = Address.parse(rig.workers[0].address)
    with contextlib.closing(Route("", address, Dialer(TOKEN))) as route:
        ticket = route.admit(route.lane.ticket_request(), metadata=route.metadata)
        with contextlib.closing(route.lane.open(ticket)) as connection:
            assert (connection._tls is None) == (way == "direct")


def test_a_fetch_that_starves_on_the_lane_goes_on_over_grpc(rig, monkeypatch):
    relay = start_with_lane_relay(rig)
    rig.connect()
    x = fh.asarray(large(20), device=W0)
    before = relay.moved
    monkeypatch.setattr(tls_stream, "_SLOW_RECORD_SECONDS", 0)
    assert np.array_equal(x.numpy(), large(20))
    assert relay.moved > before and rig.workers[0].relay.moved > 19 << 20


def test_no_socket_call_passes_the_limit(rig, monkeypatch):
    """macOS has one, of 2 GiB."""
    sizes = []

    class Measured(lane.socket.socket):
        def sendall(self, data):
            sizes.append(len(data))
            super().sendall(data)

        def recv_into(self, target, nbytes=0, flags=0):
            sizes.append(nbytes or len(target))
            return super().recv_into(target, nbytes, flags)

    def dial(address, timeout):
        sock = Measured()
        sock.connect(address)
        return sock

    rig.start(1)
    rig.connect()
    monkeypatch.setattr(lane, "_MAX_CALL_BYTES", 100_000)
    monkeypatch.setattr(lane.socket, "create_connection", dial)
    assert np.array_equal(fh.asarray(large(1), device=W0).numpy(), large(1))
    assert max(sizes) == 100_000
