"""The manual stays true.

A page's ```python blocks are run in order, in one new process and an empty folder. A fragment
that can't run by itself is fenced as ```py, and only its syntax is checked.

What a page shows as output is compared with what is printed: a ```text block that directly
follows the code, and a value in the comment of a `print` line. In both, `...` matches any text.
"""

import ast
import json
import re
import subprocess
import sys

import pytest

import farhand as fh
from tests import forking
from tests.pages import DOCS, FENCE, README, ROOT, blocks, fences, pattern

PAGES = [README, *DOCS]

# Each `print` in the page itself is also noted, with its block and its line.
RUN_BLOCKS = """
import io, json, runpy, sys
page, blocks, report, forking, lines = json.load(sys.stdin)
runpy.run_path(forking)["borrow"](lines)
printed = []

def noting_print(*values, **options):
    text = io.StringIO()
    print(*values, **options | {"file": text})
    printed.append([number, sys._getframe(1).f_lineno, text.getvalue()])

namespace = {"__name__": "__main__", "print": noting_print}
for number, block in enumerate(blocks):
    exec(compile(block, page, "exec"), namespace)
with open(report, "w") as file:
    json.dump(printed, file)
"""

# As in `print(x)  # [1. 2.]`, `# the sum: 3.0` and `# 1.0, where NumPy gives nan`.
VALUE_IN_COMMENT = re.compile(r" *print\(.*\) +# (?:[a-z][\w ]*: )?([-\d\[({/].*?)(?:, [a-z].*)?")


@pytest.fixture(scope="module")
def _origins():
    """Leaves processes from which the pages' daemons are forked."""
    fh.LocalCluster(2).close()


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


def run(page, folder):
    """Returns a block's number, a line's number and the text, for each call of `print`."""
    report, lines = folder / "printed.json", forking.lines()
    result = subprocess.run(
        [sys.executable, "-c", RUN_BLOCKS],
        input=json.dumps([str(page), blocks(page, "python"), str(report), forking.__file__, lines]),
        pass_fds=list(lines.values()),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return json.loads(report.read_text())


def mismatches(page, printed):
    """Yields what the page shows and what was printed, wherever they differ."""
    code = [fence for fence in fences(page) if fence.language == "python"]
    outputs = {fence.start: fence.code for fence in fences(page) if fence.language == "text"}
    for number, fence in enumerate(code):
        if shown := outputs.get(fence.end + 2):
            actual = "".join(text for block, _, text in printed if block == number)
            if not pattern(shown).fullmatch(actual.strip()):
                yield shown, actual
        for line_number, line in enumerate(fence.code.splitlines(), fence.start + 1):
            if comment := VALUE_IN_COMMENT.fullmatch(line):
                actual = ", ".join(text.strip() for _, at, text in printed if at == line_number)
                if not pattern(comment[1]).search(actual):
                    yield comment[1], actual


@each([page for page in PAGES if blocks(page, "python")])
@pytest.mark.usefixtures("_origins")
def test_the_examples_run_and_print_what_is_shown(page, tmp_path):
    found = mismatches(page, run(page, tmp_path))
    if wrong := [
        f"The page shows:\n{shown}\nThe code printed:\n{actual}" for shown, actual in found
    ]:
        pytest.fail("\n\n".join(wrong), pytrace=False)


def test_a_wrong_output_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nprint([1])  # [2]\nprint(3)  # the sum: 3, as it should be\n```\n\n"
        "```text\n[1]\n4\n```\n\n"
        "```python\nprint('a b c')\n```\n\n```text\na ... c\n```\n"
    )
    found = mismatches(page, run(page, tmp_path))
    assert list(found) == [("[1]\n4\n", "[1]\n3\n"), ("[2]", "[1]")]


@each([page for page in PAGES if blocks(page, "py")])
def test_the_fragments_are_python(page):
    for fragment in blocks(page, "py"):
        assert ast.parse(fragment, str(page)).body


@each([*PAGES, ROOT / "CHANGELOG.md"])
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


def test_the_readme_lists_every_example():
    examples = [path.relative_to(ROOT) for path in sorted((ROOT / "examples").glob("[a-z]*.py"))]
    assert not [path for path in examples if f"]({path})" not in prose(README)]
