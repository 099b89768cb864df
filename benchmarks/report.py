"""The figures as tables, in Markdown. `docs/performance.md` has them with their method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from benchmarks.arrays import name_of
from benchmarks.checks import CHECKS
from benchmarks.goals import TOPICS, Goal, goals
from benchmarks.peers import PEERS
from benchmarks.results import Results, rounded
from benchmarks.schedule import OUT_OF_TIME, TIMED_OUT
from benchmarks.workloads import GROUPS, WORKLOADS, Workload

NOT_MEASURED = "Not measured in this run."

_COLUMNS = ("farhand", "tensorflow", "torch", "gloo", "ray", "dask", "grpcio", "numpy")
_ARRAY_COLUMNS = ("worker", "mesh", "dask-array", "dtensor", "jax", "local")
_FOR_SCALE = ("grpcio", "numpy", "local")

# The README's table: its columns, and each row's title, workload and systems.
_HEADS = ("Local NumPy", "Farhand", "Dask", "PyTorch", "Ray")
_MESH = ("local", "mesh", "dask-array", "dtensor", "ray")
_PLAIN = ("numpy", "farhand", "dask", "torch", "ray")
_HEADLINES = [
    ("20 Jacobi steps, 4096²", name_of("stencil"), _MESH),
    ("k-means, 1M by 32", name_of("kmeans"), _MESH),
    ("SVD, 500k by 64", name_of("svd"), _MESH),
    ("Conjugate gradients, 6000²", name_of("cg"), _MESH),
    ("1,000 small adds", name_of("small"), _MESH),
    ("One op and its read", "trip", _PLAIN),
    ("256 MiB from worker to worker", "across", _PLAIN),
    ("A small network's training step, in one call", "traced", _PLAIN),
]


def tables(results: Results) -> dict[str, str]:
    """Returns each table, and the paragraph on the machine, by its name in the manual."""
    return {
        "setting": _setting(results),
        "headline": _headline(results),
        **{name: _figures(results, workloads) for name, workloads in GROUPS.items()},
        **{f"goals for {topic}": _goals(results, topic) for topic in TOPICS},
    }


def markdown(results: Results) -> str:
    """Returns all that was measured, and why the rest failed."""
    sections = tables(results) | {"failures": "\n".join(_failures(results))}
    del sections["headline"]
    shown = {name: text for name, text in sections.items() if text not in ("", NOT_MEASURED)}
    return "\n".join(f"## {name.capitalize()}\n\n{text}\n" for name, text in shown.items())


def _setting(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    machine = "{cores} cores of {processor}, {memory_gib} GiB, {system}".format(**results.machine)
    first, last = results.span()
    return f"{machine}, over loopback. {versions}. Measured from {first} to {last}."


def _headline(results: Results) -> str:
    rows = []
    for title, name, peers in _HEADLINES:
        figures, workload = [results.figure(name, peer) for peer in peers], WORKLOADS[name]
        rows.append([f"{title} ({workload.unit})", *_cells(figures, figures, _best(workload))])
    ours, torch = (results.figure("training", key=f"whole {key}") for key in ("traced", "torch"))
    figures = [None, ours, None, torch, None]
    rows.append(["A GPT's training step, traced (s)", *_cells(figures, figures, min)])
    return _table(["Work", *_HEADS], rows)


def _figures(results: Results, workloads: Sequence[Workload]) -> str:
    """Has a column for each system that was tried on any of the workloads."""
    peers = [
        peer
        for peer in (*_COLUMNS, *_ARRAY_COLUMNS)
        if any(results.figure(w.name, peer) or results.failure(w.name, peer) for w in workloads)
    ]
    rows = [_row(results, workload, peers) for workload in workloads]
    header = ["Work", *(PEERS[peer].title for peer in peers)]
    return _table(header, [row for row in rows if any(row[1:])])


def _row(results: Results, workload: Workload, peers: Sequence[str]) -> list[str]:
    figures = {peer: results.figure(workload.name, peer) for peer in peers}
    rivals = [figure for peer, figure in figures.items() if peer not in _FOR_SCALE]
    cells = _cells(figures.values(), rivals, _best(workload))
    for column, peer in enumerate(peers):
        if not cells[column] and (failure := results.failure(workload.name, peer)):
            cells[column] = failure if failure in (TIMED_OUT, OUT_OF_TIME) else "failed"
    return [f"{workload.title} ({workload.unit})", *cells]


def _best(workload: Workload) -> Callable[..., float | None]:
    return max if workload.more_is_better else min


def _cells(
    figures: Iterable[float | None],
    rivals: Iterable[float | None],
    best: Callable[..., float | None],
) -> list[str]:
    winner = best(filter(None, rivals), default=None)
    return [f"**{_shown(x)}**" if x and x == winner else _shown(x) for x in figures]


def _goals(results: Results, topic: str) -> str:
    """Leaves out the figures that a table of workloads has already."""
    tabled = {results.figure(name, peer) for name in WORKLOADS for peer in PEERS}
    rows = []
    for goal in goals(results, topic):
        if goal.ours is not None:
            ours, theirs = ("" if x in tabled else _shown(x) for x in (goal.ours, goal.theirs))
            against = f"{goal.against}: {theirs}" if theirs else goal.against
            ratio = _shown(goal.value) if goal.against else ""
            rows.append([goal.work, ours, against, ratio, *_verdict(goal)])
    return _table(["Work", "Farhand", "Against", "Ratio", "Goal", "Result"], rows)


def _verdict(goal: Goal) -> tuple[str, str]:
    if goal.at_least is not None:
        bound = f"≥ {rounded(goal.at_least)}"
    elif goal.at_most is not None:
        bound = f"≤ {rounded(goal.at_most)}"
    else:
        return "", ""
    return bound, {True: "met", False: "**missed**", None: "no figure"}[goal.is_met]


def _shown(figure: float | None) -> str:
    return "" if figure is None else rounded(figure)


def _failures(results: Results) -> list[str]:
    return [
        f"- {PEERS[peer].title}, `{name}`: `{failure.replace('`', '')}`"
        for name in [*WORKLOADS, *CHECKS]
        for peer in PEERS
        if (failure := results.failure(name, peer))
    ]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Pads the cells, so that the table also reads well in a terminal."""
    if not rows:
        return NOT_MEASURED
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(map(line, [header, rule, *rows]))
