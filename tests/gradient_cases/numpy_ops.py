"""Sample calls of the ops that only `farhand.numpy` uses."""

import numpy as np

from tests.gradient_cases.maths import analytic, between, binary, both, op, real

WITH_NAN = np.array([0.1, np.nan, -0.3])

CASES = {
    "cbrt": [(op("cbrt"), (np.array([-2.0, 0.5, 3.0]),))],
    "exp2": analytic(op("exp2")),
    "logaddexp2": binary(op("logaddexp2"), -2),
    "fmax": [*binary(op("fmax")), (lambda x: op("fmax")(x, WITH_NAN), (real(3),))],
    "fmin": [*binary(op("fmin")), (lambda x: op("fmin")(WITH_NAN, x), (real(3),))],
    "fmod": [(op("fmod"), (np.array([[-3.3], [2.9]]), np.array([0.7, -1.2, 4.0])))],
    "heaviside": [(lambda middle: op("heaviside")(np.arange(-1.0, 2), middle), (real(3),))],
    "ldexp": [(op("ldexp"), (real(2, 1), np.arange(-1, 2)))],
    "complex": binary(op("complex")),
    "bessel_i": [(lambda x: op("bessel_i")(0, x), (between(-2, 2, 3),))],
    "checked": [(lambda x: op("checked", message="never")(x, True), (real(3),))],
    "fold_groups": [
        (op("fold_groups", ufunc=ufunc, length=2), (real(3, 2), np.array([1, 0, 1])))
        for ufunc in ("add", "maximum")
    ],
    "fold_runs": [
        (op("fold_runs", ufunc=ufunc), (real(4, 2), np.array([0, 3])))
        for ufunc in ("add", "maximum")
    ],
    "accumulate": [
        (op("accumulate", axis=0, ufunc="maximum"), (real(4, 2),)),
        (lambda x: op("accumulate", axis=-1, ufunc="fmin")(x + WITH_NAN), (real(2, 3),)),
    ],
    "nanmax": [(lambda x: op("nanmax", axis=1)(x + WITH_NAN), (real(2, 3),))],
    "nanmin": [(lambda x: op("nanmin")(x + WITH_NAN), (real(2, 3),))],
    "windows": [
        *both(op("windows", axis=0, size=2, step=2), (5, 2)),
        (op("windows", axis=-1, size=3, step=1), (real(2, 4),)),
    ],
    "correlate": both(op("correlate"), (2, 5), (3,)) + both(op("correlate"), (3,), (2, 3)),
    "chain_correlate": both(op("chain_correlate"), (2, 5), (3,)),
}
