"""What a worker makes of CuPy, tried on a stand-in. `test_gpu.py` needs a real card."""

import logging
import os
import sys

import numpy as np
import psutil
import pytest

import farhand as fh
from farhand._runtime import local
from farhand_core.memory.caches import Cache
from farhand_core.names import LOCAL_TASK
from farhand_core.ops.base.plan import Plan
from farhand_server.hardware import devices
from farhand_server.hardware.cupy_arrays import CupyArrays
from tests.support import W0
from tests.worker import stand_in_cupy
from tests.worker.card_cases import DTYPES, PROGRAMS, assert_same, operand, outcome


@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_give_what_they_give_with_numpy(name, monkeypatch):
    expected = [outcome(PROGRAMS[name], operand(dtype)) for dtype in DTYPES]
    assert any(isinstance(each, np.ndarray) for each in expected)
    xp = CupyArrays(stand_in_cupy.module())
    monkeypatch.setattr(local, "_plans", Cache())
    monkeypatch.setattr(local, "Plan", lambda op, specs, attrs, _: Plan(op, specs, attrs, xp))
    for dtype, wanted in zip(DTYPES, expected, strict=True):
        assert_same(outcome(PROGRAMS[name], operand(dtype)), wanted)


@pytest.fixture
def discover(tmp_path, monkeypatch):
    """Installs a module `cupy` that is made by the given expression, and looks for cards."""
    environment = {name: value for name, value in os.environ.items() if "CUPY" not in name}
    monkeypatch.setattr(os, "environ", environment | {"CUPY_CACHE_DIR": str(tmp_path / "cache")})

    def discover(expression):
        (tmp_path / "cupy.py").write_text(
            "import sys\nfrom tests.worker.stand_in_cupy import module\n"
            f"sys.modules[__name__] = {expression}"
        )
        monkeypatch.syspath_prepend(tmp_path)
        return devices.discover(LOCAL_TASK, 1000)[1:]

    yield discover
    sys.modules.pop("cupy", None)


@pytest.mark.parametrize(
    ("limit", "expected"), [(None, [900, 3600]), ("25%", [225, 900]), ("2000", [900, 1800])]
)
def test_tensors_may_fill_most_of_what_cupy_may(discover, limit, expected):
    if limit:
        os.environ["CUPY_GPU_MEMORY_LIMIT"] = limit
    assert [card.memory.limit for card in discover("module([1000, 4000])")] == expected
    assert "CUPY_CACHE_IN_MEMORY" not in os.environ


def test_the_workers_of_a_local_cluster_share_each_card(cluster):
    expected = os.environ.get("CUPY_GPU_MEMORY_LIMIT", "33.3333%")
    assert psutil.Process(cluster.pid(W0)).environ()["CUPY_GPU_MEMORY_LIMIT"] == expected


@pytest.mark.parametrize(
    ("expression", "warning"),
    [
        ("__import__('libcudart')", "No module named 'libcudart'"),
        ("open('/')", "Is a directory"),
        ("module([1], status=35)", "CUDA's error 35"),
        ("module([1], version='13.6.0')", "not 14 or newer"),
        ("module([1], status=100)", ""),
    ],
)
def test_a_broken_cupy_is_named(discover, caplog, expression, warning):
    with caplog.at_level(logging.WARNING, "farhand.worker"):
        assert discover(expression) == []
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


def test_kernels_stay_in_memory_where_their_folder_cannot_be_made(discover, tmp_path):
    (tmp_path / "cache").touch()
    os.environ["CUPY_CACHE_DIR"] += "/kernels"
    assert len(discover("module([1000])")) == 1
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1"


def test_a_strided_array_passes_between_cards(discover):
    (card,) = discover("module([1000])")
    strided = np.arange(6).view(stand_in_cupy.OnOtherCard)[::2]
    assert fh.asarray(card.copy_in(strided)).tolist() == [0, 2, 4]
