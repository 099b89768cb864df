import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh
from tests.marks import in_rounds

opaque = fh.register_op("opaque_to_tapes", lambda x: x, lambda xp, x: x * 2)


def watching(*tensors, **options):
    tape = fh.GradientTape(**options)
    tape.watch(tensors)
    return tape


def test_fan_out_and_several_targets_add_up(device):
    x = fh.asarray([1.0, 2.0])
    with watching(x) as tape:
        targets = {"square": x * x, "triple": [3 * x]}
    assert_array_equal(tape.gradient(targets, x), [5, 7])


def test_intermediates_and_the_target_itself_are_sources(device):
    x = fh.asarray(3.0)
    with watching(x) as tape:
        y = x * x
        z = y * y
    assert fh.fetch(tape.gradient(z, {"x": x, "rest": (y, z)})) == {"x": 108, "rest": (18, 1)}


def test_output_gradients_weigh_the_targets(device):
    x = fh.asarray([1.0, 2.0], dtype=fh.float32)
    with watching(x, persistent=True) as tape:
        a, b = x * x, x * 10
    gradient = tape.gradient({"a": a, "b": b}, x, {"b": None, "a": [1, -1]})
    assert gradient.dtype == fh.float32
    assert_array_equal(gradient, [12, 6])
    with pytest.raises(ValueError, match=r"shape \(3,\).*shape \(2,\)"):
        tape.gradient(a, x, fh.ones(3))
    with pytest.raises(ValueError, match="list or tuple of 2"):
        tape.gradient([a, b], x, [None])


def test_unconnected_sources(device):
    x, other, unwatched, counts = fh.ones(2), fh.ones(3), fh.ones(2), fh.arange(2)
    with watching(x, other, persistent=True) as tape:
        y = x * unwatched * counts
    assert tape.gradient(y, [other, unwatched, counts]) == [None] * 3
    assert_array_equal(tape.gradient(y, other, unconnected_gradients="zero"), np.zeros(3))
    with pytest.raises(ValueError, match="'none' or 'zero'"):
        tape.gradient(y, x, unconnected_gradients="zeros")


def test_a_tape_serves_once_unless_persistent():
    x = fh.asarray(2.0)
    with watching(x) as once, watching(x, persistent=True) as lasting:
        y = x * x
    assert once.gradient(y, x) == lasting.gradient(y, x) == lasting.gradient(y, x) == 4
    with pytest.raises(RuntimeError, match="persistent=True"):
        once.gradient(y, x)


def test_a_persistent_tape_records_its_own_backward_pass():
    x = fh.asarray(2.0)
    with watching(x, persistent=True) as tape:
        slope = tape.gradient(x**3, x)
    assert tape.gradient(slope, x) == 12


def test_nested_tapes(device):
    x = fh.Variable(2.0)
    with fh.GradientTape() as outer, fh.GradientTape() as inner:
        slope = inner.gradient(x**3, x)
    assert (slope, outer.gradient(slope, x)) == (12, 12)


def test_entering_twice_and_entering_again():
    x = fh.asarray(2.0)
    with watching(x) as tape:
        y = x * x
        with pytest.raises(ValueError, match="already active"), tape:
            pass
    unseen = y * y
    with tape:
        z = y * x + unseen
    assert tape.gradient(z, x) == 12


def test_stop_recording_and_reset():
    x = fh.asarray(2.0)
    with watching(x, persistent=True) as tape:
        with tape.stop_recording():
            constant = x * x
        y = constant * x
    assert tape.gradient(y, x) == 4
    tape.reset()
    assert tape.gradient(y, x) is None


def test_variables_are_watched_unless_told_otherwise():
    v, steps = fh.Variable(2.0), fh.Variable(3)
    with fh.GradientTape() as eager, fh.GradientTape(watch_accessed_variables=False) as picky:
        y = v * v * steps
    assert [id(each) for each in eager.watched_variables()] == [id(v)]
    assert eager.gradient(y, v) == 12
    assert picky.gradient(y, v) is None


def test_the_gradient_is_at_the_value_that_was_read(device):
    v = fh.Variable([3.0])
    with fh.GradientTape() as tape:
        y = v * v
    v.assign_add(100)
    assert_array_equal(tape.gradient(y, v), [6])


def test_bad_things_to_watch():
    with pytest.warns(UserWarning, match="int64"):
        fh.GradientTape().watch(fh.arange(3))
    with pytest.raises(TypeError, match="ndarray"):
        fh.GradientTape().watch(np.ones(3))


def test_writes_after_watching(device):
    x = fh.asarray([1.0, 2.0, 3.0])
    with watching(x) as tape:
        tail = x[1:]
        squares = x * x
        x *= 2
        x[1] = x[0] * x[2]
        y = fh.sum(squares)
    assert_array_equal(tape.gradient([y, tail], x), [2 + 12, 4, 6 + 4 + 2])


def test_gradients_can_be_written_to_separately():
    a, b = fh.ones(2), fh.ones(2)
    with watching(a, b) as tape:
        y = a + b
    first, second = tape.gradient(y, [a, b])
    first += 1
    assert_array_equal(second, [1, 1])


def test_gradients_have_their_sources_shape_and_dtype(device):
    half = fh.ones((3, 1), dtype=fh.bfloat16)
    real, wave = fh.ones(4, dtype=fh.float32), fh.asarray(1 + 2j)
    with watching(half, real, wave) as tape:
        y = fh.real(half * real * wave)
    gradients = tape.gradient(y, [half, real, wave])
    for gradient, source, value in zip(gradients, (half, real, wave), (4, 3, 12), strict=True):
        assert (gradient.shape, gradient.dtype) == (source.shape, source.dtype)
        assert fh.all(gradient == value)


def test_an_op_without_a_rule_names_itself_if_it_is_in_the_way():
    x, z = fh.asarray(1.0), fh.asarray(1.0)
    with watching(x, z, persistent=True) as tape:
        y = opaque(x) * z
    assert tape.gradient(y, z) == 2
    with pytest.raises(NotImplementedError, match="opaque_to_tapes has no derivative rule"):
        tape.gradient(y, x)


def test_jacobian(device):
    matrix = np.arange(6.0).reshape(2, 3)
    x, unused = fh.asarray([1.0, 2.0, 3.0]), fh.ones(4)
    with watching(x, unused) as tape:
        y = (fh.asarray(matrix) @ (x * x))[:, None]
    jacobian, nothing = tape.jacobian(y, [x, unused])
    assert_array_equal(jacobian, (matrix * [2, 4, 6])[:, None])
    assert nothing is None
    with pytest.raises(RuntimeError, match="has been used"):
        tape.jacobian(y, x)


def test_a_hessian_is_the_jacobian_of_a_jacobian():
    x = fh.asarray([1.0, 2.0])
    with watching(x) as outer, watching(x) as inner:
        slopes = inner.jacobian(x[0] ** 2 * x[1], x)
    assert_allclose(outer.jacobian(slopes, x), [[4, 2], [2, 0]])


@in_rounds(10_000, 100_000)
def test_a_chain_far_longer_than_the_stack(rounds):
    x = y = fh.asarray(1.0)
    with watching(x) as tape, watching(x) as never_asked:
        for _ in range(rounds):
            y = y * 1.00001
    assert_allclose(tape.gradient(y, x), 1.00001**rounds)
    del never_asked, y


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_gc")
class TestMemory:
    def test_only_what_a_rule_reads_is_kept(self):
        x = fh.ones(3)
        with watching(x) as tape:
            shifted = x + 1
            squashed = fh.tanh(shifted)
            scaled = squashed * 3
            y = scaled * fh.ones(3)
        handles = [weakref.ref(t.handle) for t in (shifted, squashed, scaled)]
        del shifted, squashed, scaled
        assert [handle() is not None for handle in handles] == [False, True, False]
        del tape
        assert handles[1]() is None and y.shape == (3,)

    def test_work_that_was_dropped_is_freed(self):
        x = fh.ones(3)
        with watching(x):
            factor = fh.ones(3)
            product = x * factor
            handle = weakref.ref(factor.handle)
            del factor
            assert handle() is not None
            del product
            assert handle() is None

    def test_the_backward_pass_frees_as_it_goes(self):
        alive = []

        @fh.custom_gradient
        def probe(x):
            return x, lambda g: alive.append([h() is not None for h in handles]) or g

        x = fh.ones(3)
        with watching(x) as tape:
            early = fh.tanh(x)
            late = fh.tanh(probe(early + 1))
            y = late + 1
        handles = [weakref.ref(early.handle), weakref.ref(late.handle)]
        del early, late
        tape.gradient(y, x)
        assert alive == [[True, False]]
        assert handles[0]() is None

    def test_a_tangent_dies_with_its_tensor(self):
        x = fh.ones(3)
        with fh.ForwardAccumulator(x, x) as accumulator:
            y = fh.sin(x)
        tangent = weakref.ref(accumulator.jvp(y).handle)
        assert tangent() is not None
        del y
        assert tangent() is None


@pytest.mark.parametrize("order", [1, -1], ids=["root first", "view first"])
@pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])
def test_a_root_and_an_earlier_view_of_it_can_both_be_sources(order, wrap):
    @wrap
    def derivatives(x):
        part = x[:2]
        sources = [x, part][::order]
        directions = list(map(fh.ones_like, sources))
        with fh.ForwardAccumulator(sources, directions) as accumulator, fh.GradientTape() as tape:
            tape.watch(sources)
            tape.watch(x)
            y = fh.sum(part * 3) + fh.sum(x)
        return *tape.gradient(y, [x, part]), accumulator.jvp(y)

    assert [y.tolist() for y in derivatives(fh.ones(3))] == [[4, 4, 1], [3, 3], 15]
