"""`RayCluster` on three Ray nodes, from Ray's own test rig. `make test-clusters` runs this."""

import os

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import farhand as fh
from tests.clusters.hosts import SANDBOX
from tests.clusters.on_ray import works
from tests.support import W0, W1, wait_until

pytestmark = pytest.mark.skipif(SANDBOX not in os.environ, reason="use `make test-clusters`")


@pytest.fixture(scope="module")
def rig():
    rig = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        for _ in range(2):
            rig.add_node(num_cpus=2)
        ray.init(rig.address)
        yield rig
    finally:
        ray.shutdown()
        rig.shutdown()


@pytest.fixture(scope="module")
def cluster(rig):
    with fh.RayCluster(2) as cluster:
        yield cluster


@pytest.mark.timeout(300)
def test_workers_are_spread_and_move_when_their_node_dies(rig, cluster):
    nodes = {node.all_processes["raylet"][0].process.pid: node for node in rig.worker_nodes}

    def node_of(task):
        (node,) = (
            nodes[p.pid] for p in psutil.Process(cluster.pid(task)).parents() if p.pid in nodes
        )
        return node

    with fh.connect(cluster):
        survivor, doomed = node_of(W0), node_of(W1)
        assert survivor is not doomed
        worker = psutil.Process(cluster.pid(W1))
        rig.remove_node(doomed, allow_graceful=False)
        worker.wait(60)
        assert node_of(W1) is survivor
        wait_until(lambda: works(W1), 60)
