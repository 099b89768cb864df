"""What a launcher, such as `farhand run` or `srun`, says of a script's place among its ranks."""

from __future__ import annotations

import os

from farhand._cluster import slurm
from farhand_coordination.claims import Claim
from farhand_core.names import TaskName


def own_name(given: str | None, *, heed_slurm: bool) -> tuple[TaskName | None, Claim]:
    """Returns the name under which this script joins, if any, and how it asks for that.

    A name that is `given` is kept as it is. A launcher's may be in use, since all that a rank
    starts, such as the kernels of a notebook server, inherit its variables.
    """
    rank: str | int | None = os.environ.get("FARHAND_RANK") or None
    launch = os.environ.get("FARHAND_LAUNCH", "")
    if rank is None and heed_slurm and (job := slurm.current_job()):
        rank, launch = job.rank, f"slurm/{job.id}.{job.step}"
    launched = None if rank is None else TaskName.parse(f"/job:client/task:{rank}")
    task = launched if given is None else TaskName.parse(given)
    if launched is None or task != launched:
        return task, Claim()
    return task, Claim(ranks=rank_count() or 0, launch=launch if given is None else "")


def rank_count() -> int | None:
    text = os.environ.get("FARHAND_WORLD_SIZE", "")
    if not text and (job := slurm.current_job()):
        return job.ranks
    return int(text) if text.isdecimal() else None
