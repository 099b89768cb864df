"""The demo."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_demo_learns_to_read_digits(tmp_path):
    demo = Path(__file__).parent.parent / "examples" / "digits.py"
    result = subprocess.run(
        [sys.executable, demo], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "100%" in result.stdout
    assert float(re.search(r"held-out accuracy: (\S+)", result.stdout)[1]) >= 0.93
