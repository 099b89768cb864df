"""The manual's pages, and the code in them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))

FENCE = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```$", re.MULTILINE | re.DOTALL
)


class Fence(NamedTuple):
    language: str
    code: str
    start: int  # the numbers of the lines that open and close it
    end: int


def fences(page):
    text = page.read_text()
    return [
        Fence(
            match["language"],
            textwrap.dedent(match["code"]),
            start=text.count("\n", 0, match.start()) + 1,
            end=text.count("\n", 0, match.end()) + 1,
        )
        for match in FENCE.finditer(text)
    ]


def blocks(page, language):
    """Returns the code in each such fence, padded so that its line numbers are the page's."""
    return ["\n" * fence.start + fence.code for fence in fences(page) if fence.language == language]


def pattern(shown):
    """Returns a regular expression for text that a page shows, in which `...` is any text."""
    return re.compile(".*".join(map(re.escape, shown.strip().split("..."))), re.DOTALL)
