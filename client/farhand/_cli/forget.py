"""`farhand forget`."""

from farhand._cli import flags
from farhand._cli.groups import Connection
from farhand_core.names import TaskName


def forget(tasks: flags.Tasks, connection: Connection) -> None:
    """Strike tasks that are gone for good off the coordinator's list.

    Nothing then shows them, or waits for them to return.

    \b
    Example:
      farhand forget /job:worker/task:3 --coordinator head:7470
    """
    names = [TaskName.parse(task) for task in tasks]
    with connection.attach() as (agent, _):
        for name in names:
            agent._forget(name, connection.timeout)
            print(f"{name} is forgotten")
