"""The `farhand` command, run as a user runs it."""

import json
import os
import re
import subprocess
import sys

from tests.support import wait_until

FARHAND = (sys.executable, "-P", "-m", "farhand")


def run(*arguments, **variables):
    """Runs a command that ends by itself, with extra environment variables."""
    return subprocess.run(
        [*FARHAND, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )


def status(*arguments, **variables):
    """Returns what `farhand status --json` says, by task."""
    result = run("status", "--json", *arguments, **variables)
    assert result.returncode == 0, result.stderr
    return {task["task"]: task for task in json.loads(result.stdout)["tasks"]}


def error_of(result):
    """Checks that a command failed with one line of explanation, and returns that line."""
    assert result.returncode == 1, result.stderr
    (line,) = (line for line in result.stderr.splitlines() if " INFO " not in line)
    assert line.startswith("Error: ")
    return line


class Running:
    """A command in the background, whose output goes to a file."""

    def __init__(self, arguments, variables, log):
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*FARHAND, *map(str, arguments)],
                env=os.environ | variables,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_text()

    def wait_to_print(self, pattern):
        def look():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not has_ended, self.output
            return match

        return wait_until(look, 60, explain=lambda: self.output)

    def ready(self):
        """Waits until it serves, and returns its address."""
        return self.wait_to_print(r"listening on (\S+)\n")[1]


class Background:
    """Starts commands in `folder`, and kills those that are left when its `with` block ends."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def __call__(self, *arguments, **variables):
        log = self._folder / f"{arguments[0]}-{len(self._started)}.log"
        self._started.append(Running(arguments, variables, log))
        return self._started[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for command in self._started:
            command.process.kill()
            command.process.wait()
