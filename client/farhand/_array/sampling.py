"""The methods of NumPy's `Generator` that `farhand.random` has no function for.

Gradients reach a parameter that shifts or scales a draw. Parameters from this process are checked
at the call, and tensors where the numbers are drawn.
"""

from __future__ import annotations

import abc
import builtins
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array import draw_parameters as draws
from farhand._array.creation import asarray, full
from farhand._array.elementwise import add, exp, log, sqrt
from farhand._array.manipulation import stack
from farhand._array.searching import take_along_axis, where
from farhand._array.sorting import argsort
from farhand._base.conversion import to_int, to_ints
from farhand._runtime import scope
from farhand._runtime.dispatch import dispatch
from farhand._runtime.scope import creation_device
from farhand._runtime.tracing import current_trace
from farhand._tensor.arguments import as_given, as_tensors
from farhand._tensor.fetch import confirmed
from farhand._tensor.outputs import stored
from farhand._tensor.tensor import (
    Tensor,
    apply,
    apply_many,
    as_operand,
    meeting_place,
)
from farhand_core.dtypes import as_dtype, float64, int64, uint8
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, translate
from farhand_core.ops.decompositions import CHOLESKY, EIGH
from farhand_core.ops.identities import CHECKED
from farhand_core.ops.random import DISTRIBUTED
from farhand_core.specs import SCALAR_SPECS


def _given(value: Any) -> Any:
    return value if type(value) in SCALAR_SPECS else as_given(value)


def _checked(value: Any, holds: Any, message: str) -> Any:
    if isinstance(holds, Tensor):
        return apply(CHECKED, value, holds.all(), message=message)
    if not np.all(holds):
        raise InvalidArgumentError(message)
    return value


def _scale(value: Any) -> Any:
    value = _given(value)
    return _checked(value, (value >= 0) | (value != value), "a scale can't be negative")


class BitGenerator:
    """Where NumPy's programs look for a generator's state."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    @property
    def state(self) -> dict[str, Any]:
        """The stream's key, and the number of its next draw."""
        return dict(zip(("key", "draws"), self._generator._state, strict=True))

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        if state.keys() != {"key", "draws"}:
            raise InvalidArgumentError("the state has to come from one of Farhand's generators")
        self._generator._state = to_int(state["key"], "a key"), to_int(state["draws"], "a count")


class Distributions(abc.ABC):
    """A part of `Generator`."""

    @abc.abstractmethod
    def _position(self) -> list[Any]:
        """Returns the first two operands of a random op."""

    @abc.abstractmethod
    def standard_normal(self, size: Any = None, dtype: Any = None) -> Tensor: ...

    @abc.abstractmethod
    def permutation(self, x: Any, axis: int = 0, *, device: Any = None) -> Any: ...

    def _sample(
        self, name: str, size: Any, *parameters: Any, dtype: Any = float64, device: Any = None
    ) -> Tensor:
        """Draws from the distribution that NumPy's `Generator` has under `name`."""
        given = list(map(_given, parameters))
        shape = to_ints(draws.sized(size, *given), "a size")
        if name != "integers" and all(type(x) in SCALAR_SPECS for x in given):
            try:
                getattr(np.random.default_rng(0), name)(*given, size=0)
            except (TypeError, ValueError, OverflowError) as error:
                raise translate(error, name) from None
        with scope.device(creation_device(device or meeting_place(*given))):
            attrs = {"distribution": name, "shape": shape, "dtype": as_dtype(dtype)}
            operands = [*self._position(), *(as_operand(x, tuple(given)) for x in given)]
            drawn = Tensor(dispatch(DISTRIBUTED, operands, attrs))
        return draws.as_numpys(drawn._as_array(), size)

    def _stretched(self, name: str, size: Any, loc: Any, scale: Any, *parameters: Any) -> Tensor:
        loc, scale = _given(loc), _scale(scale)
        shape = draws.sized(size, loc, scale, *parameters)
        unit = self._sample(name, shape, *parameters, device=meeting_place(loc, scale, *parameters))
        return draws.as_numpys(draws.stretched(unit, loc, scale), size)

    def _integers(
        self, low: Any, high: Any, size: Any, dtype: Any, endpoint: bool, device: Any
    ) -> Tensor:
        """Draws between bounds that may be arrays."""
        low, high = _given(low), _given(high)
        if dtype.kind not in "biu":
            raise InvalidTypeError(f"integers: needs an integer dtype, not {dtype}")
        is_valid = low <= high if endpoint else low < high
        last = _checked(
            high if endpoint else high - 1, is_valid, "integers: none lie within the bounds"
        )
        return self._sample("integers", size, low, last, dtype=dtype, device=device)

    def beta(self, a: Any, b: Any, size: Any = None) -> Tensor:
        """Returns numbers from 0 to 1, of the beta distribution."""
        return self._sample("beta", size, a, b)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Tensor:
        """Returns how many of `n` trials succeed, each with the chance `p`."""
        return self._sample("binomial", size, n, p, dtype=int64)

    def chisquare(self, df: Any, size: Any = None) -> Tensor:
        """Returns sums of the squares of `df` standard normal numbers."""
        return self._sample("chisquare", size, df)

    def f(self, dfnum: Any, dfden: Any, size: Any = None) -> Tensor:
        """Returns numbers of Fisher's F distribution."""
        return self._sample("f", size, dfnum, dfden)

    def geometric(self, p: Any, size: Any = None) -> Tensor:
        """Returns how many trials it takes to succeed, each with the chance `p`."""
        return self._sample("geometric", size, p, dtype=int64)

    def hypergeometric(self, ngood: Any, nbad: Any, nsample: Any, size: Any = None) -> Tensor:
        """Returns how many good items are among `nsample` drawn without replacement."""
        return self._sample("hypergeometric", size, ngood, nbad, nsample, dtype=int64)

    def logseries(self, p: Any, size: Any = None) -> Tensor:
        """Returns integers of the logarithmic distribution."""
        return self._sample("logseries", size, p, dtype=int64)

    def negative_binomial(self, n: Any, p: Any, size: Any = None) -> Tensor:
        """Returns how many trials fail before `n` have succeeded."""
        return self._sample("negative_binomial", size, n, p, dtype=int64)

    def noncentral_chisquare(self, df: Any, nonc: Any, size: Any = None) -> Tensor:
        """Returns chi-square numbers with the non-centrality `nonc`."""
        return self._sample("noncentral_chisquare", size, df, nonc)

    def noncentral_f(self, dfnum: Any, dfden: Any, nonc: Any, size: Any = None) -> Tensor:
        """Returns F numbers with the non-centrality `nonc`."""
        return self._sample("noncentral_f", size, dfnum, dfden, nonc)

    def pareto(self, a: Any, size: Any = None) -> Tensor:
        """Returns numbers of the Lomax distribution, which is Pareto's shifted to start at 0."""
        return self._sample("pareto", size, a)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Tensor:
        """Returns counts of events that come at the rate `lam`."""
        return self._sample("poisson", size, lam, dtype=int64)

    def power(self, a: Any, size: Any = None) -> Tensor:
        """Returns numbers from 0 to 1, with a density in proportion to `x ** (a - 1)`."""
        return self._sample("power", size, a)

    def standard_cauchy(self, size: Any = None) -> Tensor:
        """Returns numbers of the Cauchy distribution."""
        return self._sample("standard_cauchy", size)

    def standard_t(self, df: Any, size: Any = None) -> Tensor:
        """Returns numbers of Student's t distribution."""
        return self._sample("standard_t", size, df)

    def triangular(self, left: Any, mode: Any, right: Any, size: Any = None) -> Tensor:
        """Returns numbers from `left` to `right`, with a density that peaks at `mode`."""
        return self._sample("triangular", size, left, mode, right)

    def vonmises(self, mu: Any, kappa: Any, size: Any = None) -> Tensor:
        """Returns angles from -pi to pi, gathered around `mu`."""
        return self._sample("vonmises", size, mu, kappa)

    def wald(self, mean: Any, scale: Any, size: Any = None) -> Tensor:
        """Returns numbers of the inverse Gaussian distribution."""
        return self._sample("wald", size, mean, scale)

    def weibull(self, a: Any, size: Any = None) -> Tensor:
        """Returns numbers of the Weibull distribution."""
        return self._sample("weibull", size, a)

    def zipf(self, a: Any, size: Any = None) -> Tensor:
        """Returns positive integers, with chances in proportion to `k ** -a`."""
        return self._sample("zipf", size, a, dtype=int64)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tensor:
        """Returns numbers of the Gumbel distribution."""
        return self._stretched("gumbel", size, loc, scale, 0.0, 1.0)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tensor:
        """Returns numbers of the Laplace distribution."""
        return self._stretched("laplace", size, loc, scale, 0.0, 1.0)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tensor:
        """Returns numbers of the logistic distribution."""
        return self._stretched("logistic", size, loc, scale, 0.0, 1.0)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Tensor:
        """Returns waiting times with the mean `scale`."""
        return self._stretched("standard_exponential", size, 0, scale)

    def standard_exponential(
        self, size: Any = None, dtype: Any = float64, method: str = "zig", out: Any = None
    ) -> Tensor:
        """Returns waiting times with the mean 1."""
        drawn = self._sample("standard_exponential", draws.sized_by(out, size), dtype=dtype)
        return stored("standard_exponential", drawn, out)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Tensor:
        """Returns numbers of the gamma distribution."""
        return self._stretched("standard_gamma", size, 0, scale, shape)

    def standard_gamma(
        self, shape: Any, size: Any = None, dtype: Any = float64, out: Any = None
    ) -> Tensor:
        """Returns numbers of the gamma distribution with the scale 1."""
        drawn = self._sample("standard_gamma", draws.sized_by(out, size), shape, dtype=dtype)
        return stored("standard_gamma", drawn, out)

    def rayleigh(self, scale: Any = 1.0, size: Any = None) -> Tensor:
        """Returns the lengths of vectors of two normal numbers with the deviation `scale`."""
        return self._stretched("weibull", size, 0, _given(scale) * 2**0.5, 2.0)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Tensor:
        """Returns numbers whose logarithms are normal."""
        mean, sigma = _given(mean), _scale(sigma)
        unit = self.standard_normal(draws.sized(size, mean, sigma))
        return draws.as_numpys(exp(draws.stretched(unit, mean, sigma))._as_array(), size)

    def multivariate_normal(
        self,
        mean: Any,
        cov: Any,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Tensor:
        """Returns normal vectors. The call waits to check `cov`, unless that is to be ignored."""
        mean, cov = (x.astype(float64, copy=False) for x in as_tensors(mean, cov))
        if mean.ndim != 1 or cov.shape != mean.shape * 2:
            raise InvalidArgumentError(
                f"a covariance of {cov.shape} doesn't fit a mean of {mean.shape}"
            )
        if check_valid not in ("warn", "raise", "ignore"):
            raise InvalidArgumentError(f"check_valid is warn, raise or ignore, not {check_valid!r}")
        if method not in ("svd", "eigh", "cholesky"):
            raise InvalidArgumentError(f"the method is svd, eigh or cholesky, not {method!r}")
        if method == "cholesky":
            factor = confirmed(apply(CHOLESKY, cov, upper=False))
        else:
            variances, directions = apply_many(EIGH, cov)
            factor = directions * sqrt(abs(variances))
            is_valid = abs(factor @ factor.T - cov) <= tol + tol * abs(cov)
            message = "the covariance is not symmetric positive-semidefinite"
            if check_valid == "raise":
                factor = confirmed(_checked(factor, is_valid, message))
            elif check_valid == "warn" and not current_trace() and not is_valid.all():
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        offsets = self.standard_normal(_vectors(size, len(mean))) @ factor.T
        return add(offsets, mean)

    def dirichlet(self, alpha: Any, size: Any = None) -> Tensor:
        """Returns vectors of shares that add up to 1."""
        alpha = _given(alpha)
        if np.ndim(alpha) != 1:
            raise InvalidArgumentError(f"dirichlet: alpha is a vector, not of {np.shape(alpha)}")
        alpha = _checked(alpha, alpha >= 0, "dirichlet: alpha can't be negative")
        shape = _vectors(size, len(alpha))
        # As logarithms, since for a small `alpha` the gamma numbers themselves would all be 0.
        logs = log(self.standard_gamma(alpha + 1, shape)) - self.standard_exponential(shape) / alpha
        shares = exp(logs - logs.max(-1, keepdims=True))
        return shares / shares.sum(-1, keepdims=True)

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Tensor:
        """Returns how often each outcome occurs in `n` trials. The last takes the rest."""
        n, chances = _given(n), _given(pvals)
        if not np.ndim(chances) or not chances.shape[-1]:
            raise InvalidArgumentError("multinomial: needs the chance of at least one outcome")
        are_valid = (chances >= 0).all() & (chances[..., :-1].sum(-1, float64) <= 1 + 1e-12).all()
        chances = _checked(chances, are_valid, "multinomial: pvals are chances that add up to 1")
        chances = asarray(chances, float64, device=meeting_place(n, chances))
        shape = draws.sized(size, n, chances[..., 0])
        left = 1 - chances.cumsum(-1) + chances
        shares = where(left > 0, chances / left, 0).clip(0, 1)
        trials = self.binomial(n, 1.0, shape)
        return _divided(
            trials, shares.shape[-1], lambda rest, k: self.binomial(rest, shares[..., k])
        )

    def multivariate_hypergeometric(
        self, colors: Any, nsample: int, size: Any = None, method: str = "marginals"
    ) -> Tensor:
        """Returns how many items of each colour are among `nsample` drawn without replacement."""
        counts = to_ints(colors, "a count")
        if not counts or min(counts) < 0 or not 0 <= to_int(nsample, "nsample") <= sum(counts):
            raise InvalidArgumentError(f"can't draw {nsample} items from the counts {counts}")
        trials = full(() if size is None else size, nsample, int64)
        return _divided(
            trials,
            len(counts),
            lambda rest, k: self.hypergeometric(counts[k], sum(counts[k + 1 :]), rest),
        )

    def permuted(self, x: Any, *, axis: int | None = None, out: Any = None) -> Tensor:
        """Returns `x` with each vector along `axis`, or else all of it, shuffled by itself."""
        x = asarray(x)
        rows = x.reshape(-1) if axis is None else x
        order = argsort(
            self._sample("standard_exponential", rows.shape, device=meeting_place(x)), axis or 0
        )
        return stored("permuted", take_along_axis(rows, order, axis or 0).reshape(x.shape), out)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Puts the slices of `x` along `axis`, or a list's items, in a random order, in place."""
        if isinstance(x, Tensor):
            x[...] = self.permutation(x, axis, device=x.device)
        elif isinstance(x, np.ndarray):
            x[...] = x.take(self.permutation(x.shape[axis]).numpy(), axis)
        elif isinstance(x, list):
            x[:] = [x[place] for place in self.permutation(len(x)).tolist()]
        else:
            raise InvalidTypeError(f"shuffle: needs a tensor or a list, not a {type(x).__name__}")

    @property
    def bit_generator(self) -> BitGenerator:
        """Has the `state` of the stream, to read and to set."""
        return BitGenerator(self)

    def bytes(self, length: int) -> builtins.bytes:
        """Returns random bytes, in this process."""
        return self._sample("integers", length, 0, 255, dtype=uint8).numpy().tobytes()


def _vectors(size: Any, length: int) -> tuple[int, ...]:
    return (*to_ints(() if size is None else size, "a size"), length)


def _divided(total: Tensor, count: int, take: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Shares out `total` along a new last axis. `take(rest, k)` draws the share number `k`."""
    shares = []
    for number in range(count - 1):
        shares.append(take(total, number))
        total = total - shares[-1]
    return stack([*shares, total], -1)
