"""The manual stays true.

A page's ```python blocks are run in order, in one new process and an empty folder. A fragment
that can't run by itself is fenced as ```py, and only its syntax is checked.
"""

import ast
import json
import re
import subprocess
import sys

import pytest

from tests.pages import DOCS, FENCE, README, ROOT, blocks

PAGES = [README, *DOCS]

RUN_BLOCKS = """
import json, sys
page, blocks = json.load(sys.stdin)
namespace = {"__name__": "__main__"}
for block in blocks:
    exec(compile(block, page, "exec"), namespace)
"""


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


@each([page for page in PAGES if blocks(page, "python")])
def test_the_examples_run(page, tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", RUN_BLOCKS],
        input=json.dumps([str(page), blocks(page, "python")]),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 0, result.stderr


@each([page for page in PAGES if blocks(page, "py")])
def test_the_fragments_are_python(page):
    for fragment in blocks(page, "py"):
        assert ast.parse(fragment, str(page)).body


@each(PAGES)
def test_the_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    unlisted = [page.name for page in DOCS if f"]({page.relative_to(ROOT)})" not in prose(README)]
    assert not unlisted
