"""Which name a newcomer gets. None is taken from a worker, or a launched rank, that still runs."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from farhand_coordination.machines.roster import Roster
from farhand_core.names import TaskName
from farhand_protos.v1 import coordination_pb2 as pb


class Taken(Exception):
    """The name is a worker's that may still run."""

    def __init__(self, task: TaskName) -> None:
        self.task = task


def choose(
    wish: TaskName, hello: pb.AgentMessage.Hello, roster: Roster, attached: Collection[TaskName]
) -> TaskName:
    """Returns the name for the sender of `hello`, or raises `Taken`."""
    member = hello.member
    if hello.joined:
        return wish
    if hello.any_number or member.launch.id:
        for task in roster:  # the answer to an earlier hello may have been lost
            if roster[task].member.incarnation == member.incarnation and task.job == wish.job:
                return task
    if member.address:
        return _for_worker(wish, hello, roster, attached)
    return _for_rank(wish, member.launch.id, roster, attached) if member.launch.id else wish


def _for_worker(
    task: TaskName, hello: pb.AgentMessage.Hello, roster: Roster, attached: Collection[TaskName]
) -> TaskName:
    while hello.any_number and task in attached:
        task = TaskName(task.job, task.replica, task.task + 1)
    if task not in roster or roster[task].member.incarnation == hello.member.incarnation:
        return task
    holder = roster[task].member
    # A lost worker may come back with its tensors, so only one that asks for its number ends that.
    may_return = hello.any_number and holder.state == pb.Member.LOST
    may_run = bool(holder.address) and (holder.state == pb.Member.ALIVE or may_return)
    if may_run and holder.incarnation != hello.replaces:
        raise Taken(task)
    return task


def _for_rank(
    wish: TaskName, launch: str, roster: Roster, attached: Collection[TaskName]
) -> TaskName:
    """Keeps the ranks of a launch together, in a replica that no other launch is using."""
    launches = {(t.replica, roster[t].member.launch.id) for t in attached if t.job == wish.job}
    own = sorted(replica for replica, other in launches if other == launch)
    used = {replica for replica, other in launches if other}
    unused = (replica for replica in itertools.count(wish.replica) if replica not in used)
    names = (TaskName(wish.job, replica, wish.task) for replica in itertools.chain(own, unused))
    return next(task for task in names if task not in attached)
