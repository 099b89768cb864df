"""Ctrl-C at each step of a `with` block leaves no scope on, and no tape recording."""

import contextlib
import inspect
import itertools

import numpy as np
import pytest

import farhand as fh
from farhand._runtime import scope
from tests.faults.test_interrupts import interrupt_at

LOCAL = "/job:localhost"


def steps_of(action):
    """Interrupts `action` at each step in turn, and holds on to the error as a notebook does."""
    errors = []

    def remembered():
        try:
            action()
        except KeyboardInterrupt as error:
            errors.append(error)
            raise

    action()
    modes = np.geterr()
    for step in itertools.count():
        if not interrupt_at(step, remembered):
            break
        assert np.geterr() == modes
        yield
    assert step > 5


BLOCKS = {
    "device": lambda x: fh.device(LOCAL),
    "deferred_errors": lambda x: fh.deferred_errors(),
    "tape": lambda x: fh.GradientTape(),
    "accumulator": lambda x: fh.ForwardAccumulator(x, 1.0),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_ends(name):
    x, outer = fh.Variable(2.0), scope.current_scope()

    def action():
        with BLOCKS[name](x):
            x * x

    for _ in steps_of(action):
        assert scope.current_scope() is outer
        assert not scope.listeners


def test_a_parallel_device_ends():
    parallel = fh.ParallelDevice([LOCAL] * 2)

    def action():
        with parallel, parallel:
            pass

    for _ in steps_of(action):
        assert fh.ones(1).device == LOCAL


def test_a_tape_stops_recording_and_can_be_entered_again():
    x, tape = fh.Variable(2.0), fh.GradientTape(persistent=True)

    def action():
        with tape:
            y = x * x
        tape.gradient(y, x)

    for _ in steps_of(action):
        assert tape.gradient(x * x, x) is None
        assert scope.current_scope().outer is None


def test_a_tape_records_again_after_stop_recording():
    x = fh.Variable(2.0)

    def action():
        with tape.stop_recording():
            pass

    with fh.GradientTape(persistent=True) as tape:
        for _ in steps_of(action):
            assert tape.gradient(x * x, x) == 4


def test_looking_at_an_open_tape_does_not_end_it():
    x = fh.Variable(2.0)
    with fh.GradientTape() as tape:
        inspect.getmembers(tape)
        y = x * x
    assert tape.gradient(y, x) == 4


def test_blocks_work_in_an_exit_stack_and_whenever_they_were_made():
    x, made_earlier = fh.Variable(2.0), fh.device(LOCAL)
    with contextlib.ExitStack() as stack:
        tape = stack.enter_context(fh.GradientTape())
        stack.enter_context(made_earlier)
        y = x * x
    assert tape.gradient(y, x) == 4
    assert scope.current_scope().outer is None
