"""Optimisers. Each step is one atomic op on the variable's device, where its state lives too."""

from __future__ import annotations

import abc
import math
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

from farhand._autodiff.values import matching_leaves
from farhand._device import Operand
from farhand._dispatch import dispatch
from farhand._sparse import SparseGradient
from farhand._tensor import Tensor, as_operand
from farhand._tracing import current_trace
from farhand._trees import leaves, map_leaves
from farhand._variable import Variable
from farhand_core.dtypes import FLOATING, int64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops import optimizers as ops

__all__ = ["SGD", "Adam"]

_Rate: TypeAlias = float | Tensor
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


class _Optimizer(abc.ABC):
    _is_traced = False  # whether some function's graph holds the settings as they are

    def __init__(self, learning_rate: _Rate, weight_decay: float) -> None:
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self._states: dict[Variable, _State] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        """Checks a setting, whether it is given at the start or changed later."""
        if name in _LIMITS and not (name == "learning_rate" and isinstance(value, Tensor)):
            value = _setting(name, value, _LIMITS[name])
        if self._is_traced and current_trace() is None and self._would_change(name, value):
            self._is_traced = False
            warnings.warn(
                f"functions that have been traced keep the optimiser's old {name}. For a schedule, "
                "make learning_rate a farhand.Variable before the first call, and assign to that",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def _would_change(self, name: str, value: Any) -> bool:
        old = getattr(self, name, value)
        is_same = old is value or (type(old) is type(value) is float and old == value)
        return (name in _LIMITS or name == "nesterov") and not is_same

    def apply(self, gradients: Any, variables: Any) -> None:
        """Takes one step for a variable, or for nested lists, tuples and dicts of them.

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
            if operands := _operands(gradient, variable):
                steps.setdefault(variable, operands)
        rate = as_operand(self.learning_rate)
        if current_trace() is not None:
            self._is_traced = True
        for variable, operands in steps.items():
            self._step(variable, operands[0], rate, operands[1:])

    def state(self, variables: Any) -> Any:
        """Replaces each variable in a nest with a dict of the variables that hold its state.

        The state of a shared variable is shared too, among optimisers of one kind.
        """
        return map_leaves(lambda variable: dict(self._state(_checked(variable))), variables)

    def _state(self, variable: Variable, *, even_unused: bool = False) -> _State:
        state = self._states.get(variable)
        if not state and (even_unused or self._uses_state()):
            state = self._states[variable] = self._new_state(variable)
        return state or {}

    def _uses_state(self) -> bool:
        return True

    @abc.abstractmethod
    def _new_state(self, variable: Variable) -> _State: ...

    @abc.abstractmethod
    def _step(self, variable: Variable, g: Operand, rate: Operand, rows: list[Operand]) -> None: ...


class SGD(_Optimizer):
    """Gradient descent: `velocity = momentum * velocity + g`, then `x -= learning_rate * velocity`.

    Each argument is also an attribute, which can be changed between steps.

    Attributes:
        learning_rate: A number, or a scalar tensor or variable.
        momentum: How much of its velocity a variable keeps. With 0, there is no state.
        nesterov: Whether to step along `g + momentum * velocity` instead.
        weight_decay: Adds this times the variable to its gradient.
    """

    def __init__(
        self,
        learning_rate: _Rate = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        self.momentum = momentum
        self.nesterov = nesterov

    def _uses_state(self) -> bool:
        return bool(self.momentum)

    def _new_state(self, variable: Variable) -> _State:
        return {"velocity": variable._slot("sgd/velocity", ops.mean_dtype(variable.dtype))}

    def _step(self, variable: Variable, g: Operand, rate: Operand, rows: list[Operand]) -> None:
        cell = variable._cell
        if self.momentum:
            velocity = self._state(variable)["velocity"]._cell
            operands = [cell, velocity, g, rate, self.weight_decay, self.momentum, *rows]
            dispatch(ops.MOMENTUM_STEP, operands, {"nesterov": bool(self.nesterov)}, cell.device)
        else:
            dispatch(ops.SGD_STEP, [cell, g, rate, self.weight_decay, *rows], {}, cell.device)


class Adam(_Optimizer):
    """Adam: steps along the gradients' running mean, over the root of their running mean square.

    Each argument is also an attribute, which can be changed between steps.

    Attributes:
        learning_rate: A number, or a scalar tensor or variable.
        beta_1: How much of the mean each step keeps.
        beta_2: How much of the mean square each step keeps.
        epsilon: Added to the root.
        weight_decay: Shrinks the variable by this times the learning rate, as in AdamW.
    """

    def __init__(
        self,
        learning_rate: _Rate = 0.001,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon

    def _new_state(self, variable: Variable) -> _State:
        return {
            "mean": variable._slot("adam/mean", ops.mean_dtype(variable.dtype)),
            "square": variable._slot("adam/square", ops.square_dtype(variable.dtype)),
            "steps": variable._slot("adam/steps", int64, scalar=True),
        }

    def _step(self, variable: Variable, g: Operand, rate: Operand, rows: list[Operand]) -> None:
        cells = [each._cell for each in (variable, *self._state(variable).values())]
        settings = [rate, self.weight_decay, self.beta_1, self.beta_2, self.epsilon]
        dispatch(ops.ADAM_STEP, [*cells, g, *settings, *rows], {}, cells[0].device)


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


def _operands(gradient: Any, variable: Variable) -> list[Operand]:
    """Returns the gradient, and then its row numbers if it is sparse."""
    spec = _checked(variable)._cell.spec
    if gradient is None:
        return []
    if spec.dtype not in FLOATING:
        raise InvalidTypeError(f"a variable of {spec.dtype} can't be trained")
    if type(gradient) is Tensor and gradient._handle and gradient._handle.spec is spec:
        return [gradient._handle]
    if isinstance(gradient, SparseGradient):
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
