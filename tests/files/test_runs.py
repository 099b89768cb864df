"""What a checkpoint holds, and whose checkpoints a save may drop."""

from collections import namedtuple

import numpy as np
import pytest

import farhand as fh
from farhand.errors import AlreadyExistsError, NotFoundError
from tests.support import PS


@pytest.fixture(autouse=True)
def _unseeded_afterwards():
    yield
    fh.random.seed()


def saved(folder, *steps, value=0.0, name="w", **options):
    checkpoint = fh.Checkpoint(folder, {name: fh.Variable(value)}, **options)
    for step in steps:
        checkpoint.save(step)
    return checkpoint


def restored(folder, step=None, name="w"):
    variable = fh.Variable(-1.0)
    return fh.Checkpoint(folder, {name: variable}).restore(step), float(variable)


def test_a_run_drops_only_its_own_checkpoints(folder):
    saved(folder, 100_000, value=7.0)
    saved(folder, None, value=8.0, name="other")
    assert saved(folder, 1, 2, 3, keep=2).steps() == [100_000, 100_001, 2, 3]
    assert restored(folder, 100_000) == (100_000, 7)
    assert restored(folder, name="other") == (100_001, 8)


def test_another_runs_step_is_replaced_only_on_request(folder):
    saved(folder, 5, value=7.0)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    again = saved(folder, value=8.0)
    with pytest.raises(AlreadyExistsError, match="step 5 of another run"):
        again.save(5)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    again.save(5, replace=True)
    assert restored(folder) == (5, 8) and len(list(folder.iterdir())) == 2


def test_a_run_that_restores_and_goes_on_is_the_same_run(folder):
    for _ in range(3):
        checkpoint = saved(folder, keep=2)
        checkpoint.restore()
        checkpoint.save()
    assert checkpoint.steps() == [2, 3]
    rewound = saved(folder, keep=2)
    assert (rewound.restore(2), rewound.save(3), rewound.steps()) == (2, 3, [2, 3])


def test_a_higher_step_is_never_dropped_for_a_lower_one(folder):
    checkpoint = saved(folder, 1, 100_000, keep=2)
    checkpoint.restore(1)
    for step in (2, 3, 4):
        checkpoint.save(step)
    assert checkpoint.steps() == [100_000, 3, 4]
    assert saved(folder / "counts again", 100_000, 1, 2, keep=1).steps() == [100_000, 2]


def test_a_run_that_counts_anew_or_borrows_some_variables_is_another(folder):
    fh.Checkpoint(folder, {"w": fh.Variable(1.0), "head": fh.Variable(2.0)}, keep=1).save(50)
    borrower = saved(folder, keep=1)
    assert (borrower.restore(), borrower.save(), borrower.steps()) == (50, 51, [50, 51])
    tuned = saved(folder, keep=1)
    assert (tuned.restore(), tuned.save(1), tuned.save(60)) == (51, 1, 60)
    assert tuned.steps() == [50, 51, 60]


@pytest.mark.parametrize(("keep", "left"), [(None, [1, 2, 3, 5]), (3, [2, 3, 5]), (1, [5])])
def test_a_checkpoint_stays_for_as_long_as_it_was_meant_to(folder, keep, left):
    w = fh.Variable(0.0)
    for each in (keep, keep, keep, 1, 1):
        fh.Checkpoint(folder, w, keep=each).save()
    assert fh.Checkpoint(folder, w).steps() == left


def test_a_dict_is_read_at_each_save_and_restore(folder):
    checkpoint = fh.Checkpoint(folder, weights := {}, keep=1)
    with pytest.raises(ValueError, match="at least one variable"):
        checkpoint.save()
    weights["old"] = fh.Variable(1.0)
    checkpoint.save()
    weights["w"] = weights.pop("old").assign(7)
    checkpoint.save()
    weights["w"] = fh.Variable(0.0)
    assert (checkpoint.restore(), float(weights["w"]), checkpoint.steps()) == (2, 7, [2])
    with pytest.raises(NotFoundError):
        restored(folder, name="old")


def test_named_tuples_match_by_field(folder):
    before = namedtuple("Norm", "scale shift")(fh.Variable(1.0), fh.Variable(2.0))
    after = namedtuple("Norm", "shift scale")(fh.Variable(0.0), fh.Variable(0.0))
    fh.Checkpoint(folder, [before], optimizer=fh.optim.Adam()).save()
    fh.Checkpoint(folder, [after], optimizer=fh.optim.Adam()).restore()
    assert (float(after.scale), float(after.shift)) == (1, 2)
    with pytest.raises(NotFoundError, match="'0/gain'"):
        fh.Checkpoint(folder, [namedtuple("Norm", "gain shift")(*after)]).restore()


@pytest.mark.parametrize("by_name", [False, True])
def test_one_variable_does_not_take_two_values(session, folder, by_name):
    fh.Checkpoint(folder.name, [fh.Variable(x, device=PS) for x in (3.0, 3.0, -8.0)]).save()
    tied = [fh.Variable(0.5, shared_name="tied", device=PS) for _ in range(3)]
    tied = tied if by_name else tied[:1] * 3
    with pytest.raises(ValueError, match="different values for '0' and '2'"):
        fh.Checkpoint(folder.name, tied).restore()
    assert float(tied[0]) == 0.5
    fh.Checkpoint(folder.name, tied[:2]).restore()
    assert float(tied[0]) == 3
    tied[0].delete()


def test_an_optimisers_rate_and_its_later_state_are_saved(folder):
    def start():
        w, optimizer = fh.Variable(1.0), fh.optim.SGD(fh.Variable(0.5))
        return w, optimizer, fh.Checkpoint(folder, w, optimizer=optimizer)

    w, optimizer, checkpoint = start()
    checkpoint.save(0)
    optimizer.momentum = 0.5
    optimizer.learning_rate.assign(0.125)
    optimizer.apply(fh.asarray(2.0), w)
    checkpoint.save(1)

    w, optimizer, checkpoint = start()
    checkpoint.restore()
    optimizer.momentum = 0.5
    values = [w, optimizer.learning_rate, optimizer.state(w)["velocity"]]
    assert list(map(float, values)) == [0.75, 0.125, 2]
    checkpoint.restore(0)
    assert list(map(float, values)) == [1, 0.5, 0]
    with pytest.raises(NotFoundError, match="variable:mean"):
        fh.Checkpoint(folder, w, optimizer=fh.optim.Adam()).restore()


def test_numbers_that_a_run_changed_are_restored_unless_the_program_gives_others(folder):
    def start(rate):
        optimizer = fh.optim.SGD(rate)
        checkpoint = fh.Checkpoint(folder, fh.Variable(1.0), optimizer=optimizer)
        checkpoint.restore()
        return optimizer, checkpoint

    for _ in range(2):
        optimizer, checkpoint = start(0.5)
        optimizer.learning_rate /= 2
        optimizer.momentum, optimizer.nesterov = 0.9, True
        checkpoint.save()
    for rate, expected in [(0.5, 0.125), (0.3, 0.3), (fh.Variable(0.5), 0.5)]:
        optimizer, _ = start(rate)
        assert float(optimizer.learning_rate) == expected
        assert (optimizer.momentum, optimizer.nesterov) == (0.9, True)


def test_a_name_with_a_colon_is_not_taken_for_an_optimisers_state(folder):
    weights = {"dense": fh.Variable(1.0), "dense:bias": fh.Variable(2.0)}
    checkpoint = fh.Checkpoint(folder, weights, optimizer=fh.optim.SGD())
    assert checkpoint.save() == checkpoint.restore()


def test_a_failed_update_stops_a_save_and_a_restore_once(session, folder):
    variables = [fh.Variable(np.ones(2), device=PS) for _ in range(3)]
    checkpoint = fh.Checkpoint(folder.name, variables)
    checkpoint.save()
    for action in (checkpoint.save, checkpoint.restore):
        for variable in variables:
            variable.assign(2)
        with fh.deferred_errors():
            variables[1].scatter_add([5], 1.0)
        with pytest.raises(IndexError, match="row 5"):
            action()
        assert checkpoint.steps() == [1] and np.all(np.equal(fh.fetch(variables), 2))
    checkpoint.restore()
    assert np.all(np.equal(fh.fetch(variables), 1))


def draws():
    return [float(fh.random.normal()) for _ in range(2)]


def test_the_random_stream_goes_on_where_it_was(folder):
    fh.random.seed(0)
    expected = draws(), draws()
    fh.random.seed(0)
    first = draws()
    checkpoint = saved(folder, 1)
    assert (first, draws()) == expected
    fh.random.seed()
    checkpoint.restore()
    assert draws() == expected[1]


def test_borrowing_variables_leaves_the_stream_alone(folder):
    fh.Checkpoint(folder, {"w": fh.Variable(1.0), "head": fh.Variable(2.0)}).save()
    fh.random.seed(1)
    expected = draws()
    fh.random.seed(1)
    restored(folder)
    assert draws() == expected


def test_another_rank_goes_on_in_its_own_stream(folder, monkeypatch):
    fh.random.seed(1)
    _, expected = draws(), draws()
    fh.random.seed(0)
    draws()
    saved(folder, 1)
    monkeypatch.setenv("FARHAND_RANK", "1")  # which counts even before it connects
    fh.random.seed(1)
    restored(folder)
    np.testing.assert_equal(draws(), expected)
