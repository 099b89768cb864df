from farhand._remote.recovery import cuts
from tests.recovery.simulation import Simulation, simulate


def test_no_schedule_of_faults_hangs_repeats_a_save_or_changes_a_value():
    seen = simulate(range(300))
    for event in ("replay", "replay from a cut", "cut at a mark", "move", "every copy"):
        assert seen[event], event


def test_a_program_that_is_held_during_a_replay_keeps_the_planner_awake(monkeypatch):
    """Nothing nudges it when the replay catches up, which is when the cut can start."""
    monkeypatch.setattr(cuts, "LOG_BYTES", -1)
    simulation = Simulation(0)
    streams = list(simulation.streams.values())
    for stream in streams:
        stream.log.heard = (5, 0)
    simulation.planner.step(streams, 0.0)
    assert all(stream.is_held for stream in streams)
    assert simulation.planner.is_busy
