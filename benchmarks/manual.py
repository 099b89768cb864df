"""Writes the figures into the manual. In a page, a table follows a comment that has its name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

_ROOT = Path(__file__).parent.parent
PAGES = _ROOT / "README.md", _ROOT / "docs" / "performance.md"
CHART = _ROOT / "docs" / "performance.svg"

PLACE = re.compile(r"^<!-- bench: (.*) -->\n(?:.+\n)*", re.MULTILINE)


def filled(page: str, tables: Mapping[str, str]) -> str:
    """Replaces every table, even by an empty one, so that no figure of an older run stays."""
    return PLACE.sub(lambda place: f"<!-- bench: {place[1]} -->\n{tables[place[1]]}\n", page)
