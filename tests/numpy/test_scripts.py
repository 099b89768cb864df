"""Ordinary scripts give NumPy's results with only their imports changed, and download nothing."""

import re
from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from tests.support import W0

SCRIPTS = sorted((Path(__file__).parent / "scripts").glob("*.py"))


def run(script, module):
    source = re.sub(r"(?m)^(import|from) numpy\b", rf"\1 {module}", script.read_text())
    exec(compile(source, script, "exec"), scope := {})
    return scope


@pytest.fixture(params=["worker", "mesh"])
def place(request, session, monkeypatch):
    """A `with` block in which the script is to run."""
    monkeypatch.setattr(session, "fetch_policy", "explicit")
    if request.param == "worker":
        return fh.device(W0)
    return fh.Mesh(session.devices()[:2], min_shard_bytes=256)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_gives_numpys_results(script, place):
    theirs = run(script, "numpy")
    with place:
        ours = run(script, "farhand.numpy")
    try:
        for found, expected in zip(ours["results"], theirs["results"], strict=True):
            assert isinstance(found[0] if type(found) is tuple else found, fh.Tensor)
            tolerance = theirs.get("TOLERANCE", 1e-8)
            np.testing.assert_allclose(fh.fetch(found), expected, tolerance, 1e-9, strict=True)
    finally:
        ours.clear()  # its functions and its globals hold each other
