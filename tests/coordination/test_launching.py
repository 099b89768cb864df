"""A `LocalCluster` beside others."""

import pytest

import farhand as fh
from tests.support import W0


def test_a_cluster_whose_port_is_taken_leaves_the_one_that_has_it_alone(
    cluster, session, monkeypatch
):
    # A worker that starts at all would ask the other cluster for a name.
    monkeypatch.setattr(fh.LocalCluster, "_start_worker", lambda *_: pytest.fail("one started"))
    x = fh.ones(2, device=W0)
    with pytest.raises(fh.errors.UnavailableError, match="can't listen"):
        fh.LocalCluster(1, port=int(cluster.address.rpartition(":")[2]), token=cluster.token)
    assert x.numpy().tolist() == [1, 1]


def test_a_third_cluster_points_out_those_that_still_run(caplog):
    with fh.LocalCluster(0) as first, fh.LocalCluster(0) as second, fh.LocalCluster(0):
        assert first.address in caplog.text
        assert second.address in caplog.text


@pytest.mark.parametrize(
    "keyword", [{"port": "7470"}, {"dashboard_port": True}, {"token": 1}, {"tls": "ca.pem"}]
)
def test_a_keyword_of_the_wrong_kind_is_named(keyword):
    with pytest.raises(fh.errors.FarhandError, match=f"^{next(iter(keyword))} is"):
        fh.LocalCluster(0, **keyword)
