"""NumPy's `random`. The distributions are NumPy's, but a seed gives other numbers than there."""

from __future__ import annotations

from typing import Any

from numpy.random import MT19937, PCG64, PCG64DXSM, SFC64, BitGenerator, Philox, SeedSequence

from farhand._array import streams
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import require
from farhand.random import Generator, default_rng

__all__ = [
    "MT19937", "PCG64", "PCG64DXSM", "SFC64", "BitGenerator", "Generator", "Philox", "RandomState",
    "SeedSequence", "beta", "binomial", "bytes", "chisquare", "choice", "default_rng", "dirichlet",
    "exponential", "f", "gamma", "geometric", "get_state", "gumbel", "hypergeometric", "laplace",
    "logistic", "lognormal", "logseries", "multinomial", "multivariate_normal", "negative_binomial",
    "noncentral_chisquare", "noncentral_f", "normal", "pareto", "permutation", "poisson", "power",
    "rand", "randint", "randn", "random", "random_integers", "random_sample", "ranf", "rayleigh",
    "sample", "seed", "set_state", "shuffle", "standard_cauchy", "standard_exponential",
    "standard_gamma", "standard_normal", "standard_t", "triangular", "uniform", "vonmises", "wald",
    "weibull", "zipf",
]  # fmt: skip


class RandomState(Generator):
    """A `Generator` that also has the methods of NumPy's legacy one."""

    def seed(self, seed: Any = None) -> None:
        """Restarts the stream."""
        self._state = Generator(seed)._state

    def get_state(self, legacy: bool = True) -> Any:
        """Returns where the stream is, for `set_state`."""
        return "farhand", *self._state

    def set_state(self, state: Any) -> None:
        """Takes the stream back to what `get_state` gave."""
        is_ours = isinstance(state, tuple | list) and len(state) == 3 and state[0] == "farhand"
        require(is_ours, "set_state: takes only what get_state of farhand.numpy.random gave")
        self._state = int(state[1]), int(state[2])

    def rand(self, *sizes: int) -> Tensor:
        """Returns `random(sizes)`."""
        return self.random(sizes or None)

    def randn(self, *sizes: int) -> Tensor:
        """Returns `standard_normal(sizes)`."""
        return self.standard_normal(sizes or None)

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Tensor:
        """Returns `integers` from `low` up to but without `high`."""
        return self.integers(low, high, size, dtype)

    def random_integers(self, low: Any, high: Any = None, size: Any = None) -> Tensor:
        """Returns `integers` from `low` to `high`, or from 1 to `low`, with both included."""
        low, high = (1, low) if high is None else (low, high)
        return self.integers(low, high, size, endpoint=True)

    def random_sample(self, size: Any = None) -> Tensor:
        """Returns `random(size)`."""
        return self.random(size)


class _OfTheProcess(RandomState):
    """Draws from the stream that `farhand.random` does when a call names no seed."""

    def __init__(self) -> None:
        pass

    @property
    def _stream(self) -> None:
        return None

    @property
    def _state(self) -> tuple[int, int]:
        return streams.default._state

    @_state.setter
    def _state(self, state: tuple[int, int]) -> None:
        streams.default._state = state

    def seed(self, seed: Any = None) -> None:
        """Restarts the stream."""
        streams.restart(seed)


_process = _OfTheProcess()

beta = _process.beta
binomial = _process.binomial
bytes = _process.bytes
chisquare = _process.chisquare
choice = _process.choice
dirichlet = _process.dirichlet
exponential = _process.exponential
f = _process.f
gamma = _process.gamma
geometric = _process.geometric
get_state = _process.get_state
gumbel = _process.gumbel
hypergeometric = _process.hypergeometric
laplace = _process.laplace
logistic = _process.logistic
lognormal = _process.lognormal
logseries = _process.logseries
multinomial = _process.multinomial
multivariate_normal = _process.multivariate_normal
negative_binomial = _process.negative_binomial
noncentral_chisquare = _process.noncentral_chisquare
noncentral_f = _process.noncentral_f
normal = _process.normal
pareto = _process.pareto
permutation = _process.permutation
poisson = _process.poisson
power = _process.power
rand = _process.rand
randint = _process.randint
randn = _process.randn
random = _process.random
random_integers = _process.random_integers
random_sample = ranf = sample = _process.random_sample
rayleigh = _process.rayleigh
seed = _process.seed
set_state = _process.set_state
shuffle = _process.shuffle
standard_cauchy = _process.standard_cauchy
standard_exponential = _process.standard_exponential
standard_gamma = _process.standard_gamma
standard_normal = _process.standard_normal
standard_t = _process.standard_t
triangular = _process.triangular
uniform = _process.uniform
vonmises = _process.vonmises
wald = _process.wald
weibull = _process.weibull
zipf = _process.zipf
