"""What `RayCluster` does without a Ray. `on_ray.py` has the rest."""

import importlib.util
import subprocess
import sys

import pytest

import farhand as fh


def test_importing_farhand_does_not_import_ray():
    script = "import sys, farhand; farhand.RayCluster; sys.exit('ray' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", script], timeout=60) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs Ray: install"),
        ({"workers": -1}, "count of 0 or more"),
        ({"threads": 0}, "threads is 1 or more"),
        ({"memory_limit": "lots"}, "amount of memory"),
        ({"start_timeout": 0}, "start_timeout"),
        ({"actor_options": ["num_gpus"]}, "actor_options is a dict"),
    ],
)
def test_mistakes_are_named_before_ray_is_needed(monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fh.errors.FarhandError, match=message):
        fh.RayCluster(**arguments)


def test_a_ray_client_connection_is_refused():
    """It runs in a process of its own, to keep Ray's import out of this one."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    script = (
        "import ray, farhand\n"
        "ray.is_initialized = ray.util.client.ray.is_connected = lambda: True\n"
        "farhand.RayCluster(1)\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "RayCluster can't work through ray://" in result.stderr
