"""The public names and signatures are pinned, and the reference is fresh."""

import difflib
import inspect

import pytest

import farhand as fh
from tests.api import listing, names, reference


@pytest.fixture(scope="module")
def changes():
    return listing.compare(listing.PATH.read_text(), listing.current())


def test_nothing_public_is_removed_or_changed(changes):
    breaking, _ = changes
    if breaking:
        pytest.fail(listing.explain_breaking(breaking), pytrace=False)


def test_everything_public_is_pinned(changes):
    _, additions = changes
    if additions:
        advice = "Make it private, or to keep it for good, run `make api` and commit the result."
        lines = ["Something public was ADDED, which breaks nothing:", *additions, advice]
        pytest.fail("\n".join(lines), pytrace=False)


def test_the_reference_is_fresh():
    old, new = reference.PATH.read_text().splitlines(), reference.current().splitlines()
    if old != new:
        lines = difflib.unified_diff(old, new, "docs/api.md", "the code", n=0, lineterm="")
        pytest.fail("\n".join(["Run `make api` and commit the result.", *lines]), pytrace=False)


def test_every_function_class_and_method_has_a_docstring():
    everything = {}
    for entry in names.entries().values():
        everything[entry.name] = entry
        everything |= {f"{entry.name}.{member.name}": member for member in entry.members}
    kinds = ("function", "class", "method")
    assert not [
        name for name, each in everything.items() if each.kind in kinds and not each.summary
    ]


@pytest.mark.parametrize("kind", [fh.SSHCluster, fh.RayCluster])
def test_every_cluster_class_takes_the_keywords_of_a_local_one(kind):
    _, *keywords = inspect.signature(fh.LocalCluster).parameters.values()
    taken = inspect.signature(kind).parameters
    assert [taken.get(keyword.name) for keyword in keywords] == keywords


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(x)", "(x, y=1)"),
        ("(x, *, b=1)", "(x, *, a=0, b=1)"),
        ("(x, /, *, axis=0)", "(x, /, axis=0)"),
        ("(x, /)", "(y, /)"),
        ("(x, /)", "(x)"),
        ("(x)", "(x=1)"),
        ("(x, *rest)", "(x, *others, **options)"),
    ],
)
def test_a_signature_may_grow(old, new):
    breaking, additions = listing.compare(f"f: {old}", f"f: {new}")
    assert not breaking and len(additions) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(x)", "(y)"),
        ("(x)", "(x, y)"),
        ("(x)", "(x, *, y)"),
        ("(x)", "(x, /)"),
        ("(x, y)", "(y, x)"),
        ("(x, y, /)", "(x, /)"),
        ("(x, y=1)", "(x, *, y=1)"),
        ("(x, y=1)", "(x, y=2)"),
        ("(x, y=1)", "(x, y)"),
        ("(x, *rest)", "(x, y=1, *rest)"),
        ("(**options)", "()"),
        ("(x)", ""),
        ("3, uint64", "4, uint64"),
    ],
)
def test_any_other_change_is_breaking(old, new):
    breaking, additions = listing.compare(f"f: {old}", f"f: {new}")
    assert len(breaking) == 1 and not additions


def test_a_new_name_for_an_old_thing_is_a_removal_and_an_addition():
    assert listing.compare("a\nb", "a\nc") == (["removed  b"], ["added    c"])
