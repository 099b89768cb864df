"""Changing what derivatives see: `stop_gradient` and `custom_gradient`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from farhand._autodiff.rules import DIFFERENTIABLE, pullbacks
from farhand._autodiff.tape import GradientTape
from farhand._autodiff.values import as_tensor, renamed, set_apart
from farhand._base.trees import is_builtin, leaves, map_leaves
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.recorder import Recorder, record_call, recorders, running_on
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.identities import STOP_GRADIENT


def stop_gradient(x: Any, /) -> Any:
    """Returns the same values as constants, for a tensor or a nest of them. Nothing is copied."""
    return map_leaves(lambda leaf: renamed(as_tensor(leaf), STOP_GRADIENT), x)


def custom_gradient(f: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Decorates a function that returns `(result, backward)`, to give it a gradient of its own.

    >>> @custom_gradient
    ... def clip_gradient(x):
    ...     return x, lambda g: farhand.clip(g, -1, 1)

    `backward` takes the gradient of each tensor in the result. It returns a gradient, or `None`,
    for each leaf of the positional arguments. Keyword arguments are constants. `f` gets
    snapshots of its tensors, so its writes and the caller's don't reach each other.

    If `f` reads variables, `backward` must take a keyword `variables`, the list of them, and
    return `(argument gradients, variable gradients)`. Forward mode is derived from `backward`.
    """
    name = getattr(f, "__name__", "custom_gradient")

    @functools.wraps(f)
    def with_custom_gradient(*args: Any, **kwargs: Any) -> Any:
        args = map_leaves(
            lambda x: x.read() if isinstance(x, Variable) else _kept(x), args, is_builtin
        )
        kwargs = {key: _kept(value) for key, value in kwargs.items()}
        inputs = [x.handle if isinstance(x, Tensor) else None for x in leaves(args, is_builtin)]
        with _Survey(inputs) as survey:
            returned = f(*args, **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise InvalidTypeError(f"{name} must return (result, backward function)")
        call = _Call(name, returned[1], inputs, survey)
        result = stop_gradient(returned[0])
        handles = [leaf.handle for leaf in leaves(result)]
        operands = [*filter(None, inputs), *(v._cell for v in survey.variables), *survey.captured]
        record_call(name, operands, handles, call.backward)
        del returned
        for tape in recorders():
            if isinstance(tape, GradientTape):
                tape._drop_unused(survey.made)
        return result

    return with_custom_gradient


def _kept(argument: Any) -> Any:
    """Returns a tensor that the caller's later writes don't reach, as `backward` may read it."""
    return argument._alike(Tensor(argument.handle)) if type(argument) is Tensor else argument


class _Survey(Recorder):
    """Finds what a function depends on besides its arguments, in inner custom gradients too."""

    def __init__(self, inputs: Sequence[TensorHandle | None]) -> None:
        super().__init__()
        self.variables: dict[Variable, None] = {}
        self.captured: dict[TensorHandle, None] = {}
        self.made: list[weakref.ref[TensorHandle]] = []
        self._known = weakref.WeakSet(filter(None, inputs))

    def _note_variable(self, variable: Variable) -> None:
        self._known.add(variable._cell)
        if variable.dtype in DIFFERENTIABLE:
            self.variables[variable] = None

    def _excuses(self, handle: TensorHandle) -> bool:
        if handle not in self._known:
            self.captured[handle] = None
        return True

    def _interpret(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        for x, rule in zip(operands, pullbacks(op, len(operands)), strict=False):
            if rule and isinstance(x, TensorHandle) and x not in self._known:
                self.captured[x] = None
        result = self._pass_on(op, operands, attrs, device, donate)
        results = result if type(result) is tuple else [result]
        self._known.update(results)
        self.made += map(weakref.ref, results)
        return result


class _Apart(Recorder):
    """Keeps what a backward function computes from the arguments apart from the forward pass.

    A graph pass would merge the two, and so keep in memory what was meant to be computed again.
    """

    def __init__(self, arguments: Iterable[weakref.ref[TensorHandle]]) -> None:
        super().__init__()
        self._arguments = {x for key in arguments if (x := key()) is not None}
        self._twin = functools.cache(self._set_apart)

    def _set_apart(self, handle: TensorHandle) -> TensorHandle:
        with running_on(handle.device, self._below):
            return set_apart(handle)

    def _interpret(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        given = [self._twin(x) if x in self._arguments else x for x in operands]
        return self._pass_on(op, given, attrs, device, False)


class _Call:
    """Adapts a user's backward function to the operands that recorders are told of."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: Sequence[TensorHandle | None],
        survey: _Survey,
    ) -> None:
        self._name = name
        self._function = function
        self._is_tensor = [handle is not None for handle in inputs]
        self._arguments = [weakref.ref(x) for x in inputs if x is not None]
        self._variables = list(survey.variables)
        if self._variables and not _takes_variables(function):
            raise InvalidTypeError(
                f"{name} reads variables, so its backward function must take a keyword argument "
                "`variables` and return (argument gradients, variable gradients)"
            )

    def backward(
        self, gradients: Sequence[Tensor], positions: Sequence[int]
    ) -> list[Tensor | None]:
        with _Apart(self._arguments) if current_trace() else contextlib.nullcontext():
            return self._gradients(gradients, positions)

    def _gradients(
        self, gradients: Sequence[Tensor], positions: Sequence[int]
    ) -> list[Tensor | None]:
        if max(positions, default=-1) >= sum(self._is_tensor) + len(self._variables):
            raise InvalidArgumentError(
                f"{self._name} uses a tensor that is being differentiated but is not among its "
                "positional arguments; pass it as one, or through stop_gradient"
            )
        upstream = [Tensor(g.handle) for g in gradients]
        for_variables = []
        if self._variables:
            returned = self._function(*upstream, variables=list(self._variables))
            if not isinstance(returned, tuple | list) or len(returned) != 2:
                raise InvalidArgumentError(
                    f"the backward function of {self._name} must return "
                    "(argument gradients, variable gradients)"
                )
            for_inputs = leaves(returned[0])
            for_variables = self._counted(leaves(returned[1]), len(self._variables), "variables")
        else:
            for_inputs = leaves(self._function(*upstream))
        # Arguments that aren't tensors may be left out, or given a placeholder.
        if len(for_inputs) != sum(self._is_tensor):
            self._counted(for_inputs, len(self._is_tensor), "arguments")
            for_inputs = [g for g, kept in zip(for_inputs, self._is_tensor, strict=True) if kept]
        wanted = [(for_inputs + for_variables)[position] for position in positions]
        return [None if g is None else as_tensor(g) for g in wanted]

    def _counted(self, gradients: list[Any], count: int, owners: str) -> list[Any]:
        if len(gradients) != count:
            raise InvalidArgumentError(
                f"the backward function of {self._name} returned {len(gradients)} gradients "
                f"for {count} {owners}"
            )
        return gradients


def _takes_variables(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == "variables" or p.kind is p.VAR_KEYWORD for p in parameters)
