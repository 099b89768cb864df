"""Many real workers in one process, since as many processes would take gigabytes."""

import sys

from farhand_coordination.agent import Agent
from farhand_core.net import transport
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Credentials
from farhand_server import daemon
from farhand_server.config import WorkerConfig
from farhand_server.serving.service import WorkerService
from farhand_server.serving.succession import Succession
from farhand_server.transfer.directory import Directory


def start(number, coordinator, token):
    config = WorkerConfig(task=number, memory_limit="64MiB", threads=1, spill_limit=0)
    dialer = transport.Dialer(token, heartbeat_timeout=120)
    worker = daemon._make_worker(config, dialer, Directory())
    service = WorkerService(worker, Succession(worker, 120, 1, bool))
    server, _ = daemon._make_server(service, token, 120)
    bound = transport.listen(server, Address("127.0.0.1", 0), Credentials.of_server(None, token))
    server.start()
    agent = Agent(coordinator, dialer, member=daemon._member(worker, config, bound))
    agent._start()
    return server, agent


if __name__ == "__main__":
    count, *cluster = sys.argv[1:]
    sys.setswitchinterval = lambda seconds: None  # a worker's short one is for a GIL of its own
    workers = [start(number, *cluster) for number in range(int(count))]
    print("started")
    for line in sys.stdin:
        workers[int(line)][1]._close(patience=60)
