"""Ways to look into a session's recovery."""

from pathlib import Path

from tests.support import wait_until


def cut(session):
    """Has every stream cut after the work so far, as a long program's would be."""
    session.sync()
    links = session._links()
    batches = {link: link.log.last for link in links}

    def is_done():
        for link in links:
            if link.log.cut < batches[link]:
                link.hasten_cut()
        return all(link.log.cut >= batch for link, batch in batches.items())

    wait_until(is_done)


def host_of(tensor):
    return tensor.device._link.route.task


def copies(rig):
    folders = [Path(worker.settings["spill_dir"]) for worker in rig.workers]
    return {path for folder in folders for path in folder.glob("*/*/[0-9a-f]*") if not path.suffix}
