import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh

Point = collections.namedtuple("Point", "x y")


def test_grad_over_nests(device):
    def f(tree, scale, *, offset):
        return scale * tree["point"].x * tree["point"].y + fh.sum(tree["rest"][0]) + offset

    tree = {"point": Point(2.0, fh.Variable(3.0)), "rest": [np.ones(1), fh.asarray(1.0)]}
    value, (for_tree, for_scale) = fh.value_and_grad(f, (0, 1))(tree, 10.0, offset=1)
    assert (value, for_scale) == (62, 6)
    assert fh.fetch(for_tree) == {"point": Point(30, 20), "rest": [1, 0]}


def test_has_aux():
    gradient, aux = fh.grad(lambda x: (x * x, {"note": "kept"}), has_aux=True)(3.0)
    assert (gradient, aux) == (6, {"note": "kept"})


def test_one_tensor_in_two_roles_is_not_confused(device):
    x = fh.asarray(3.0)
    assert fh.grad(lambda y: y * x)(x) == 3
    assert fh.fetch(fh.grad(lambda a, b: a + 2 * b, (0, 1))(x, x)) == (1, 2)
    assert fh.jvp(lambda a, b: a + 2 * b + x, (x, x), (1.0, 10.0))[1] == 21
    assert fh.grad(lambda a: a * fh.grad(lambda b: a + b)(a))(x) == 1


def test_a_function_may_write_to_its_argument(device):
    def f(x):
        x *= x
        return fh.sum(x)

    x = fh.asarray([1.0, 2.0])
    assert_array_equal(fh.grad(f)(x), [2, 4])
    assert_array_equal(x, [1, 2])


def test_a_pullback_can_be_called_again_after_its_result_is_written_to(device):
    result, pullback = fh.vjp(lambda a, b: {"product": a * b, "constant": 1.0}, np.ones(2), 5.0)
    result["product"][0] = 0
    for scale in (1, 2):
        for_a, for_b = pullback({"product": [scale, 0], "constant": 1.0})
        assert_array_equal(for_a, [5 * scale, 0])
        assert for_b == scale


def test_descent_on_a_complex_argument_lowers_a_real_loss():
    assert_allclose(fh.grad(lambda z: fh.abs(z) ** 2)(3 + 4j), 6 + 8j)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fh.grad(fh.sin)(np.ones(2)), TypeError, r"real scalar.*\(2,\)"),
        (lambda: fh.grad(fh.sin)(1j), TypeError, "real scalar"),
        (lambda: fh.grad(fh.sin)(1), TypeError, "int64"),
        (lambda: fh.grad(lambda x: (x, x))(1.0), TypeError, "has_aux"),
        (lambda: fh.grad(fh.sin, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: fh.grad(fh.sin, 1)(1.0), ValueError, "argnums"),
        (lambda: fh.jvp(fh.sin, 1.0, 1.0), TypeError, "tuples"),
        (lambda: fh.jvp(fh.sin, (1.0,), (1.0, 1.0)), ValueError, "tuple of 1"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_stop_gradient(device):
    def f(x):
        return x * fh.stop_gradient({"x": x})["x"]

    assert fh.grad(f)(3.0) == 3
    assert fh.jvp(f, (3.0,), (1.0,))[1] == 3


class TestCustomGradient:
    def test_it_replaces_the_gradient_in_both_modes_and_to_second_order(self, device):
        @fh.custom_gradient
        def softplus(x):
            return fh.log1p(fh.exp(x)), lambda g: g * fh.nn.sigmoid(x)

        assert fh.grad(softplus)(1000.0) == 1
        assert fh.jvp(softplus, (1000.0,), (2.0,))[1] == 2
        fh.check_gradients(softplus, (np.linspace(-2, 2, 5),))

    def test_it_covers_for_an_op_without_a_rule(self):
        double = fh.register_op("opaque_to_custom", lambda x: x, lambda xp, x: x * 2)
        covered = fh.custom_gradient(lambda x: (double(x), lambda g: 2 * g))
        fh.check_gradients(covered, (np.ones(2),))

    def test_several_arguments_and_results(self):
        calls = []

        @fh.custom_gradient
        def both(a, b, power, *, scale):
            def backward(for_sum, for_product):
                calls.append(float(for_sum))
                return for_sum + scale * for_product * b, for_sum + scale * for_product * a, None

            return (a + b, scale * a * b), backward

        assert fh.grad(lambda *ab: both(*ab, 2, scale=10)[1], (0, 1))(2.0, 3.0) == (30, 20)
        assert calls == [0]

    def test_variables(self):
        v = fh.Variable(3.0)

        @fh.custom_gradient
        def scaled(x):
            return x * v, lambda g, variables: (g * variables[0], [100 * g * x])

        x = fh.asarray(2.0)
        with fh.GradientTape() as tape:
            tape.watch(x)
            y = scaled(x)
        assert tape.gradient(y, [x, v]) == [3, 200]
        with pytest.raises(TypeError, match="variables"):
            fh.custom_gradient(lambda x: (x * v, lambda g: g))(x)

    def test_a_variable_may_be_an_argument(self):
        flipped = fh.custom_gradient(lambda x: (x, lambda g: -g))
        assert fh.grad(flipped)(fh.Variable(1.0)) == -1

    def test_a_closure_over_a_source_is_an_error_rather_than_a_zero(self):
        def f(x, hold):
            return fh.custom_gradient(lambda y: (y * hold(x), lambda g: g))(x + 1)

        assert fh.grad(f)(2.0, fh.stop_gradient) == 1
        with pytest.raises(ValueError, match="not among its positional arguments"):
            fh.grad(f)(2.0, lambda x: x)

    @pytest.mark.parametrize(
        ("f", "error", "message"),
        [
            (lambda x: (x, lambda g: (g, g)), ValueError, "2 gradients for 1 arguments"),
            (lambda x: (x, lambda g: fh.ones(3)), ValueError, r"shape \(3,\) doesn't fit"),
            (lambda x: x, TypeError, "must return"),
        ],
    )
    def test_mistakes(self, f, error, message):
        with pytest.raises(error, match=message):
            fh.grad(lambda x: fh.sum(fh.custom_gradient(f)(x)))(np.ones(2))


def test_a_result_that_was_fetched_warns():
    with pytest.warns(UserWarning, match="returned a float and no tensor"):
        assert float(fh.grad(lambda x: (x * x).item())(3.0)) == 0
