"""The chart: a panel of bars for each of the main workloads."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers import PEERS
from benchmarks.results import Results, rounded
from benchmarks.workloads import WORKLOADS

_PANELS = (
    ("chain", "trip", "chain@20ms"),
    ("step", "traced", "start"),
    ("put", "get", "across"),
    ("reduce", "reduce-small", "idle"),
)
_BARS = ("farhand", "tensorflow", "torch", "gloo", "ray", "dask")
_MOST_BARS = 5

# There is no background, and these mid tones read on white as well as on black.
_INK = "#767f89"
_OURS = "#2f81f7"
_THEIRS = "#8b949e99"

_STYLE = {"font.size": 10, "text.color": _INK, "svg.hashsalt": "farhand"}


def draw(results: Results, path: Path) -> None:
    """Writes the chart in the format that the suffix of `path` names."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 8), layout="constrained")
        figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
        for axes, name in zip(figure.subplots(4, 3).flat, sum(_PANELS, ()), strict=True):
            _panel(axes, results, name)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _panel(axes: Axes, results: Results, name: str) -> None:
    workload = WORKLOADS[name]
    unit = "seconds" if workload.unit == "s" else workload.unit
    better = "more" if workload.more_is_better else "less"
    axes.set_title(workload.title, loc="left", fontweight="bold", pad=16, color=_INK, fontsize=11)
    axes.text(0, 1.03, f"{unit}, {better} is better", transform=axes.transAxes, size=9)

    figures = {peer: results.figure(name, peer) for peer in _BARS}
    shown = {peer: figure for peer, figure in figures.items() if figure is not None}
    for row, (peer, figure) in enumerate(shown.items()):
        is_ours = peer == "farhand"
        bars = axes.barh(row, figure, height=0.7, color=_OURS if is_ours else _THEIRS)
        style = {"color": _OURS, "fontweight": "bold"} if is_ours else {}
        axes.bar_label(bars, [rounded(figure)], padding=4, **style)
    axes.set_yticks(range(len(shown)), [PEERS[peer].title for peer in shown], color=_INK)
    axes.set(xticks=[], xlim=(0, 1.45 * max(shown.values(), default=1)))
    axes.set_ylim(_MOST_BARS - 0.5, -0.5)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
