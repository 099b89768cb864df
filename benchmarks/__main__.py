"""Measures Farhand beside its peers, and writes a report, a chart and the raw figures.

A part that is run again replaces its saved figures, and the rest stay. For example:

    python -m benchmarks chain trip --on farhand tensorflow grpcio
    python -m benchmarks '*@20ms' busy
    python -m benchmarks 'array-*' scaling --rounds 1
    python -m benchmarks array-svd --on mesh dask-array
    python -m benchmarks --redraw --manual
"""

from __future__ import annotations

import argparse
import fnmatch
import signal
import sys
import textwrap
import time
from pathlib import Path

from benchmarks import manual, report, schedule
from benchmarks.checks import CHECKS
from benchmarks.network import isolate
from benchmarks.peers import PEERS
from benchmarks.results import Outcome, Results, rounded
from benchmarks.workloads import WORKLOADS

_NAMES = [*WORKLOADS, *CHECKS]
_RESULTS = Path(__file__).parent / "results"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=textwrap.fill(f"names: {' '.join(_NAMES)}", break_on_hyphens=False),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], metavar="NAME", help="what to measure; * is wild")
    add("--on", nargs="+", choices=PEERS, default=list(PEERS), help="the systems to measure")
    add("--rounds", type=int, help="how often each system has its turn; by default 3")
    add("--minutes", type=float, default=60, help="after which the rest is left out")
    add("--timeout", type=float, default=90, metavar="SECONDS", help="for each workload")
    add("--quick", action="store_true", help="only try everything out, at tiny sizes")
    add("--redraw", action="store_true", help="measure nothing, and use the saved figures")
    add("--output", type=Path, metavar="FOLDER", help="by default benchmarks/results")
    add("--manual", action="store_true", help="write the figures into the README and the docs too")
    options = parser.parse_args()

    options.names = set()
    for pattern in options.patterns:
        if not (matches := fnmatch.filter(_NAMES, pattern)):
            parser.error(f"nothing is named {pattern!r}; the names are {' '.join(_NAMES)}")
        options.names.update(matches)
    options.rounds = options.rounds or (1 if options.quick else 3)
    options.output = options.output or (_RESULTS / "quick" if options.quick else _RESULTS)
    return options


def _measure(options: argparse.Namespace, results: Results) -> bool:
    """Returns whether Farhand got through all of its own work."""
    turns = schedule.plan(options.names, options.on, options.rounds)
    total, done, succeeded = sum(len(turn.names) for turn in turns), 0, True
    log = options.output / "log.txt"
    log.write_text("")
    began = time.monotonic()
    limits = {"timeout": options.timeout, "deadline": began + 60 * options.minutes}
    for turn in turns:
        for name, outcome in schedule.take(turn, quick=options.quick, log=log, **limits):
            results.add(name, turn.peer, outcome)
            succeeded &= PEERS[turn.peer].package != "farhand" or not isinstance(outcome, str)
            done += 1
            minutes, seconds = divmod(round(time.monotonic() - began), 60)
            progress = f"{minutes:2}:{seconds:02} {done:3}/{total}"
            print(progress, f"{turn.peer:10} {name:16}", _described(name, outcome), flush=True)
    return succeeded


def _described(name: str, outcome: Outcome) -> str:
    if isinstance(outcome, str):
        return outcome
    unit = f" {WORKLOADS[name].unit}" if name in WORKLOADS else ""
    return "; ".join(
        f"{key} {rounded(figure)}{unit}".removeprefix("default ") for key, figure in outcome.items()
    )


def _write(options: argparse.Namespace, results: Results) -> None:
    from benchmarks import chart  # only now, so that matplotlib takes no memory during the run

    (options.output / "report.md").write_text(text := report.markdown(results), "utf-8")
    chart.draw(results, options.output / "chart.svg")
    if options.manual:
        chart.draw(results, manual.CHART)
        for page in manual.PAGES:
            page.write_text(manual.filled(page.read_text("utf-8"), report.tables(results)), "utf-8")
    print(f"\n{text}")
    print(f"report.md, chart.svg, figures.json and log.txt are in {options.output}")


def main() -> int:
    options = _options()
    if not options.redraw and any(PEERS[peer].needs_isolation for peer in options.on):
        isolate()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.output.mkdir(parents=True, exist_ok=True)
    results = Results(options.output / "figures.json")
    try:
        succeeded = options.redraw or _measure(options, results)
    except KeyboardInterrupt:
        succeeded = False
    if not results.machine:
        sys.exit(f"Nothing was measured, and {options.output} has no saved figures.")
    _write(options, results)
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
