"""The core keeps its modules in packages by subject. import-linter holds their order."""

import pkgutil

import farhand_core


def test_the_core_has_at_most_twelve_flat_modules():
    flat = [each.name for each in pkgutil.iter_modules(farhand_core.__path__) if not each.ispkg]
    assert "errors" in flat
    assert len(flat) <= 12, flat
