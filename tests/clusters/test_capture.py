"""What a capture between hosts shows, with only a token set and with `--no-tls`."""

import contextlib
import os
import secrets
import shutil

import pytest

from tests.clusters.hosts import can_make_namespaces
from tests.clusters.network import Network
from tests.support import wait_until

pytestmark = pytest.mark.slow

TOKEN = secrets.token_hex(32)
MOVES = ["op", "small fetch", "upload", "fetch", "copy", "collective", "ranks' collective"]
END = "the end of the capture"

# Each move has a phrase, which crosses the network in that move alone. Otherwise it is negated.
RANK = """
import os, socket
import numpy as np
import farhand as fh

W0, W1 = "/job:worker/task:0", "/job:worker/task:1"
SMALL, LARGE = 1 << 10, 1 << 19

def phrase(move, nbytes=LARGE):
    return np.resize(np.frombuffer(f"<{move}>".encode(), np.uint8), nbytes)

def on_worker(array):
    return ~fh.asarray(~array, device=W0)

def holds(tensor, array):
    return np.array_equal(~(~tensor).numpy(), array)

with fh.connect(timeout=60) as session:
    world = session.manager.enable_collective_ops(timeout=60)
    array = phrase("ranks' collective")
    assert holds(fh.collectives.all_reduce(fh.asarray(array * world.rank)), array)
    if world.rank == 0:
        session.manager.coordination_agent.wait_for_all_tasks({"worker": 2}, timeout=60)
        array = phrase("op", SMALL)
        assert holds(fh.zeros(SMALL, dtype=fh.uint8, device=W0) + array, array)
        array = phrase("upload")
        assert holds(fh.asarray(array, device=W0), array)
        for array in phrase("small fetch", SMALL), phrase("fetch"):
            assert np.array_equal(on_worker(array).numpy(), array)
        array = phrase("copy")
        assert holds(on_worker(array).to_device(W1), array)
        array = phrase("collective")
        parts = [on_worker(array), fh.zeros(LARGE, dtype=fh.uint8, device=W1)]
        assert all(holds(total, array) for total in fh.collectives.all_reduce(parts))
    session.manager.coordination_agent.barrier("done", tasks="/job:client", timeout=60)
if world.rank == 0:
    socket.socket(type=socket.SOCK_DGRAM).sendto(os.environ["END"].encode(), ("n0", 9))
"""


@pytest.fixture
def network(tmp_path):
    if not (can_make_namespaces() and shutil.which("nft") and shutil.which("tcpdump")):
        assert not os.environ.get("CI") or os.geteuid() != 0
        pytest.skip("this needs root on Linux, with unshare, ip, nft and tcpdump")
    with contextlib.closing(Network(tmp_path, ["n0", "n1", "laptop"])) as network:
        yield network


def capture(network, file, variables):
    """Returns every packet between the hosts, from the daemons' start to the clients' end."""
    # With --immediate-mode each packet would take a large slot, and a stall would overrun them.
    options = ["-i", "hub", "-n", "-Z", "root", "-B", "65536", "-U"]
    tcpdump = network.start(Network.MACHINE, ["tcpdump", *options, "-w", str(file)], {})
    wait_until(lambda: "listening on hub" in network.logs(), 60, explain=network.logs)

    variables = variables | {"FARHAND_TOKEN": TOKEN, "FARHAND_COORDINATOR": "n0:7470"}
    network.start("n0", ["farhand", "coordinator", "--listen=0.0.0.0:7470"], variables)
    for task in range(2):
        worker = ["farhand", "worker", f"--task={task}", "--listen=0.0.0.0:7471"]
        network.start(f"n{task}", worker, variables)
    variables |= {"FARHAND_WORLD_SIZE": "2", "END": END}
    ranks = [
        network.start(host, ["python", "-c", RANK], variables | {"FARHAND_RANK": str(rank)})
        for rank, host in enumerate(["laptop", "n1"])
    ]
    assert [rank.wait(100) for rank in ranks] == [0, 0], network.logs()

    wait_until(lambda: END.encode() in file.read_bytes(), 60, explain=network.logs)
    tcpdump.terminate()
    tcpdump.wait(20)
    assert "\n0 packets dropped by kernel" in network.logs()
    return file.read_bytes()


def readable(packets):
    # Twice over, or random bytes might spell a short one.
    found = [move for move in MOVES if 2 * f"<{move}>".encode() in packets]
    return ["token", *found] if TOKEN.encode() in packets else found


@pytest.mark.parametrize("bulk", ["lane", "grpc"])
def test_with_only_a_token_nothing_can_be_read(network, tmp_path, bulk):
    packets = capture(network, tmp_path / "packets", {"FARHAND_BULK": bulk})
    assert len(packets) > 4 << 20
    assert readable(packets) == []
    assert "WARNING" not in network.logs() and "can't use the bulk lane" not in network.logs()


def test_under_no_tls_everything_can(network, tmp_path):
    packets = capture(network, tmp_path / "packets", {"FARHAND_NO_TLS": "1"})
    assert readable(packets) == ["token", *MOVES]
    assert network.logs().count("is in clear") == 3


LOOK = """
import http.client, os, socket, ssl
from farhand_core.net import auth, certificates

token = os.environ["FARHAND_TOKEN"]
context = ssl.create_default_context(cadata=certificates.authority(token))
for port, path in (8000, "/state"), (9000, "/metrics"):
    for secret, is_encrypted in (token, False), (auth.view_key(token), False), (token, True):
        page = http.client.HTTPConnection("n0", port)
        page.connect()
        if is_encrypted:
            page.sock = context.wrap_socket(page.sock, server_hostname="farhand")
        page.request("GET", path, headers={"Authorization": f"Bearer {secret}"})
        print(page.getresponse().status)
"""


def test_pages_take_only_the_view_key_in_clear_from_another_machine(network):
    variables = {"FARHAND_TOKEN": TOKEN}
    flags = ["--listen=0.0.0.0:7470", "--dashboard=0.0.0.0:8000", "--metrics=0.0.0.0:9000"]
    network.start("n0", ["farhand", "coordinator", *flags], variables)
    wait_until(lambda: "is listening" in network.logs(), 60, explain=network.logs)
    statuses = network.output("laptop", ["python", "-c", LOOK], variables).split()
    assert statuses == ["401", "200", "200"] * 2
