"""Generates the Python code for every `.proto` file. `make protos` runs it with pinned tools."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent


def main() -> None:
    tools = Path(sys.executable).parent
    sources = sorted(str(path.relative_to(ROOT)) for path in ROOT.rglob("*.proto"))
    command = [
        *(sys.executable, "-m", "grpc_tools.protoc", "--proto_path=."),
        f"--plugin=protoc-gen-mypy={tools / 'protoc-gen-mypy'}",
        f"--plugin=protoc-gen-mypy_grpc={tools / 'protoc-gen-mypy_grpc'}",
        *(f"--{output}_out=." for output in ("python", "grpc_python", "mypy", "mypy_grpc")),
    ]
    subprocess.run([*command, *sources], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
