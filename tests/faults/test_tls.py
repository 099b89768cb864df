"""TLS and mutual TLS on every link, and the errors for each way of getting them wrong."""

import dataclasses

import numpy as np
import pytest

import farhand as fh
from farhand import TLS
from farhand.errors import AuthenticationError
from tests.faults.rig import HOUR, Rig, large
from tests.support import W0, W1, make_certificates


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return TLS(**vars(make_certificates(tmp_path_factory.mktemp("ours"))))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return TLS(**vars(make_certificates(tmp_path_factory.mktemp("theirs"))))


@pytest.fixture(scope="module")
def mutual(ours):
    with Rig() as rig:
        rig.start(2, coordinator=True, relayed=True, tls=dataclasses.replace(ours, mutual=True))
        yield rig


def round_trip():
    return np.array_equal(fh.asarray(large(), device=W0).to_device(W1).numpy(), large())


def test_tls_with_no_client_certificate(ours):
    with fh.LocalCluster(2, tls=ours) as cluster:
        with fh.connect(cluster.address, token=cluster.token, tls=TLS(ca=ours.ca)):
            assert round_trip()
        with fh.connect(cluster):
            assert round_trip()


def test_mutual_tls_carries_every_link_across_cuts(mutual, ours):
    with mutual.borrowed() as rig:
        rig.connect(tls=ours)
        assert round_trip()
        for worker in rig.workers:
            worker.relay.after(3 << 20, worker.relay.cut)
        assert round_trip()


@pytest.mark.parametrize("kind", ["spec", "coordinator"])
@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (lambda ours, theirs: dataclasses.replace(ours, ca=theirs.ca), "Check the CA"),
        (lambda ours, theirs: TLS(), "Check the CA"),
        (lambda ours, theirs: TLS(ca=ours.ca), "requires a client certificate"),
        (lambda ours, theirs: dataclasses.replace(theirs, ca=ours.ca), "refused this process's"),
        (lambda ours, theirs: dataclasses.replace(ours, key=theirs.key), "key doesn't match"),
        (lambda ours, theirs: dataclasses.replace(ours, server_name="other"), "another name"),
        (lambda ours, theirs: None, "pass tls="),
    ],
)
def test_a_mistake_is_named_at_once(mutual, ours, theirs, kind, settings, advice):
    address = (mutual.workers[0] if kind == "spec" else mutual.coordinator).address
    target = {"worker": [address]} if kind == "spec" else address
    with pytest.raises(AuthenticationError, match=f"{address}.*{advice}"):
        mutual.connect(target, tls=settings(ours, theirs), timeout=HOUR)


@pytest.mark.parametrize("kind", ["spec", "coordinator"])
def test_own_certificates_to_a_daemon_with_the_tokens(shared, ours, kind):
    target = shared.spec if kind == "spec" else shared.target
    with pytest.raises(AuthenticationError, match="Check the CA"):
        shared.connect(target, tls=ours, timeout=HOUR)


def test_a_worker_that_does_not_trust_its_peer_says_so(rig, ours, theirs):
    rig.start(1, tls=ours)
    rig.start(1, tls=dataclasses.replace(ours, ca=theirs.ca))
    rig.connect(tls=ours, heartbeat_timeout=HOUR)
    for _ in range(2):
        with pytest.raises(AuthenticationError, match="Check the CA"):
            round_trip()
    assert fh.ones(2, device=W1).to_device(W0).numpy().tolist() == [1, 1]


def test_a_worker_that_the_coordinator_does_not_trust_exits_and_says_so(mutual, ours, theirs):
    with mutual.borrowed() as rig, pytest.raises(AuthenticationError, match="refused this process"):
        rig.start(1, tls=dataclasses.replace(theirs, ca=ours.ca))
