"""All-reduce: its time beside gloo's, and the bytes that each rank sends."""

from __future__ import annotations

import re
import subprocess

from benchmarks.harness import Report, apart, isolate, median_seconds
from benchmarks.peers import gloo

LARGE = 64 << 20
SMALL = 64
STREAM = 1000


def all_reduce_seconds(nbytes: int, count: int) -> float:
    """Returns the time for `count` all-reduces, each of the results of the one before."""
    import farhand as fh

    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session:
        start = [fh.ones(nbytes // 4, dtype=fh.float32, device=d) for d in session.devices()]

        def work() -> None:
            ranks = start
            for _ in range(count):
                ranks = fh.collectives.all_reduce(ranks)
            session.sync()

        return median_seconds(work, 9)


def _bytes_sent(pid: int) -> int:
    """Returns what the kernel has sent on all of a process's TCP connections, resends aside."""
    table = subprocess.run(["ss", "-tinpHO"], capture_output=True, text=True, check=True).stdout
    lines = "".join(line for line in table.splitlines() if f"pid={pid}," in line)
    sent, resent = (re.findall(rf"bytes_{what}:(\d+)", lines) for what in ("sent", "retrans"))
    return sum(map(int, sent)) - sum(map(int, resent))


def most_bytes_sent(count: int) -> int:
    """Returns the bytes that the busiest of `count` ranks sends in one large all-reduce."""
    import farhand as fh

    with fh.LocalCluster(count) as cluster, fh.connect(cluster) as session:
        devices = session.devices()
        ranks = [fh.ones(LARGE // 4, dtype=fh.float32, device=device) for device in devices]
        session.sync()
        before = {pid: _bytes_sent(pid) for pid in map(cluster.pid, devices)}
        fh.collectives.all_reduce(ranks)
        session.sync()
        return max(_bytes_sent(pid) - earlier for pid, earlier in before.items())


def main() -> None:
    isolate()
    report = Report("All-reduce")
    for work, scale, case in [
        ("64 MiB, 2 ranks (ms)", 1e3, (LARGE, 1)),
        (f"64 B in a stream of {STREAM:,}, 2 ranks (µs each)", 1e6 / STREAM, (SMALL, STREAM)),
    ]:
        ours, theirs = apart(all_reduce_seconds, *case), gloo.all_reduce_seconds(*case)
        report.add(work, scale * ours, scale * theirs, "gloo", at_most=1)
    for count in (2, 4, 8):
        sent, least = apart(most_bytes_sent, count), 2 * (count - 1) / count * LARGE
        work = f"sent by a rank of {count}, for 64 MiB (MB)"
        report.add(work, sent / 1e6, least / 1e6, "2 (n - 1) / n", at_most=1.05)
    report.show()


if __name__ == "__main__":
    main()
