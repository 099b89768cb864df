"""The limits on the source's shape that the contracts in pyproject.toml can't count."""

import ast

import pytest

from tests.pages import ROOT

CLIENT = ROOT / "client" / "farhand"
PACKAGES = [CLIENT, *(ROOT / x / f"farhand_{x}" for x in ("core", "server", "coordination"))]


def imports_in(package):
    """Returns what each module imports of the package, in functions and for annotations too."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {}
    for name, path in paths.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                members = [f"{node.module}.{alias.name}" for alias in node.names]
                found.update(x if x in paths else node.module for x in members)
        graph[name] = found & paths.keys()
    return graph


def reached_from(module, graph):
    reached, pending = set(), [module]
    while pending:
        new = graph[pending.pop()] - reached
        reached |= new
        pending += new
    return reached


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_no_circle_has_more_than_five_files(package):
    graph = imports_in(package)
    assert package.name in graph
    reach = {module: reached_from(module, graph) for module in graph}
    for module, reached in reach.items():
        circle = sorted(other for other in reached if module in reach[other])
        assert len(circle) <= 5, circle


def test_at_most_three_modules_import_the_root():
    importers = [name for name, imported in imports_in(CLIENT).items() if "farhand" in imported]
    assert len(importers) <= 3, importers


def test_at_most_four_private_modules_lie_outside_the_layers():
    flat = [path.name for path in CLIENT.glob("_[!_]*.py")]
    assert len(flat) <= 4, flat
