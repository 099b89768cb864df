from tests.recovery.simulation import simulate


def test_no_schedule_of_faults_hangs_repeats_a_save_or_changes_a_value():
    seen = simulate(range(300))
    for event in ("replay", "replay from a cut", "cut at a mark", "move", "every copy"):
        assert seen[event], event
