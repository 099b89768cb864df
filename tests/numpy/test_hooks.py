"""Adapting a library can't fail its import, or change what it does with others' data."""

import sys
from types import SimpleNamespace

import pandas as pd
import pytest

import farhand as fh
from farhand._libraries import hooks

ADAPTER = """
from farhand._libraries.hooks import for_tensors

for_tensors("guest.inner.Shelf.take", "self key", "key")(lambda theirs, self, key: "ours")
"""
VERSIONS = {
    "known": "class Shelf:\n def take(self, key): return 'theirs'",
    "reordered": "class Shelf:\n def take(self, other, key=None): return 'theirs'",
    "static": "class Shelf:\n take = staticmethod(lambda self, key=None: 'theirs')",
    "renamed": "class Shelf:\n def __getattr__(self, name): return lambda key: 'theirs'",
    "withdrawn": "raise RuntimeError('this module has moved')",
}


@pytest.mark.parametrize("version", VERSIONS)
def test_only_a_function_that_is_known_is_adapted(tmp_path, monkeypatch, version):
    (tmp_path / "guest").mkdir()
    (tmp_path / "guest/__init__.py").touch()
    (tmp_path / "guest/inner.py").write_text(VERSIONS[version])
    (tmp_path / "guest_adapter.py").write_text(ADAPTER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(hooks._ADAPTERS, "guest", "guest_adapter")
    if sys.version_info < (3, 12):
        old_finder = SimpleNamespace(find_module=lambda *_: None)
        monkeypatch.setattr(sys, "meta_path", [*sys.meta_path[:-1], old_finder, sys.meta_path[-1]])
    try:
        guest = __import__("guest")
        assert "guest_adapter" in sys.modules
        if version != "withdrawn":
            shelf = guest.inner.Shelf()
            assert shelf.take([1]) == "theirs"
            assert shelf.take(fh.ones(1)) == ("ours" if version == "known" else "theirs")
    finally:
        for name in "guest", "guest.inner", "guest_adapter":
            sys.modules.pop(name, None)


def test_a_key_that_only_resembles_a_tensor_is_left_to_pandas():
    class Parity:
        __module__ = None
        is_tensor = True

        def __call__(self, label):
            return label % 2

    assert pd.Series([1, 2, 4]).groupby(Parity()).sum().tolist() == [5, 2]
