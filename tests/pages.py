"""The manual's pages, and the code in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))

FENCE = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```$", re.MULTILINE | re.DOTALL
)


def blocks(page, language):
    """Returns the code in each such fence, padded so that its line numbers are the page's."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, fence.start("code")) + textwrap.dedent(fence["code"])
        for fence in FENCE.finditer(text)
        if fence["language"] == language
    ]
