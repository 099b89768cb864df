"""Writes `docs/api.md`, below its marker, from signatures and docstrings."""

import re
import string

import numpy as np

from tests.api import names
from tests.pages import ROOT

PATH = ROOT / "docs" / "api.md"
MARKER = "<!-- `make api` writes the rest of this page from the code and its docstrings. -->\n"

# A title, the pages that explain it, and its names in order. `name.` stands for a public module,
# and `_name` for all that a module of `_array` defines.
SECTIONS = [
    (
        "Clusters and sessions",
        "sessions cluster",
        "connect connect_async "
        "Session WorkerStats LocalCluster SSHCluster RayCluster ClusterSpec Address TLS "
        "ImmediateExecutionDistributedManager",
    ),
    (
        "Placing and reading",
        "sessions",
        "device set_default_device find_device fetch fetch_async deferred_errors Device",
    ),
    ("Meshes", "mesh", "Mesh"),
    ("Tensors", "arrays", "Tensor TensorSpec TensorHandle Flags Flat"),
    ("Dtypes", "arrays", "_data_types _inspection FloatInfo IntegerInfo NamespaceInfo"),
    ("Creating", "arrays", "_creation logspace"),
    ("Rearranging", "arrays", "_manipulation"),
    ("Searching and sorting", "arrays", "_searching _sorting _sets"),
    ("Elementwise functions", "maths", "_elementwise _comparison"),
    ("Reductions and products", "maths", "_statistics _quantiles _distributions _products"),
    ("Linear algebra", "maths", "linalg."),
    ("Fourier transforms", "maths", "fft."),
    ("Neural networks", "nn", "nn."),
    ("Random numbers", "nn", "random. BitGenerator"),
    ("Variables and optimisers", "variables", "Variable SparseGradient optim."),
    (
        "Derivatives",
        "autodiff",
        "grad value_and_grad vjp jvp remat stop_gradient custom_gradient check_gradients "
        "GradientTape ForwardAccumulator",
    ),
    ("Transforms", "autodiff", "vmap scan jacobian hessian tree_map tree_leaves"),
    ("Traced functions", "functions", "function debug_print cond while_loop graphs.Function"),
    (
        "Graphs and passes",
        "functions custom-ops",
        "register_optimizer unregister_optimizer graphs.",
    ),
    ("Collectives", "collectives", "collectives. ParallelDevice World"),
    ("Files and checkpoints", "data checkpoints", "io. Checkpoint"),
    ("Scheduling", "scheduler", "Scheduler PerWorker"),
    ("Coordination", "coordination", "Agent Members Member TaskName TaskState Watch Preemption"),
    ("Profiling", "profiling", "profile Profile Cost"),
    ("Testing", "testing", "testing."),
    ("Custom ops", "custom-ops", "map_blocks register_op apply_op Operation"),
    (
        "Custom devices",
        "custom-ops",
        "register_custom_device unregister_custom_device CustomDevice CustomHandle",
    ),
    ("Errors", "troubleshooting", "errors.FarhandError errors."),
]


def current():
    written_by_hand, _, _ = PATH.read_text().partition(MARKER)
    contents = " ·\n".join(f"[{title}](#{_anchor(title)})" for title, _, _ in SECTIONS)
    blocks = ["## Contents", contents]
    for (title, pages, _), entries in zip(SECTIONS, _arranged(), strict=True):
        links = " and ".join(f"[{_title_of(page)}]({page}.md)" for page in pages.split())
        blocks += [f"## {title}", f"See {links}.", *_section(entries)]
    return written_by_hand + MARKER + "\n" + "\n\n".join(blocks) + "\n"


def _arranged():
    """Returns each section's entries. A name goes in the first section that claims it."""
    left = {name: entry for name, entry in names.entries().items() if not _is_result(entry)}
    sections = []
    for _, _, words in SECTIONS:
        entries = []
        for word in words.split():
            entries += [left.pop(name) for name in list(left) if _claims(word, left[name])]
        sections.append(entries)
    assert not left, f"give these a section in {__file__}: {', '.join(left)}"
    return sections


def _claims(word, entry):
    if word.endswith("."):
        return entry.name.startswith(word)
    if word.startswith("_") and "." not in entry.name:
        if entry.kind == "constant":
            return word == "_data_types"
        return entry.kind == "function" and entry.value.__module__ == f"farhand._array.{word[1:]}"
    return entry.name == word


def _is_result(entry):
    """Tells whether this is a tuple of results, which the row of its function spells out."""
    return entry.name.endswith("Result") and bool(entry.fields)


def _section(entries):
    constants = [entry for entry in entries if entry.kind == "constant"]
    dtypes = [entry for entry in constants if isinstance(entry.value, np.dtype)]
    dtypes.sort(key=lambda entry: (entry.name.rstrip(string.digits), entry.value.itemsize))
    others = [entry for entry in constants if not isinstance(entry.value, np.dtype)]
    for title, group in (("Dtypes", dtypes), ("Constants", others)):
        if group:
            yield f"{title}: {_listed(entry.name for entry in group)}."
    if functions := [entry for entry in entries if entry.kind == "function"]:
        yield _table(("Function", "What it does"), map(_function_row, functions))
    classes = [entry for entry in entries if entry.kind in ("class", "returned")]
    errors = [entry for entry in classes if issubclass(entry.value, Exception)]
    if errors:
        yield _table(("Error", "Also a", "Meaning"), map(_error_row, errors))
    for entry in classes:
        if entry not in errors:
            yield from _class(entry)


def _function_row(entry):
    summary = entry.summary
    result = names.entries().get(entry.value.__annotations__.get("return"))
    if result and _is_result(result):
        summary += f" Its fields: {_listed(result.fields)}."
    return f"`{entry.name}{entry.signature}`", summary


def _error_row(entry):
    bases = [base.removeprefix("errors.") for base in entry.bases if base != "errors.FarhandError"]
    shown = [re.sub(r"\w+$", r"`\g<0>`", base).replace("numpy", "NumPy") for base in bases]
    return f"`{entry.name}`", ", ".join(shown), entry.summary


def _class(entry):
    yield f"### `{entry.name}`"
    if entry.signature:
        yield f"`{entry.name}{entry.signature}`"
    notes = [entry.summary]
    if parents := [base for base in entry.bases if base in names.entries()]:
        notes.append(f"It has all the members of {_listed(parents)}.")
    if "dict" in entry.bases or "str" in entry.bases:
        notes.append(f"It is a {_listed(entry.bases)}.")
    members = [member for member in entry.members if member.kind != "protocol"]
    if values := [f'"{member.value}"' for member in members if member.kind == "constant"]:
        notes.append(f"Its values: {_listed(values)}.")
    elif bare := [member.name + member.signature for member in members if not member.summary]:
        notes.append(f"It has {_listed(bare)}.")
    yield " ".join(notes).strip()
    described = sorted((each for each in members if each.summary), key=lambda m: m.kind == "method")
    if described:
        rows = [(f"`{member.name}{member.signature}`", member.summary) for member in described]
        yield _table(("Member", "What it is or does"), rows)


def _listed(words):
    return ", ".join(f"`{word}`" for word in words)


def _table(heads, rows):
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in [heads, *rows]]
    lines = [f"| {line} |" for line in lines]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def _title_of(page):
    return PATH.with_name(f"{page}.md").read_text().partition("\n")[0].removeprefix("# ")


def _anchor(title):
    return title.lower().replace(" ", "-")
