"""Who the daemons let in, as the command line starts them: tokens, health, reflection and TLS."""

import concurrent.futures
import importlib
import stat

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import farhand as fh
from farhand_core.net import auth
from farhand_core.net.addresses import Address
from farhand_core.net.transport import Dialer
from tests.commands import Background, error_of, run, status
from tests.support import W0, W1, make_certificates

TOKEN = "open-sesame-for-the-tests"
ANY_PORT = ("--listen", "127.0.0.1:0")
SERVICES = {"worker": "farhand.v1.Worker", "coordinator": "farhand.v1.Coordinator"}
HEALTH = "grpc.health.v1.Health"
REFLECTION = "grpc.reflection.v1alpha.ServerReflection"


@pytest.fixture
def start(tmp_path):
    with Background(tmp_path) as start:
        yield start


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    """The user's own token, for a user who has none yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config" / "farhand" / "token"


@pytest.fixture(scope="module", params=SERVICES)
def daemon(request, tmp_path_factory):
    """The name of a daemon's service, and a channel to it."""
    with Background(tmp_path_factory.mktemp(request.param)) as start:
        address = start(request.param, *ANY_PORT, FARHAND_TOKEN=TOKEN).ready()
        with Dialer(TOKEN).channel(Address.parse(address)) as channel:
            yield SERVICES[request.param], channel


class WithToken(grpc.StreamStreamClientInterceptor):
    def intercept_stream_stream(self, continuation, details, requests):
        headers = [("authorization", f"Bearer {TOKEN}")]
        return continuation(details._replace(metadata=headers), requests)


def reflect(channel):
    """Returns the services of a daemon, from the descriptors that it serves."""
    database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, WithToken()))
    pool = descriptor_pool.DescriptorPool(database)
    return {name: pool.FindServiceByName(name) for name in database.get_services()}


def test_health_needs_no_token(daemon):
    service, channel = daemon
    check = health_pb2_grpc.HealthStub(channel).Check
    serving = health_pb2.HealthCheckResponse.SERVING
    assert check(health_pb2.HealthCheckRequest(), timeout=20).status == serving
    assert check(health_pb2.HealthCheckRequest(service=service), timeout=20).status == serving


def test_reflection_describes_every_service(daemon):
    service, channel = daemon
    services = reflect(channel)
    assert services.keys() == {service, HEALTH, REFLECTION}
    generated = services[service].file.name.replace(".proto", "_pb2").replace("/", ".")
    expected = importlib.import_module(generated).DESCRIPTOR.pool.FindServiceByName(service)
    assert list(services[service].methods_by_name) == list(expected.methods_by_name)


@pytest.mark.parametrize(
    "header", [None, "Bearer wrong", "Bearer ", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}!"]
)
def test_every_method_but_health_needs_the_token(daemon, header):
    _, channel = daemon
    headers = [] if header is None else [("authorization", header)]
    services = reflect(channel)
    del services[HEALTH]
    paths = [f"/{name}/{method.name}" for name in services for method in services[name].methods]
    assert len(paths) >= 2
    for path in paths:
        # On the wire, every kind of call is a stream each way.
        call = channel.stream_stream(path)(iter([b""]), metadata=headers, timeout=20)
        with pytest.raises(grpc.RpcError) as refusal:
            next(call)
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED, path


def test_loopback_daemons_make_a_private_token_that_clients_find(start, token_file):
    coordinator, worker = start("coordinator", *ANY_PORT), start("worker", *ANY_PORT)
    spec = {"worker": [worker.ready()]}
    for target in (coordinator.ready(), spec):
        fh.connect(target).close()
        with pytest.raises(fh.errors.AuthenticationError):
            fh.connect(target, token="wrong")
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    assert stat.S_IMODE(token_file.parent.stat().st_mode) == 0o700
    assert token_file.read_text() not in coordinator.output + worker.output


def test_daemons_that_start_together_agree_on_the_token(token_file):
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        for _ in range(20):
            token_file.unlink(missing_ok=True)
            tokens = pool.map(auth.server_token, [Address("127.0.0.1", 0)] * 16, [None] * 16)
            assert set(tokens) == {token_file.read_text()}
    assert list(token_file.parent.iterdir()) == [token_file]


def test_the_users_token_is_for_loopback_only(token_file):
    headers = (("authorization", f"Bearer {auth.server_token(Address('::1', 0), None)}"),)
    for host in ("127.0.0.1", "127.8.9.10", "::1", "localhost"):
        assert auth.call_metadata(Address(host, 1), None) == headers
    for host in ("192.0.2.1", "0.0.0.0", "localhost.example", "127.0.0.1.example"):
        assert auth.call_metadata(Address(host, 1), None) == ()


@pytest.mark.parametrize("command", SERVICES)
def test_any_other_bind_needs_a_token_or_no_auth(command):
    line = error_of(run(command, "--listen", "0.0.0.0:0"))
    assert "FARHAND_TOKEN" in line
    assert "--no-auth" in line


def test_a_token_or_no_auth_allows_any_bind():
    everywhere = Address("0.0.0.0", 0)
    assert auth.server_token(everywhere, TOKEN) == TOKEN
    assert auth.server_token(everywhere, None, no_auth=True) is None
    with pytest.raises(ValueError, match="not both"):
        auth.server_token(everywhere, TOKEN, no_auth=True)


def test_no_auth_lets_anyone_in_and_warns(start, token_file):
    coordinator = start("coordinator", *ANY_PORT, "--no-auth")
    worker = start("worker", "--coordinator", coordinator.ready(), FARHAND_NO_AUTH="1")
    worker.ready()
    with fh.connect(coordinator.ready()):
        assert fh.ones((), device=W0).numpy() == 1
    assert not token_file.exists()
    assert all("WARNING" in daemon.output for daemon in (coordinator, worker))


def test_a_worker_with_the_wrong_token_says_so(cluster):
    line = error_of(run("worker", "--task", 9, "--coordinator", cluster.address, "--token", TOKEN))
    assert f"{cluster.address} failed: missing or wrong token" in line


def test_half_a_tls_setup_is_an_error():
    assert "give a CA" in error_of(run("worker", *ANY_PORT, "--tls-mutual"))
    line = error_of(run("coordinator", *ANY_PORT, "--tls-ca", "ca.pem"))
    assert "needs --tls-cert and --tls-key" in line


@pytest.mark.slow
def test_mutual_tls_on_every_link(start, tmp_path):
    files = make_certificates(tmp_path / "tls")
    tls = ("--tls-ca", files.ca, "--tls-cert", files.cert, "--tls-key", files.key)
    address = start("coordinator", *ANY_PORT, *tls, "--tls-mutual").ready()
    workers = [
        start("worker", "--task", task, "--coordinator", address, *tls, "--tls-mutual")
        for task in (0, 1)
    ]
    addresses = [worker.ready() for worker in workers]

    with fh.connect(address, tls=fh.TLS(ca=files.ca, cert=files.cert, key=files.key)):
        assert fh.sum(fh.ones(1 << 18, device=W0).to_device(W1)).numpy() == 1 << 18
    assert [task["state"] for task in status(address, *tls).values()] == ["alive", "alive"]
    assert run("health", addresses[0], *tls).returncode == 0

    for target in (address, {"worker": addresses}):
        for lacking in (None, fh.TLS(ca=files.ca)):
            with pytest.raises(fh.errors.AuthenticationError, match="TLS"):
                fh.connect(target, tls=lacking)


@pytest.mark.parametrize("command", SERVICES)
def test_a_short_token_is_refused(command):
    assert "openssl rand -hex 32" in error_of(run(command, *ANY_PORT, "--token", "sesame"))


def test_no_tls_is_a_flag_of_daemons_and_callers(start):
    flags = "--token", TOKEN, "--no-tls"
    address = start("coordinator", *ANY_PORT, *flags).ready()
    worker = start("worker", "--coordinator", address, *flags)
    assert run("health", worker.ready()).returncode == 0
    assert "is in clear" in worker.output
    assert [task["state"] for task in status(address, *flags).values()] == ["alive"]
    assert "FARHAND_NO_TLS=1" in error_of(run("status", address, "--token", TOKEN))
