"""What `RayCluster` does without a Ray. `on_ray.py` has the rest."""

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
