"""Task and device names: `/job:worker/replica:0/task:1/device:CPU:0`, whole or in part."""

from __future__ import annotations

import dataclasses
import functools
import re
from dataclasses import dataclass
from typing import Any, Self

from farhand_core.errors import InvalidArgumentError, InvalidTypeError

LOCAL_JOB = "localhost"

_JOB = r"[A-Za-z][A-Za-z0-9_-]{0,62}"
_NUMBER = r"[0-9]{1,9}"
_FIELD = re.compile(
    rf"job:(?P<job>{_JOB}|\*)"
    rf"|replica:(?P<replica>{_NUMBER}|\*)"
    rf"|task:(?P<task>{_NUMBER}|\*)"
    rf"|(?:device:|(?=(?i:cpu|gpu)(?::|$)))"
    rf"(?P<type>[A-Za-z][A-Za-z0-9_]{{0,62}}|\*)(?::(?P<index>{_NUMBER}|\*))?"
)


class TaskName(str):
    """The full name of one process in a cluster, such as `/job:worker/replica:0/task:1`.

    It is that string, with its fields at hand. Among themselves, names sort by those fields, so
    task 2 comes before task 10.
    """

    __slots__ = ("job", "replica", "task")

    job: str
    replica: int
    task: int

    def __new__(cls, job: str, replica: int, task: int) -> Self:
        name = super().__new__(cls, f"/job:{job}/replica:{replica}/task:{task}")
        name.job, name.replica, name.task = job, replica, task
        return name

    @classmethod
    def parse(cls, text: str) -> TaskName:
        """Reads a name that has a job and a task. The replica defaults to 0."""
        name = DeviceName.parse(text)
        if name.job is None or name.task is None:
            raise InvalidArgumentError(
                f"{text!r} doesn't name one task; write it like '/job:worker/task:0'"
            )
        return cls(name.job, name.replica or 0, name.task)

    def device(self, type: str = "CPU", index: int = 0) -> DeviceName:
        return DeviceName(self.job, self.replica, self.task, type, index)

    def _key(self) -> tuple[str, int, int]:
        return self.job, self.replica, self.task

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskName, self._key()

    def __lt__(self, other: str) -> bool:
        return self._key() < other._key() if isinstance(other, TaskName) else str(self) < other

    def __gt__(self, other: str) -> bool:
        return other < self if isinstance(other, TaskName) else str(self) > other

    def __le__(self, other: str) -> bool:
        return not self > other

    def __ge__(self, other: str) -> bool:
        return not self < other


LOCAL_TASK = TaskName(LOCAL_JOB, 0, 0)


@dataclass(frozen=True)
class DeviceName:
    """A device name in which any field may be left open, as `None`."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    index: int | None = None

    @staticmethod
    def parse(text: str) -> DeviceName:
        """Reads fields in any order. `*` leaves one open, and `/cpu:0` is `/device:CPU:0`."""
        if not isinstance(text, str):
            raise InvalidTypeError(
                f"a device or task name is a string like '/job:worker/task:0', not {text!r}"
            )
        return _parse(text)

    def refined(self, inner: DeviceName) -> DeviceName:
        """Returns this name with every field that `inner` sets replaced."""
        return dataclasses.replace(self, **inner._fields())

    def matches(self, other: DeviceName) -> bool:
        """Tells whether `other` agrees with every field that this name sets."""
        return all(getattr(other, field) == value for field, value in self._fields().items())

    def matches_task(self, task: TaskName) -> bool:
        """Tells whether `task` agrees with this name's job, replica and task."""
        return DeviceName(self.job, self.replica, self.task).matches(task.device())

    def _fields(self) -> dict[str, Any]:
        return {field: value for field, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        fields = self._fields()
        text = "".join(f"/{f}:{fields[f]}" for f in ("job", "replica", "task") if f in fields)
        if self.type is not None or self.index is not None:
            text += f"/device:{self.type or '*'}:{fields.get('index', '*')}"
        return text


def check_job(job: str) -> str:
    """Returns `job` if a cluster may have a job of that name."""
    if not isinstance(job, str) or not re.fullmatch(_JOB, job):
        raise InvalidArgumentError(
            f"{job!r} is not a job name: start with a letter, then use up to 62 letters, "
            "digits, '_' or '-'"
        )
    if job == LOCAL_JOB:
        raise InvalidArgumentError(f"the job name {LOCAL_JOB!r} stands for the calling process")
    return job


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> DeviceName:
    fields: dict[str, str] = {}
    for part in filter(None, text.strip().split("/")):
        match = _FIELD.fullmatch(part)
        if match is None:
            detail = "" if part == text else f": {part!r} is not understood"
            raise InvalidArgumentError(
                f"{text!r} is not a device name{detail}. Write "
                "'/job:worker/replica:0/task:0/device:CPU:0', or some of those fields"
            )
        for field, value in match.groupdict().items():
            if value is None:
                continue
            if field in fields:
                raise InvalidArgumentError(f"the device name {text!r} gives its {field} twice")
            fields[field] = value
    given = {field: value for field, value in fields.items() if value != "*"}
    replica, task, index = (
        int(given[field]) if field in given else None for field in ("replica", "task", "index")
    )
    kind = given["type"].upper() if "type" in given else None
    return DeviceName(given.get("job"), replica, task, kind, index)
