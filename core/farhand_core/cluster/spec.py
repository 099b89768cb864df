"""Cluster specs: which tasks there are and where they listen, as people write that down."""

from __future__ import annotations

import json
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from farhand_core.errors import InvalidArgumentError, InvalidTypeError, UnsupportedError
from farhand_core.names import TaskName, check_job
from farhand_core.net.addresses import Address

_EXAMPLE = '{"worker": ["host:port"]}'

# A launcher lists these roles in `TF_CONFIG` with the rest, though they usually run only a script.
_SCRIPT_JOBS = frozenset(["chief", "master", "evaluator"])


class ClusterSpec:
    """An immutable map from tasks to addresses.

    Each job has a list of addresses, or a map from task numbers to addresses:

        ClusterSpec({"worker": ["a:7001", "[::1]:7001"], "ps": {"3": "b:7001"}})

    A dict shaped like `TF_CONFIG` works too: its "cluster" is read, and its "task" becomes
    `current_task`.
    """

    __slots__ = ("_current_task", "_optional_jobs", "_tasks")

    def __init__(self, mapping: Mapping[str, Any] | ClusterSpec) -> None:
        if isinstance(mapping, ClusterSpec):
            self._tasks: dict[TaskName, Address] = mapping._tasks
            self._current_task: TaskName | None = mapping._current_task
            self._optional_jobs: frozenset[str] = mapping._optional_jobs
            return
        if not isinstance(mapping, Mapping):
            raise InvalidTypeError(
                f"a cluster spec maps jobs to addresses, like {_EXAMPLE}, not {_show(mapping)}"
            )
        jobs = _stripped(mapping.items())
        self._current_task, self._optional_jobs = None, frozenset()
        if _is_tf_config(jobs):
            _check_no_job_outside(jobs)
            self._current_task = _current_task(jobs.get("task"))
            self._optional_jobs = _SCRIPT_JOBS
            jobs = _stripped(jobs["cluster"].items())
        self._tasks = dict(sorted(_read_jobs(jobs)))
        _check_distinct(self._tasks)
        _check_listed(self._current_task, self._tasks)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> ClusterSpec:
        """Reads a `.json`, `.yaml`, `.yml` or `.toml` file. Any other name is read as JSON."""
        path = Path(os.path.expanduser(path))
        load = {".yaml": _load_yaml, ".yml": _load_yaml, ".toml": _load_toml}
        try:
            spec = cls(load.get(path.suffix.lower(), _load_json)(path.read_bytes()) or {})
        except OSError as error:
            raise InvalidArgumentError(
                f"can't read the cluster spec {path}: {error.strerror}"
            ) from None
        except (ValueError, InvalidTypeError, RecursionError) as error:
            raise InvalidArgumentError(f"in the cluster spec {path}: {error}") from None
        if not spec.tasks:
            raise InvalidArgumentError(f"in the cluster spec {path}: there are no tasks")
        return spec

    @classmethod
    def from_environment(cls) -> ClusterSpec | None:
        """Reads `TF_CONFIG`. Returns `None` if it is unset or names no cluster."""
        text = os.environ.get("TF_CONFIG", "").removeprefix("\ufeff").strip()
        if not text:
            return None
        try:
            config = _load_json(text)
            if isinstance(config, dict) and config.keys() <= {"task", "environment", "rpc_layer"}:
                return None
            spec = cls(config)
        except (ValueError, InvalidTypeError, RecursionError) as error:
            raise InvalidArgumentError(f"in TF_CONFIG: {error}") from None
        return spec if spec.tasks else None

    @property
    def tasks(self) -> Mapping[TaskName, Address]:
        """Every task's address, sorted by task."""
        return MappingProxyType(self._tasks)

    @property
    def jobs(self) -> tuple[str, ...]:
        """The names of the jobs that have tasks, sorted."""
        return tuple(dict.fromkeys(task.job for task in self._tasks))

    @property
    def current_task(self) -> TaskName | None:
        """The task that `TF_CONFIG` says this process is. Only an evaluator needn't be listed."""
        return self._current_task

    def as_dict(self) -> dict[str, list[str] | dict[int, str]]:
        """Returns each job's addresses: a list, or a dict if its task numbers have gaps."""
        jobs: dict[str, dict[int, str]] = {}
        for task, address in self._tasks.items():
            jobs.setdefault(task.job, {})[task.task] = str(address)
        return {
            job: list(tasks.values()) if max(tasks) == len(tasks) - 1 else tasks
            for job, tasks in jobs.items()
        }

    def _awaited(self) -> set[TaskName]:
        """Returns the tasks that are sure to run a daemon, which a client can thus wait for."""
        sure = {task for task in self._tasks if task.job not in self._optional_jobs}
        return sure or set(self._tasks)

    def __eq__(self, other: object) -> bool:
        return self._tasks == other._tasks if isinstance(other, ClusterSpec) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._tasks.items()))

    def __repr__(self) -> str:
        return f"ClusterSpec({self.as_dict()})"


def _is_tf_config(top: Mapping[Any, Any]) -> bool:
    """Tells `TF_CONFIG`'s "cluster", which holds jobs, from a job of that name."""
    cluster = top.get("cluster")
    return isinstance(cluster, Mapping) and all(_number(key) is None for key in cluster)


def _check_no_job_outside(config: Mapping[Any, Any]) -> None:
    """Launchers add keys of their own to `TF_CONFIG`. A list, though, is a misplaced job."""
    for key, value in config.items():
        if isinstance(value, list | tuple):
            raise InvalidArgumentError(f"{key!r} is beside 'cluster'; a job belongs inside it")


def _current_task(task: Any) -> TaskName | None:
    if not task:
        return None
    fields = _stripped(task.items()) if isinstance(task, Mapping) else {}
    job, index = fields.get("type"), _number(fields.get("index", 0))
    if not isinstance(job, str) or index is None:
        raise InvalidArgumentError(
            f'\'task\' should be like {{"type": "worker", "index": 0}}, not {_show(task)}'
        )
    return TaskName(check_job(job.strip()), 0, index)


def _check_listed(task: TaskName | None, tasks: Mapping[TaskName, Address]) -> None:
    if task is None or task in tasks or not tasks:
        return
    if numbers := [other.task for other in tasks if other.job == task.job]:
        raise InvalidArgumentError(
            f"'task' has the index {task.task}, but job {task.job!r} has only {_show(numbers)}"
        )
    if task.job != "evaluator":  # which by custom is no part of the cluster
        jobs = sorted({other.job for other in tasks})
        raise InvalidArgumentError(f"'task' has the type {task.job!r}, but the jobs are {jobs}")


def _read_jobs(jobs: Mapping[Any, Any]) -> Iterator[tuple[TaskName, Address]]:
    for job, tasks in jobs.items():
        check_job(job)
        for index, address in _numbered(job, tasks).items():
            yield TaskName(job, 0, index), _address(address, f"job {job!r}, task {index}")


def _numbered(job: str, tasks: Any) -> dict[int, Any]:
    if isinstance(tasks, list | tuple) and not isinstance(tasks, Address):
        return dict(enumerate(tasks))
    if not isinstance(tasks, Mapping):
        raise InvalidArgumentError(
            f'job {job!r} needs a list of addresses, like ["host:port"], or a map from task '
            f"numbers to addresses, not {_show(tasks)}"
        )
    numbered = {}
    for key, address in tasks.items():
        index = _number(key)
        if index is None:
            raise InvalidArgumentError(f"job {job!r}: the key {_show(key)} is not a task number")
        if index in numbered:
            raise InvalidArgumentError(f"job {job!r}: the key {key!r} gives task {index} twice")
        numbered[index] = address
    return numbered


def _number(key: Any) -> int | None:
    is_number = isinstance(key, int | str) and re.fullmatch(r"[0-9]{1,9}", str(key).strip())
    return int(str(key).strip()) if is_number else None


def _address(written: Any, where: str) -> Address:
    if not isinstance(written, str | Address):
        raise InvalidArgumentError(f"{where}: {_show(written)} is not a 'host:port' string")
    try:
        address = Address.parse(str(written).strip().removeprefix("grpc://"))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{where}: {error}") from None
    if address.port == 0:
        raise InvalidArgumentError(f"{where}: {address} needs the port that the task listens on")
    return address


def _check_distinct(tasks: Mapping[TaskName, Address]) -> None:
    owners: dict[str, TaskName] = {}
    for task, address in tasks.items():
        owner = owners.setdefault(str(address).lower(), task)
        if owner != task:
            raise InvalidArgumentError(f"{owner} and {task} have the same address, {address}")


def _stripped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Returns a dict without spaces around its keys. Parsers would keep the last of a repeat."""
    mapping = {}
    for written, value in pairs:
        key = written.strip() if isinstance(written, str) else written
        if key in mapping:
            raise InvalidArgumentError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


def _show(value: Any) -> str:
    return reprlib.repr(value)


def _load_json(content: bytes | str) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_stripped)
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        raise InvalidArgumentError(f"not valid JSON: {error}, near {near!r}") from None


def _load_toml(content: bytes) -> Any:
    import tomllib

    text = content.decode("utf-8-sig")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The parser gives only a position, even for a repeated key. Its line shows the key.
        position = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(position[1]) - 1 if position else -1].strip()
        raise InvalidArgumentError(f"not valid TOML: {error}: {line!r}") from None


def _load_yaml(content: bytes) -> Any:
    try:
        import yaml
    except ImportError:
        raise UnsupportedError(
            "a YAML cluster spec needs PyYAML: install it, or Farhand's extra `yaml`"
        ) from None

    # The base loader leaves scalars as text. Others read the job "no" as False, task 010 as 8
    # and the address 10:22 as 622.
    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            return _stripped(
                (self.construct_scalar(key), self.construct_object(value, deep=True))
                for key, value in node.value
            )

    try:
        return yaml.load(content, Loader)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        hint = " (an IPv6 address needs quotes)" if re.search(rb"\s\[[\w:.]+\]:", content) else ""
        raise InvalidArgumentError(f"not valid YAML: {reason}{hint}") from None
