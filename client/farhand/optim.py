"""Optimisers. Each step is one atomic op on the variable's device, where its state lives too."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

from farhand._autodiff.values import matching_leaves
from farhand._base.trees import leaves, map_leaves
from farhand._runtime.device import Operand, Update
from farhand._runtime.dispatch import dispatch_updates
from farhand._runtime.tracing import Tunable, current_trace
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor, as_operand
from farhand._tensor.variable import Variable
from farhand._training.clipping import clip_by_global_norm, global_norm
from farhand._training.schedules import cosine_schedule, exponential_schedule, linear_schedule
from farhand_core.dtypes import FLOATING, int64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops import optimizers as ops

__all__ = [
    "SGD",
    "Adam",
    "clip_by_global_norm",
    "cosine_schedule",
    "exponential_schedule",
    "global_norm",
    "linear_schedule",
]

_Rate: TypeAlias = float | Tensor
_Settings: TypeAlias = dict[str, Operand]
_State: TypeAlias = dict[str, Variable]

# Each setting is at least 0, and below its limit.
_LIMITS = {
    "learning_rate": math.inf,
    "weight_decay": math.inf,
    "epsilon": math.inf,
    "momentum": 1,
    "beta_1": 1,
    "beta_2": 1,
}
_SWITCHES = "nesterov", "sparse_as_dense"


class _Optimizer(Tunable, abc.ABC):
    def __init__(self, learning_rate: _Rate, weight_decay: float, sparse_as_dense: bool) -> None:
        self._arguments: dict[str, Any] = {}  # what each setting was at first
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.sparse_as_dense = sparse_as_dense
        self._states: dict[Variable, _State] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        """Checks a setting, whether it is given at the start or changed later."""
        if name in _LIMITS and not (name == "learning_rate" and isinstance(value, Tensor)):
            value = _setting(name, value, _LIMITS[name])
        super().__setattr__(name, value)
        if name in _LIMITS or name in _SWITCHES:
            self._arguments.setdefault(name, value)
        if name in ("learning_rate", "momentum", *_SWITCHES):
            now = vars(self).get
            tensor = rate if isinstance(rate := now("learning_rate"), Tensor) else None
            self._form = tensor, *(bool(now(each)) for each in ("momentum", *_SWITCHES))

    def _settings(self) -> dict[str, Operand]:
        """In a trace the numbers are parameters, so that a schedule needs no new one."""
        trace = current_trace()
        return {
            name: trace.setting(self, name) if trace and type(x) is float else as_operand(x)
            for name in _LIMITS
            if (x := getattr(self, name, None)) is not None
        }

    def apply(self, gradients: Any, variables: Any) -> None:
        """Takes one step for a variable, or for a nest of them.

        `gradients` has the same form. A gradient of `None` leaves its variable alone.
        """
        matched = matching_leaves("gradients", variables, gradients)
        self.apply_gradients(zip(matched, leaves(variables), strict=True))

    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Takes one step for each (gradient, variable). It doesn't wait for the steps to run.

        A variable that is listed twice takes one, as a tape gives its whole gradient each time.
        """
        # A mistake in one pair shouldn't leave the model half stepped.
        steps: dict[Variable, list[Operand]] = {}
        for gradient, variable in pairs:
            if operands := _operands(gradient, variable, self.sparse_as_dense):
                steps.setdefault(variable, operands)
        settings = self._settings()
        dense = []
        for variable, (g, *rows) in steps.items():
            update = self._step(variable, g, settings, rows)
            if rows:
                dispatch_updates([update])
            else:
                dense.append(update)
        dispatch_updates(dense)

    def state(self, variables: Any) -> Any:
        """Replaces each variable in a nest with a dict of the variables that hold its state.

        The state of a shared variable is shared too, among optimisers of one kind.
        """
        return map_leaves(lambda variable: dict(self._state(_checked(variable))), variables)

    def _state(self, variable: Variable, *, even_unused: bool = False) -> _State:
        state = self._states.get(variable)
        if not state and (even_unused or self._uses_state()):
            # An awaited restore may be asking too, on its own thread.
            state = self._states.setdefault(variable, self._new_state(variable))
        return state or {}

    def _uses_state(self) -> bool:
        return True

    @abc.abstractmethod
    def _new_state(self, variable: Variable) -> _State: ...

    @abc.abstractmethod
    def _step(
        self, variable: Variable, g: Operand, settings: _Settings, rows: list[Operand]
    ) -> Update: ...


class SGD(_Optimizer):
    """Gradient descent: `velocity = momentum * velocity + g`, then `x -= learning_rate * velocity`.

    Each argument is also an attribute, which can be changed between steps.

    Attributes:
        learning_rate: A number, or a scalar tensor or variable.
        momentum: How much of its velocity a variable keeps. With 0, there is no state.
        nesterov: Whether to step along `g + momentum * velocity` instead.
        weight_decay: Adds this times the variable to its gradient.
        sparse_as_dense: Whether momentum and decay also move the rows that a sparse gradient lacks.
    """

    def __init__(
        self,
        learning_rate: _Rate = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        sparse_as_dense: bool = False,
    ) -> None:
        super().__init__(learning_rate, weight_decay, sparse_as_dense)
        self.momentum = momentum
        self.nesterov = nesterov

    def _uses_state(self) -> bool:
        return bool(self.momentum)

    def _new_state(self, variable: Variable) -> _State:
        return {"velocity": variable._slot("sgd/velocity", ops.mean_dtype(variable.dtype))}

    def _step(
        self, variable: Variable, g: Operand, settings: _Settings, rows: list[Operand]
    ) -> Update:
        cell, rate, decay = variable._cell, settings["learning_rate"], settings["weight_decay"]
        if self.momentum:
            velocity = self._state(variable)["velocity"]._cell
            operands = [cell, velocity, g, rate, decay, settings["momentum"], *rows]
            return ops.MOMENTUM_STEP, operands, {"nesterov": bool(self.nesterov)}
        return ops.SGD_STEP, [cell, g, rate, decay, *rows], {}


class Adam(_Optimizer):
    """Adam: steps along the gradients' running mean, over the root of their running mean square.

    Each argument is also an attribute, which can be changed between steps.

    Attributes:
        learning_rate: A number, or a scalar tensor or variable.
        beta_1: How much of the mean each step keeps.
        beta_2: How much of the mean square each step keeps.
        epsilon: Added to the root.
        weight_decay: Shrinks the variable by this times the learning rate, as in AdamW.
        sparse_as_dense: Whether the rows that a sparse gradient lacks move too, as in torch's Adam.
    """

    def __init__(
        self,
        learning_rate: _Rate = 0.001,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        sparse_as_dense: bool = False,
    ) -> None:
        super().__init__(learning_rate, weight_decay, sparse_as_dense)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon

    def _new_state(self, variable: Variable) -> _State:
        return {
            "mean": variable._slot("adam/mean", ops.mean_dtype(variable.dtype)),
            "square": variable._slot("adam/square", ops.square_dtype(variable.dtype)),
            "steps": variable._slot("adam/steps", int64, scalar=True),
        }

    def _step(
        self, variable: Variable, g: Operand, settings: _Settings, rows: list[Operand]
    ) -> Update:
        cells = [each._cell for each in (variable, *self._state(variable).values())]
        names = "learning_rate", "weight_decay", "beta_1", "beta_2", "epsilon"
        numbers = [settings[name] for name in names]
        return ops.ADAM_STEP, [*cells, g, *numbers, *rows], {}


def _setting(name: str, value: float, below: float) -> float:
    if isinstance(value, str | Variable) or not hasattr(value, "__float__"):
        raise InvalidTypeError(f"{name} must be a number, not a {type(value).__name__}")
    if not 0 <= value < below:
        raise InvalidArgumentError(f"{name} must be at least 0 and below {below}, not {value}")
    return float(value)


def _checked(variable: object) -> Variable:
    if not isinstance(variable, Variable):
        raise InvalidTypeError(
            f"an optimiser updates variables, not a {type(variable).__name__}; "
            "gradients come first, and variables second"
        )
    return variable


def _operands(gradient: Any, variable: Variable, is_dense: bool) -> list[Operand]:
    """Returns the gradient, and then its row numbers if it is sparse."""
    spec = _checked(variable)._cell.spec
    if gradient is None:
        return []
    if spec.dtype not in FLOATING:
        raise InvalidTypeError(f"a variable of {spec.dtype} can't be trained")
    if type(gradient) is Tensor and gradient._handle and gradient._handle.spec is spec:
        return [gradient._handle]
    if isinstance(gradient, SparseGradient) and not is_dense:
        given = gradient.shape
        operands = [as_operand(gradient.values), as_operand(gradient.indices)]
    else:
        operands = [as_operand(gradient)]
        given = getattr(operands[0], "shape", ())
    if given != spec.shape:
        raise InvalidArgumentError(
            f"a gradient of shape {given} doesn't fit a variable of {spec.shape}"
        )
    return operands
