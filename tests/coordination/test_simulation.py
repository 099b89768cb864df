from collections import Counter

import pytest

from tests.coordination.simulation import Simulation


def simulate(seeds, steps):
    seen = Counter()
    for seed in seeds:
        simulation = Simulation(seed)
        try:
            simulation.run(steps)
        except Exception as error:
            error.add_note(f"replay with Simulation({seed}).run({steps})")
            raise
        seen += simulation.seen
    return seen


def test_invariants_hold_in_many_schedules():
    seen = simulate(range(500), steps=150)
    # The schedules are worth running only while they reach the hard cases.
    for event in (
        "rounds of several",
        "superseded",
        "WorkerLostError",
        "AbortedError",
        "CancelledError",
        "DeadlineExceededError",
    ):
        assert seen[event] >= 20, seen


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_invariants_hold_in_long_schedules():
    assert simulate(range(2000, 3500), steps=1000)["rounds of several"] > 1000


def test_a_seed_replays_exactly():
    first, second = Simulation(7), Simulation(7)
    first.run(500)
    second.run(500)
    assert (first.records, first.sums, first.seen) == (second.records, second.sums, second.seen)
