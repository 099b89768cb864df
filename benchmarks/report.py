"""The report, in Markdown: one table of every system on every workload, and then the goals."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.checks import CHECKS
from benchmarks.goals import Goal, goals
from benchmarks.peers import PEERS
from benchmarks.results import Results, rounded
from benchmarks.schedule import OUT_OF_TIME, TIMED_OUT
from benchmarks.workloads import WORKLOADS, Workload

_COLUMNS = ("farhand", "tensorflow", "torch", "gloo", "ray", "dask", "grpcio", "numpy")
_ARRAY_COLUMNS = ("local", "worker", "mesh", "dask-array", "dtensor", "jax")

_NOTES = """\
A cell is the median over rounds of a system's best mode, and is empty where it can't do the work.
The best in a row is bold, bare grpcio and local NumPy aside.

- *Chain* is dependent adds of 16 floats with one read at the end, as many as the system runs in
  half a second. *Trip* is one such add and its read. On Ray, Dask and torch RPC each add is a call
  on an actor, which is their quickest way.
- A *step* trains a 64-128-128-10 network on a batch of 64, with one read in 50 steps. *In one
  call* is a traced function on Farhand and TensorFlow, and a method of an actor on the others.
  torch RPC's eager step uses distributed autograd. Ray and Dask have no tape, so their gradients
  are written out. Farhand and TensorFlow update each variable with one op.
- *Put*, *get* and *across* go to a worker, from one, and between two. On one machine, Ray and
  torch RPC copy through memory and not through a socket; Ray's time includes the copy into its
  object store. Repeats follow at once, so a Farhand worker receives into the buffer of the last.
  The goals have the figures for fresh memory.
- An *all-reduce* has two ranks. The small one is timed in a stream of up to 1,000. Ray's is gloo
  underneath, and TensorFlow's and Dask's are an add on each worker.
- *Start* is from a new process to the first result on a new cluster. *Idle* is the worker's own
  process, without any scheduler or agent beside it.
- A delay is added to each round trip, half each way, by a TCP relay between the client and the
  workers. Ray is then reached through Ray Client. torch RPC dials ports of its own choosing, so
  it can't be relayed.
- The kernels run in float32 on one worker that has every core. TensorFlow traces without XLA,
  since `jit_compile=True` failed on its remote device.
- Ten times the size is measured in one round, and so are the peers' kernels and delayed workloads.
"""


def markdown(results: Results) -> str:
    sections = ["# Benchmarks", _setting(results), figures_table(results), _NOTES.rstrip()]
    sections += ["## Array programs", arrays_table(results), "## Goals", goals_table(results)]
    if failures := _failures(results):
        sections += ["## Failures", "\n".join(failures)]
    return "\n\n".join(sections) + "\n"


def figures_table(results: Results, columns: Sequence[str] = _COLUMNS) -> str:
    rows = [_row(results, workload, columns) for workload in WORKLOADS.values()]
    header = ["Work", *(PEERS[peer].title for peer in columns)]
    return _table(header, [row for row in rows if any(row[1:])])


def arrays_table(results: Results) -> str:
    return figures_table(results, _ARRAY_COLUMNS)


def goals_table(results: Results) -> str:
    rows = [_goal_row(goal) for goal in goals(results) if goal.ours is not None]
    return _table(["Work", "Farhand", "Against", "Reference", "Ratio", "Goal", "Result"], rows)


def _setting(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    machine = "{cores} cores of {processor}, {memory_gib} GiB, {system}".format(**results.machine)
    first, last = results.span()
    return f"{machine}, over loopback. {versions}. Measured from {first} to {last}."


def _row(results: Results, workload: Workload, columns: Sequence[str]) -> list[str]:
    figures = {peer: results.figure(workload.name, peer) for peer in columns}
    rivals = [figures[peer] for peer in columns if peer not in ("grpcio", "numpy", "local")]
    pick = max if workload.more_is_better else min
    best = pick((figure for figure in rivals if figure is not None), default=None)
    cells = [f"{workload.title} ({workload.unit})"]
    for peer, figure in figures.items():
        if figure is not None:
            cells.append(f"**{rounded(figure)}**" if figure == best else rounded(figure))
        elif failure := results.failure(workload.name, peer):
            cells.append(failure if failure in (TIMED_OUT, OUT_OF_TIME) else "failed")
        else:
            cells.append("")
    return cells


def _goal_row(goal: Goal) -> list[str]:
    ours, theirs = (
        "" if figure is None else rounded(figure) for figure in (goal.ours, goal.theirs)
    )
    ratio = rounded(goal.value) if goal.against and goal.value is not None else ""
    bound = ""
    if goal.at_least is not None:
        bound = f"≥ {goal.at_least:g}"
    elif goal.at_most is not None:
        bound = f"≤ {goal.at_most:g}"
    verdict = {True: "met", False: "**missed**", None: bound and "no figure"}[goal.is_met]
    return [goal.work, ours, goal.against, theirs, ratio, bound, verdict]


def _failures(results: Results) -> list[str]:
    return [
        f"- {PEERS[peer].title}, `{name}`: `{failure.replace('`', '')}`"
        for name in [*WORKLOADS, *CHECKS]
        for peer in PEERS
        if (failure := results.failure(name, peer))
    ]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Pads the cells, so that the table also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(map(line, [header, rule, *rows]))
