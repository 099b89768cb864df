"""What Slurm's variables say of this process: its task, its share of a node, its coordinator."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator

from farhand_core.errors import FailedPreconditionError, InvalidArgumentError
from farhand_core.net.addresses import Address
from farhand_server.hardware import machine

# Below the ports that Linux hands out, and above those that Slurm usually reserves for MPI.
_PORTS = range(20_000, 30_000)

# Slurm numbers the batch script and the interactive shell from the top, as steps of their own.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

_MEBIBYTE = 1 << 20

_HOST_PATTERN = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def expand_hosts(text: str) -> Iterator[str]:
    """Yields the names in a host list such as "rack[1-2]n[08-10,15],gpu7", in Slurm's order."""
    if not re.fullmatch(f"{_HOST_PATTERN}(?:,{_HOST_PATTERN})*", text, re.ASCII):
        raise InvalidArgumentError(f"{text!r} is not a Slurm host list, like 'node[01-04,07],gpu1'")
    for pattern in re.findall(_HOST_PATTERN, text):
        pieces = re.split(r"[][]", pattern)  # every second one was in brackets
        choices = [_numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> Iterator[str]:
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        if last and int(last) < int(first):
            raise InvalidArgumentError(f"the range {span} in a Slurm host list runs backwards")
        for number in range(int(first), int(last or first) + 1):
            yield str(number).zfill(len(first))


@dataclasses.dataclass(frozen=True)
class Job:
    """The Slurm job that this process is in.

    Attributes:
        attempt: How often it has been requeued.
        step: The number of the `srun` that this process is in.
        node: Slurm's name for this machine. A shell on a login node has none.
        rank: This process's number among those that its `srun` started. A batch script or an
            interactive shell has none, since it may run many programs.
        ranks: How many processes that `srun` started.
    """

    id: int
    attempt: int
    step: int | None
    hosts: tuple[str, ...]
    node: str | None
    rank: int | None
    ranks: int | None

    @property
    def coordinator(self) -> str:
        """Where the job's processes meet: on its first node, at a port that its id picks."""
        host = "127.0.0.1" if self.hosts == (self.node,) else self.hosts[0]
        return str(Address(host, _PORTS[self.id % len(_PORTS)]))

    def coordinator_listen(self) -> str:
        if self.node != self.hosts[0]:
            raise FailedPreconditionError(
                f"Slurm job {self.id} looks for its coordinator on {self.hosts[0]}, and this is "
                f"{self.node or 'not one of its nodes'}: start it from the batch script, or pass "
                "--listen and set FARHAND_COORDINATOR"
            )
        port = Address.parse(self.coordinator).port
        return str(Address(interface_for(self.coordinator), port))


def current_job() -> Job | None:
    """Returns the job, or `None` outside Slurm and under `FARHAND_SLURM=0`."""
    hosts = os.environ.get("SLURM_JOB_NODELIST")
    if not hosts or os.environ.get("FARHAND_SLURM") == "0":
        return None
    job_id = _number("SLURM_JOB_ID")
    if job_id is None:
        return None
    step = _number("SLURM_STEP_ID")
    is_task = step is not None and step < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ
    return Job(
        id=job_id,
        attempt=_number("SLURM_RESTART_COUNT") or 0,
        step=step,
        hosts=tuple(expand_hosts(hosts)),
        node=os.environ.get("SLURMD_NODENAME"),
        rank=_number("SLURM_PROCID") if is_task else None,
        ranks=_number("SLURM_STEP_NUM_TASKS") if is_task else None,
    )


def interface_for(coordinator: str) -> str:
    """Returns the host to listen on: every interface, unless the cluster is all on this node."""
    is_here = all(Address.parse(address).is_loopback for address in coordinator.split(","))
    return "127.0.0.1" if is_here else "0.0.0.0"


def core_share() -> int:
    """Returns this task's cores. Where Slurm doesn't bind tasks, nothing else would tell."""
    cores = machine.core_count()
    share = _number("SLURM_CPUS_PER_TASK") or (_number("SLURM_CPUS_ON_NODE") or cores) // _sharers()
    return max(1, min(share, cores))


def memory_share() -> int:
    """Returns this task's memory limit. A job's tasks on a node have one allowance between them."""
    per_cpu, cpus = _number("SLURM_MEM_PER_CPU") or 0, _number("SLURM_CPUS_ON_NODE") or 0
    mebibytes = _number("SLURM_MEM_PER_NODE") or per_cpu * cpus  # 0 stands for the whole node
    return machine.default_memory_limit(mebibytes * _MEBIBYTE or None) // _sharers()


def _sharers() -> int:
    """Returns how many of this `srun`'s tasks are on this node."""
    return os.environ.get("SLURM_GTIDS", "").count(",") + 1


def _number(variable: str) -> int | None:
    text = os.environ.get(variable)
    if not text:
        return None
    if not re.fullmatch("[0-9]+", text):
        raise InvalidArgumentError(f"{variable} should be a number, and is {text!r}")
    return int(text)
