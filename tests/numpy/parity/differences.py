"""Where Farhand departs from NumPy on purpose. Each is a row in `arrays.md` or `maths.md`."""

import re

import numpy as np

import farhand as fh
from tests.numpy.parity.operands import Operand


def is_known(trial, failure):
    """Tells whether a trial that failed is one where the two are meant to differ."""
    if trial.ours.error and trial.numpy.error and _has_two_faults(trial):
        return True
    if trial.xp is fh and trial.call.startswith("xp.") and _says(trial.ours.error, "each bound"):
        return True
    if trial.ours.error:
        is_strict = _writes_to_read_only(trial) or _checks_indices_into_nothing(trial)
        return is_strict or _says(trial.ours.error, "|".join(REFUSED))
    if trial.numpy.error:
        is_lenient = _uses_scalar_as_array(trial) or _casts_as_an_array(trial)
        return is_lenient or _says(trial.numpy.error, "|".join(ACCEPTED))
    if "scalar?" in str(failure) and re.search(_0D_BY_CHANCE, trial.call):
        return True
    if "as_strided" in trial.call:
        return str(failure).startswith("read-only")
    return any(differs(trial) for differs in VALUES)


# Whether NumPy gives a scalar or a 0-d array here differs from call to call.
_0D_BY_CHANCE = r"nan(perc|quant).*weights|clip.*where|nanmedian.*keepdims"

# What Farhand says when it refuses what NumPy takes.
REFUSED = [
    "would drop the(ir)? imaginary",
    "needs real numbers",
    "gradient: not defined for bool",
    "with gaps has no strides",
    "Python (number|integer) .* out of bounds",
    "cannot convert float (NaN|infinity) to integer",
    "only a 0-d tensor converts",  # as NumPy says too, from version 2.4
    "round_decimals: not defined for bool",
    "can't be raised to the power|the count .* is negative|can't tile",  # even of no elements
]

# What NumPy says when it refuses what Farhand takes.
ACCEPTED = [
    "float16 is unsupported in linalg",
    "output array is not acceptable|rule 'safe'",  # an `out`
    "ufunc '(sqrt|add|subtract|divide)' output",  # likewise
    "not enough values to unpack|^division by zero|array of size 0 into",  # no axes, or no elements
    "last axis must be contiguous",  # `view`
    "ufunc 'positive'",  # `clip` of bools, without bounds
    "cannot convert float",  # only the worker sees a tensor's value
]


def _casts_as_an_array(trial):
    """NumPy checks some scalars that it stores or compares with, where an array would be cast."""
    is_checked = re.search(r"\] \+?= s|clip|interp", trial.call)
    return is_checked and _says(trial.numpy.error, "out of bounds for u?int|must be real number")


def _has_two_faults(trial):
    """Either may be the one that is reported. NumPy also trips over some before it checks them."""
    first = (
        "needs real numbers|output array does not match|output parameter|"
        "rule 'safe'|rule 'same_kind'|"
        "read-only|don't broadcast|q must be|are empty|one section|not acceptable|needs a matrix"
        "|at least 1 axis|can't cast"
    )
    return _says(trial.ours.error, first) or _says(trial.numpy.error, f"{first}|{_ABOUT_SCALARS}")


def _writes_to_read_only(trial):
    """NumPy's `ufunc.at` overlooks that an array is read-only, and so may its setters."""
    return re.search(r"\.at\(|(real|imag) =", trial.call) and _says(trial.ours.error, "read-only")


def _checks_indices_into_nothing(trial):
    """NumPy doesn't check an index if the result has no elements."""
    is_out_of_bounds = _says(trial.ours.error, "out of bounds for axis")
    return is_out_of_bounds and _has(trial, lambda x: x.size == 0)


_ABOUT_SCALARS = r"'numpy\.|ArrayType|Unable to avoid copy|must be (a )?numpy\.ndarray|be an array"


def _uses_scalar_as_array(trial):
    has_scalar = any(isinstance(x, np.generic) for x in trial.numpy.given.values())
    return has_scalar and _says(trial.numpy.error, _ABOUT_SCALARS)


def _infinities_follow_the_standard(trial):
    names = r"//|floor_divide|divmod|\*\*|pow|expm1|tanh|quantile|percentile|interp|edge_order"
    return re.search(names, trial.call) and _has(trial, lambda x: np.isinf(x).any())


def _a_variance_without_freedom_is_nan(trial):
    return any(_says(warning.message, "Degrees of freedom") for warning in trial.warnings)


def _a_weight_counts_only_in_its_own_bin(trial):
    return (
        "histogram" in trial.call
        and _has(trial, lambda x: not np.isfinite(x).all())
        and "e" in trial.operands
    )


def _rounding_integers_copies(trial):
    """So does NumPy's, from version 2.4."""
    is_old = np.lib.NumpyVersion(np.__version__) < "2.4.0"
    return is_old and "round" in trial.call and trial.numpy.result is trial.numpy.given["x"]


def _half_precision_is_transformed_in_single(trial):
    return "fft" in trial.call and _has(trial, lambda x: x.dtype == fh.float16)


def _quantiles_of_integers_are_computed_in_floats(trial):
    is_integral = trial.draw.dtype.kind in "iu"
    return (
        is_integral
        and re.search("quantile|percentile", trial.call)
        and (
            _has(
                trial, lambda x: x.dtype.kind == "i" and (abs(x / np.iinfo(x.dtype).max) >= 1).any()
            )
            or trial.numpy.result.dtype.kind != "f"
        )
    )


def _a_0d_index_is_an_int(trial):
    return "[i" in trial.call and trial.numpy.given["i"].shape == ()


def _a_cast_that_does_not_fit_is_undefined(trial):
    """NumPy also casts partial results to an integer `out`."""
    out = trial.numpy.given.get("o")
    if out is not None and out.dtype.kind in "biu" and not np.can_cast(trial.draw.dtype, out.dtype):
        return True
    return any(_says(warning.message, "encountered in cast") for warning in trial.warnings)


def _no_values_still_give_a_quantile_for_each_share(trial):
    return re.search("nan(perc|quant)", trial.call) and _has(trial, lambda x: x.size == 0)


def _initial_holds_for_a_scalar_too(trial):
    """With nothing to reduce, NumPy's `nanmin` gives `initial` for an array, and NaN otherwise."""
    is_scalar = isinstance(trial.numpy.given.get("x"), np.generic)
    return is_scalar and re.search(r"nan(min|max)\(.*initial", trial.call)


VALUES = [
    _initial_holds_for_a_scalar_too,
    _no_values_still_give_a_quantile_for_each_share,
    _infinities_follow_the_standard,
    _a_variance_without_freedom_is_nan,
    _a_weight_counts_only_in_its_own_bin,
    _rounding_integers_copies,
    _half_precision_is_transformed_in_single,
    _quantiles_of_integers_are_computed_in_floats,
    _a_0d_index_is_an_int,
    _a_cast_that_does_not_fit_is_undefined,
]


def _says(error, pattern):
    return bool(re.search(pattern, str(error)))


def _has(trial, test):
    operands = (x.base if isinstance(x, Operand) else x for x in trial.operands.values())
    return any(test(x) for x in map(np.asarray, operands) if x.dtype.kind in "biufc")
