"""Kills a save before each of its calls into the operating system, and checks what is left.

It is a program of its own so that it can fork, which is much faster than starting Python again.
"""

import itertools
import os
import signal
import sys

import numpy as np

import farhand as fh

CALLS = {"open", "write", "flush", "fsync", "close", "replace", "unlink", "mkdir", "listdir"}


def save_until_call(checkpoint, step, number):
    """Returns whether a child's save was killed, which it is at its `number`th call."""
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in CALLS and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        sys.setprofile(watch)
        checkpoint.save(step)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def main(folder):
    variables = [fh.Variable(np.zeros(5000)), fh.Variable(0)]
    checkpoint = fh.Checkpoint(folder, variables, keep=1)
    for number in itertools.count():
        for variable in variables:
            variable.assign(1)
        before = 2 * number
        checkpoint.save(before + 1)
        assert len(os.listdir(folder)) == 2, "the killed save's files should have gone"
        for variable in variables:
            variable.assign(2)
        was_killed = save_until_call(checkpoint, before + 2, number)
        for variable in variables:
            variable.assign(0)
        step = checkpoint.restore() - before
        assert all(np.all(variable.numpy() == step) for variable in variables)
        print(step)
        if not was_killed:
            return


if __name__ == "__main__":
    main(sys.argv[1])
