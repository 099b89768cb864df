"""What a fresh process loads."""

import subprocess
import sys


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_a_worker_has_every_built_in_op():
    worker, client = (
        run(
            f"{imports}; from farhand_core.ops.base.registry import OPS; print(*sorted(OPS))"
        ).stdout
        for imports in ("import farhand_server.daemon", "from farhand import *")
    )
    assert "matmul" in worker.split()
    assert worker.split() == client.split()


def test_slow_imports_wait_until_they_are_needed():
    loaded = run("import farhand, farhand_server.daemon, sys; print(*sys.modules)").stdout.split()
    assert not {"fsspec", "ml_dtypes", "ray", "rich", "scipy", "typer"} & set(loaded)
