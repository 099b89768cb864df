"""Runs every benchmark, or those named, each in a process of its own."""

import pkgutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import isolate

_NOT_BENCHMARKS = ("__main__", "harness", "peers")


def main() -> None:
    isolate()
    found = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    for name in sys.argv[1:] or [name for name in found if name not in _NOT_BENCHMARKS]:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)


if __name__ == "__main__":
    main()
