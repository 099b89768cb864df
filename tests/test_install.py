"""Each way of installing gives a package that works away from the checkout."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

import farhand as fh
from tests.pages import README, ROOT, blocks
from tests.support import free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, folder, status=0):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def check_install(requirement, folder):
    """Installs `requirement` with no extras, and uses it as the README's first screen does."""
    run(sys.executable, "-m", "venv", "env", folder=folder)
    python, farhand = (folder / "env" / "bin" / name for name in ("python", "farhand"))
    run(python, "-m", "pip", "install", requirement, folder=folder)

    (folder / "first.py").write_text(blocks(README, "python")[0])
    result = run(python, "first.py", folder=folder)
    assert float(result.stdout) == 20 * 20 * 100  # the heat spreads, and none reaches an edge
    assert result.stderr == ""

    where = run(python, "-c", "import farhand; print(farhand.__file__)", folder=folder).stdout
    assert where.startswith(str(folder))
    assert run(farhand, "--version", folder=folder).stdout == f"farhand {fh.__version__}\n"


def check_missing_extras(folder):
    """Each feature that needs an extra names it, in the last line that the user sees."""
    python, farhand = (folder / "env" / "bin" / name for name in ("python", "farhand"))
    unused = f"127.0.0.1:{free_port()}"
    (folder / "spec.yaml").write_text(f"worker: ['{unused}']")
    listen = ("--listen", "127.0.0.1:0")
    commands = {
        "etcd": (farhand, "coordinator", *listen, "--store", f"etcd://{unused}"),
        "io": (farhand, "worker", *listen, "--data-root", f"http://{unused}/data"),
        "metrics": (farhand, "worker", *listen, "--metrics", "127.0.0.1:0"),
        "ray": (python, "-c", "import farhand; farhand.RayCluster(1)"),
        "yaml": (farhand, "status", "spec.yaml"),
    }
    for extra, command in commands.items():
        last_line = run(*command, folder=folder, status=1).stderr.splitlines()[-1]
        assert re.search(rf"install .*extra .{extra}\b", last_line)


def test_the_wheel(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=tmp_path)
    (wheel,) = tmp_path.glob("farhand-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    packages = {name.split("/")[0] for name in names if ".dist-info/" not in name}
    layers = ("", "_server", "_coordination", "_core", "_protos", "_pytest")
    assert packages == {f"farhand{layer}" for layer in layers}
    assert names >= {f"{package}/py.typed" for package in packages}
    assert "farhand_protos/v1/worker.proto" in names
    check_install(wheel, tmp_path)
    check_missing_extras(tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url(tmp_path):
    check_install(f"git+{ROOT.as_uri()}", tmp_path)
