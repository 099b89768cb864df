"""A recording as a file in the Trace Event Format, which Perfetto reads."""

from __future__ import annotations

import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any, TypeAlias

from farhand._profiling.recording import Recording, Track
from farhand._profiling.summary import line_of, source_of
from farhand_core.errors import FileError
from farhand_core.files.drafts import whole_file
from farhand_core.timeline import ISSUE, Span

FORMAT_VERSION = 1

Event: TypeAlias = dict[str, Any]


def check_path(path: str | os.PathLike[str]) -> str:
    """Raises now, and not after the work, if `path` can't be written. Returns it in full."""
    full = os.path.abspath(os.path.expanduser(path))
    try:
        if os.path.exists(full):
            open(full, "a").close()
        if os.path.isfile(full) or not os.path.exists(full):  # it will need a draft beside it
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(full))).close()
    except OSError as error:
        raise _unwritable(full, error) from None
    return full


def write(path: str, recording: Recording) -> None:
    about = {"farhand_trace_version": FORMAT_VERSION, "gaps": recording.gaps}
    try:
        with whole_file(path) as file:
            # One event at a time, since there may be a million.
            file.write(b'{"displayTimeUnit": "ns", "otherData": %s, ' % json.dumps(about).encode())
            file.write(b'"traceEvents": [')
            for index, event in enumerate(_events(recording)):
                file.write(b",\n" if index else b"\n")
                file.write(json.dumps(event, separators=(",", ":")).encode())
            file.write(b"\n]}\n")
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: str, error: OSError) -> FileError:
    return FileError(f"profile: can't write {path}: {error.strerror}")


def _events(recording: Recording) -> Iterator[Event]:
    workers = [track for track in recording.tracks if track.process]
    processes = [None, *sorted({track.process or "" for track in workers})]
    for pid, process in enumerate(processes, 1):
        yield _label("process_name", pid, 0, name=process or "client")
        yield _label("process_sort_index", pid, 0, sort_index=pid)
    ran = {span.id for track in workers for span in track.timeline.spans}
    issued = {s.id for track in recording.tracks for s in track.timeline.spans if s.kind == ISSUE}
    linked = (ran & issued) - {0}
    # A thread whose id is that of a process is taken for its main thread.
    for tid, track in enumerate(recording.tracks, len(processes) + 1):
        place = {"pid": processes.index(track.process) + 1, "tid": tid}
        yield _label("thread_name", place["pid"], tid, name=track.thread)
        for span in _spans(track):
            event = _slice(span, recording.start) | place
            if span.id in linked:  # an arrow, from where an op was issued to where it ran
                event |= {"bind_id": hex(span.id), "flow_in" if track.process else "flow_out": True}
            yield event


def _spans(track: Track) -> Iterator[Span]:
    """Yields the spans by their start, and on the client each run of them under its line."""
    spans = sorted(track.timeline.spans, key=lambda span: (span.start, -span.end))
    if track.process:
        yield from spans
        return
    for line, group in itertools.groupby(spans, lambda span: line_of(span.site)):
        run = list(group)
        if line:
            end = max(span.end for span in run)
            name = os.path.basename(line)
            yield Span("line", name, run[0].site, run[0].start, end, detail=source_of(line))
        yield from run


def _slice(span: Span, origin: int) -> Event:
    return {
        "ph": "X",
        "cat": span.kind,
        "name": span.name,
        "ts": (span.start - origin) / 1000,
        "dur": (span.end - span.start) / 1000,
        "args": {"line": line_of(span.site), "detail": span.detail},
    }


def _label(what: str, pid: int, tid: int, **args: object) -> Event:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args}
