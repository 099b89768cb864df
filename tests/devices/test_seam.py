"""Code outside `_devices` tells a device what to do, and never asks what kind it is."""

import ast
from pathlib import Path

import farhand

ROOT = Path(farhand.__file__).parent
KINDS = {"CustomDevice", "CustomHandle", "ParallelDevice"}
TELLTALES = {"_components", "_is_custom", "components", "gradient_from_device"}


def words(path):
    """Returns a module's names, and its strings, which `hasattr` may be given."""
    fields = ("attr", "id", "name", "value")
    found = (getattr(n, f, None) for n in ast.walk(ast.parse(path.read_bytes())) for f in fields)
    return {word for word in found if isinstance(word, str)}


def test_only_the_devices_folder_knows_the_kinds_of_device():
    found = {
        path.relative_to(ROOT): words(path) & (KINDS | TELLTALES) for path in ROOT.rglob("*.py")
    }
    assert found.pop(Path("__init__.py")) == KINDS  # it exports them
    assert {
        path: names for path, names in found.items() if names and path.parts[0] != "_devices"
    } == {}
