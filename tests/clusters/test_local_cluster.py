"""`LocalCluster` and the forms of `connect`."""

import json

import psutil
import pytest

import farhand as fh
from farhand_server.hardware.machine import BLAS_THREAD_VARIABLES, core_count
from tests.support import W0, W1


def test_every_form_of_target(cluster, tmp_path, monkeypatch):
    path = tmp_path / "cluster.json"
    path.write_text(json.dumps(cluster.spec.as_dict()))
    monkeypatch.setenv("FARHAND_TOKEN", cluster.token)
    monkeypatch.setenv("FARHAND_COORDINATOR", cluster.address)
    for target in (None, cluster.address, cluster.spec, cluster.spec.as_dict(), path, str(path)):
        with fh.connect(target):
            assert fh.ones(2, device=W0).to_device(W1).tolist() == [1, 1]


def test_connect_says_what_it_needs(cluster):
    with pytest.raises(ValueError, match="FARHAND_COORDINATOR"):
        fh.connect()
    with pytest.raises(ValueError, match="timeout"):
        fh.connect(cluster, timeout=-1)
    with pytest.raises(fh.errors.AuthenticationError):
        fh.connect(cluster.spec, token="wrong")
    swapped = {"worker": cluster.spec.as_dict()["worker"][::-1]}
    with pytest.raises(ValueError, match="the worker there is /job:worker/replica:0/task:1"):
        fh.connect(swapped, token=cluster.token)


@pytest.mark.fresh_processes
@pytest.mark.parametrize("users_own", [None, "3"])
def test_blas_threads_are_shared_out_unless_the_user_set_them(monkeypatch, users_own):
    for name in BLAS_THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if users_own:
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", users_own)
    with fh.LocalCluster(2) as cluster:
        found = psutil.Process(cluster.pid(W1)).environ()["OPENBLAS_NUM_THREADS"]
    assert found == (users_own or str(max(1, core_count() // 2)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": -1}, "count of 0 or more"),
        ({"workers": {"my job": 1}}, "not a job name"),
        ({"memory_limit": "lots"}, "amount of memory"),
        ({"workers": 1, "plugins": ["no_such_module"]}, "didn't start.*no_such_module"),
    ],
)
def test_bad_settings_raise_and_leave_no_process(arguments, message):
    with pytest.raises(fh.errors.FarhandError, match=message):
        fh.LocalCluster(**arguments)
