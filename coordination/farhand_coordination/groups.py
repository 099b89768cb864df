"""Groups of tasks, named by whole and partial names."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.names import DeviceName, TaskName

Tasks = str | Iterable[str]

_NAMES_SHOWN = 50


@dataclass(frozen=True)
class Group:
    """Tasks that are named outright, whether or not they exist yet, and tasks that match."""

    named: frozenset[TaskName] = frozenset()
    patterns: frozenset[DeviceName] = frozenset()
    with_scripts: bool = False

    @staticmethod
    def of(tasks: Tasks) -> Group:
        if isinstance(tasks, str):
            tasks = [tasks]
        if not isinstance(tasks, Iterable):
            raise InvalidTypeError(
                f"tasks is a name like '/job:worker', or a list of names, not {tasks!r}"
            )
        names = tuple(map(str, tasks))
        if not names:
            raise InvalidArgumentError("tasks is empty; name some, or leave it out")
        return _parse(names)

    @staticmethod
    def around(job: str, expected: Iterable[TaskName] = ()) -> Group:
        """Returns the default group. It leaves out other jobs' daemons, which never arrive."""
        named = frozenset(task for task in expected if task.job == job)
        return Group(named, frozenset([DeviceName(job)]), with_scripts=True)

    def includes(self, task: TaskName, *, runs_server: bool = False) -> bool:
        if task in self.named or (self.with_scripts and not runs_server):
            return True
        return any(pattern.matches_task(task) for pattern in self.patterns)

    def names(self) -> list[str]:
        return sorted(str(name) or "/" for name in (*self.named, *self.patterns))


@functools.lru_cache(maxsize=16)
def with_ranks(group: Group, job: str, replica: int, count: int) -> Group:
    """Names outright the ranks of a launch that `group` stands for, registered or not."""
    ranks = (TaskName(job, replica, rank) for rank in range(count))
    return replace(group, named=group.named.union(filter(group.includes, ranks)))


def spell_out(tasks: Iterable[str]) -> str:
    """Returns the names for a message, which must stay readable with a thousand of them."""
    names = [str(task) for task in tasks]
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


# Every task at a barrier sends the same list.
@functools.lru_cache(maxsize=16)
def _parse(names: tuple[str, ...]) -> Group:
    named, patterns = set(), set()
    for text in names:
        name = DeviceName.parse(text)
        if name.job is not None and name.task is not None:
            named.add(TaskName.parse(text))
        else:
            patterns.add(DeviceName(name.job, name.replica, name.task))
    return Group(frozenset(named), frozenset(patterns))
