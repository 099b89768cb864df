"""Reverse mode."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias
from weakref import ref

from farhand._array import creation
from farhand._array.data_types import astype
from farhand._array.elementwise import equal
from farhand._array.manipulation import reshape, stack
from farhand._autodiff import graph, groups, uneven
from farhand._autodiff.contingent import condition_of, decided, only_if, zeros_if_absent
from farhand._autodiff.detours import Differentiator
from farhand._autodiff.loops import NODE_KINDS
from farhand._autodiff.rules import DIFFERENTIABLE, MISSING, pullbacks, zeros
from farhand._autodiff.values import followed_handle, matching_leaves, seed_for, tensor_leaves
from farhand._autodiff.views import follow_views, follow_writes
from farhand._base.call_sites import call_site, stack_level
from farhand._base.trees import with_leaves
from farhand._runtime import scope
from farhand._runtime.checking import is_checking
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch, execute
from farhand._runtime.recorder import Backward, recorders, recording, running_on
from farhand._runtime.scope import Interpreter, current_scope
from farhand._runtime.tracing import current_trace
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.cells import StatefulOp
from farhand_core.ops.base.registry import RESULT, Attrs, OpDef
from farhand_core.ops.collectives import GroupOp
from farhand_core.ops.creation import FULL
from farhand_core.timeline import timing

Unconnected: TypeAlias = Literal["none", "zero"]


class GradientTape(Differentiator):
    """Records the ops of a `with` block, to differentiate them afterwards.

    >>> x = farhand.asarray(3.0)
    >>> with GradientTape() as tape:
    ...     tape.watch(x)
    ...     y = x * x
    >>> float(tape.gradient(y, x))
    6.0

    A tape is for one thread at a time.

    Args:
        persistent: Whether the tape can be asked more than once. Otherwise it frees what it
            holds as the backward pass goes.
        watch_accessed_variables: Whether to watch each variable that the block reads.
    """

    # The keys' callbacks refer to their table, a cycle that would otherwise wait for the GC. This
    # holds the table's `clear`, since a finalizer that ran bytecode could swallow Ctrl-C.
    __slots__ = ("__del__",)

    def __init__(self, *, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        super().__init__()
        self._persistent = persistent
        self._watches_variables = watch_accessed_variables
        self._spent = False
        self._has_stand_ins = False  # see `decided`
        # Each key removes its entry when its handle dies, and a node that has no entry and no
        # children goes too. So work that can no longer reach a target holds no memory.
        self._nodes: dict[ref[TensorHandle], graph.Node] = {}
        self._forget = self._nodes.pop
        self.__del__ = self._nodes.clear
        self._watched: dict[int, tuple[ref[Tensor], graph.Node]] = {}  # by the id of the tensor
        self._variables: dict[Variable, None] = {}
        # The numbers of the sources that it was asked about within its block, and of the answers.
        self._asked: set[int] = set()
        self._answers: set[int] = set()

    def watch(self, tensors: Any) -> None:
        """Follows a tensor or variable, or a nest of them.

        Gradients are with respect to the value that a tensor has now, whatever is written later.
        """
        for tensor in tensor_leaves("watch", tensors):
            if tensor.dtype not in DIFFERENTIABLE:
                warnings.warn(
                    f"a tensor of {tensor.dtype} has no gradient, so watching it does nothing",
                    stacklevel=stack_level(),
                )
            elif isinstance(tensor, Variable):
                self._watch_variable(tensor)
            else:
                self._bring_out([tensor])
                follow_writes(self, tensor)
                is_new = not self._follows(tensor.handle)
                self._watched[id(tensor)] = ref(tensor), self._follow(tensor.handle)
                if is_new:
                    follow_views(self, tensor)

    def watched_variables(self) -> tuple[Variable, ...]:
        """Returns the variables that this tape watches, in the order in which it met them."""
        return tuple(self._variables)

    def stop_recording(self) -> contextlib.AbstractContextManager[None]:
        """Hides the ops of a `with` block from this tape."""
        return recording(self, False)

    def reset(self) -> None:
        """Forgets all that was watched and recorded, as if the tape were new."""
        self._release()
        self._variables.clear()
        self._spent = self._has_stand_ins = False
        self._recording = self._is_open

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *,
        unconnected_gradients: Unconnected = "none",
    ) -> Any:
        """Returns the gradient of `target` for each of `sources`, on that source's device.

        Args:
            target: A tensor, or a nest of them. All their elements are summed.
            sources: A tensor or variable, or a nest of them. The result has the same form.
            output_gradients: The weights of that sum, in the form of `target`. `None` means ones.
            unconnected_gradients: What a source gets if the target doesn't depend on it:
                "none" for `None`, or "zero" for zeros.
        """
        self._check("gradient", unconnected_gradients)
        targets = tensor_leaves("gradient", target)
        wanted = tensor_leaves("gradient", sources)
        seeds = [None] * len(targets)
        if output_gradients is not None:
            seeds = matching_leaves("output_gradients", target, output_gradients)
        has_stand_ins = self._has_stand_ins
        gradients = self._backward(targets, wanted, seeds, release=not self._persistent)
        if unconnected_gradients == "zero":
            pairs = zip(gradients, wanted, strict=True)
            gradients = [
                zeros(x._spec, x.device) if g is None else zeros_if_absent(g) for g, x in pairs
            ]
        elif current_trace() is not None:
            gradients = decided(gradients, has_stand_ins)
        return with_leaves(sources, gradients)

    def jacobian(
        self, target: Tensor, sources: Any, *, unconnected_gradients: Unconnected = "none"
    ) -> Any:
        """Returns the derivatives of each element of `target`, shaped `target.shape + x.shape`.

        It costs one backward pass for each element. The arguments are those of `gradient`.
        """
        self._check("jacobian", unconnected_gradients)
        if not isinstance(target, Tensor) or target.dtype.kind == "c":
            raise InvalidTypeError("jacobian: the target must be one tensor, and not complex")
        wanted, has_stand_ins = tensor_leaves("jacobian", sources), self._has_stand_ins
        with contextlib.nullcontext() if self._persistent else self.stop_recording():
            rows = [self._backward([target], wanted, [seed], False) for seed in _basis(target)]
        if not self._persistent:
            self._release()
        if rows and unconnected_gradients == "none":
            rows[0] = decided(rows[0], has_stand_ins)
        jacobians: list[Tensor | None] = []
        for index, source in enumerate(wanted):
            column: list[Any] = [row[index] for row in rows]
            shape = target.shape + source.shape
            with scope.device(source.device):
                if column and column[0] is not None:
                    jacobians.append(reshape(stack(column), shape))
                elif unconnected_gradients == "zero" or not column:
                    jacobians.append(creation.zeros(shape, dtype=source.dtype))
                else:
                    jacobians.append(None)
        return with_leaves(sources, jacobians)

    def _check(self, method: str, unconnected: Unconnected) -> None:
        if self._spent:
            raise FailedPreconditionError(
                f"{method}: this tape has been used; GradientTape(persistent=True) can be reused"
            )
        check_unconnected(method, unconnected)

    def _backward(
        self, targets: list[Tensor], sources: list[Tensor], seeds: list[Any], release: bool = True
    ) -> list[Tensor | None]:
        """Returns the gradients, which in a trace may still have conditions."""
        self._bring_out(targets)
        if (trace := current_trace()) is None:
            return self._walk_back(targets, sources, seeds, release)
        gradients = trace.defer_gradient(self, targets, sources, seeds)
        if gradients is None:
            gradients = self._walk_back(targets, sources, seeds, release)
        elif release:
            self._release()
        for source, gradient in zip(sources, gradients, strict=True):
            if gradient is not None:
                trace.note_source([followed_handle(source)])
        return gradients

    def _bring_out(self, tensors: list[Tensor]) -> None:
        """Has a `remat` that is running within this tape's block tell how it made `tensors`."""
        if current_scope().interpreter != self._interpret and self in (around := recorders()):
            for recorder in around[: around.index(self)]:
                for tensor in tensors:
                    recorder._reveal(followed_handle(tensor))

    def _walk_back(
        self, targets: list[Tensor], sources: list[Tensor], seeds: list[Any], release: bool
    ) -> list[Tensor | None]:
        walk, nodes = self._plan(targets, sources, seeds)
        if release:
            self._release()
        interpreter = self._backward_interpreter()
        found = walk.run(interpreter)
        gradients = [_own(found[node], interpreter) if node in found else None for node in nodes]
        for place, node in enumerate(nodes) if walk.conditions else ():
            if node in walk.conditions and (gradient := gradients[place]) is not None:
                gradients[place] = only_if(gradient, walk.conditions[node])
        for recorder in recorders() if walk.conditions else ():
            recorder._note_stand_ins()
        if self._recording:
            self._note_answers(found)
        return gradients

    def _note_stand_ins(self) -> None:
        self._has_stand_ins = True

    def _note_answers(self, found: dict[graph.Node, Tensor]) -> None:
        for source, gradient in found.items():
            self._asked.add(source.number)
            answer = gradient.values if isinstance(gradient, SparseGradient) else gradient
            if node := self._nodes.get(ref(answer.handle)):
                self._answers.add(node.number)

    def _note_write(self, cell: TensorHandle, values: Sequence[TensorHandle]) -> None:
        super()._note_write(cell, values)
        source = self._nodes.get(ref(cell))
        if source and source.number in self._asked and ref(cell) in self._written:
            # A training step within the block. The next gradient is for the variables' new values,
            # so what still counts is only what else the step took in, such as a learning rate.
            step = self._nodes[ref(self._written[ref(cell)])]
            step.edges = [
                (node, MISSING.rule)
                for node in graph.ancestors([step], ends=self._answers)
                if not node.edges and node.number not in self._asked
            ]

    def _obstruct(
        self, reason: str, operands: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> None:
        edges = [(node, MISSING.rule) for x in operands if (node := self._nodes.get(ref(x)))]
        for y in results:
            self._nodes[ref(y, self._forget)] = graph.Obstacle(reason, y.spec, y.device, edges)

    def _overhear_variable(self, cell: TensorHandle) -> None:
        if self._watches_variables:
            self._follow(cell)

    def _plan(
        self, targets: list[Tensor], sources: list[Tensor], seeds: list[Any]
    ) -> tuple[graph.BackwardPass, list[graph.Node | None]]:
        """Returns a seeded backward pass, and the node of each source."""
        starts = [
            (self._follow(followed_handle(target)), _seed_if_uneven(target, seed))
            for target, seed in zip(targets, seeds, strict=True)
            if target.dtype in DIFFERENTIABLE
        ]
        nodes = [self._source_node(source) for source in sources]
        walk = graph.BackwardPass([node for node, _ in starts], set(filter(None, nodes)))
        for node, seed in starts:
            with running_on(node.device, self._backward_interpreter()):
                if seed is not None:
                    g = seed_for("output gradient", seed, node.spec, node.device)
                    walk.add(node, only_if(g, condition_of(seed)), "")
                elif node in walk.needed:
                    attrs = {"shape": node.spec.shape, "dtype": node.spec.dtype}
                    walk.add(node, Tensor(dispatch(FULL, [1], attrs)), "")
        return walk, nodes

    def _backward_interpreter(self) -> Interpreter | None:
        interpreter = current_scope().interpreter
        if interpreter == self._interpret and not self._persistent:
            return self._below
        return interpreter

    def _release(self) -> None:
        self._nodes.clear()
        self._watched.clear()
        self._written.clear()
        self._spent = True
        self._recording = False

    def _source_node(self, source: Tensor) -> graph.Node | None:
        watched = self._watched.get(id(source))
        if watched is not None and watched[0]() is source:
            return watched[1]
        return self._nodes.get(ref(followed_handle(source)))

    def _follows(self, handle: TensorHandle) -> bool:
        return ref(handle) in self._nodes

    def _follow(self, handle: TensorHandle) -> graph.Node:
        node = self._nodes.get(ref(handle))
        if node is None:
            node = graph.Node("watch", handle.spec, handle.device)
            self._nodes[ref(handle, self._forget)] = node
        return node

    def _watch_variable(self, variable: Variable) -> None:
        self._variables[variable] = None
        self._follow(variable._cell)

    def _note_variable(self, variable: Variable) -> None:
        is_new = self._watches_variables and variable not in self._variables
        if is_new and variable._cell.spec.dtype in DIFFERENTIABLE:
            self._watch_variable(variable)

    def _interpret(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        if not self._recording:
            return self._pass_on(op, operands, attrs, device, donate)
        nodes = self._nodes
        rules = pullbacks(op, len(operands))
        edges = []
        reads: tuple[int, ...] = ()
        arguments: list[Any] = [None]
        for operand, pullback in zip(operands, rules):  # noqa: B905
            if isinstance(operand, TensorHandle):
                arguments.append(operand.spec)
                if pullback is not None and (parent := nodes.get(ref(operand))) is not None:
                    edges.append((parent, pullback.rule))
                    reads += pullback.reads
            else:
                arguments.append(operand)
        result = (self._below or execute)(op, operands, attrs, device, donate and 0 not in reads)
        if isinstance(op, StatefulOp) and (content := self._note_state(op, operands, result)):
            edges.append((nodes[ref(content)], MISSING.rule))
        if not edges:
            return result

        is_plain = type(result) is not tuple and not result.device._is_uneven(operands, result)
        if not is_plain and self._record_as_call(op, operands, attrs, result):
            return result
        if type(result) is tuple:
            specs = tuple([part.spec for part in result])
            node = graph.OpNode(op.name, specs, result[0].device, edges, arguments, attrs)
            arguments[0] = tuple(map(Tensor, result)) if RESULT in reads else specs
            self._follow_parts(node, result)
        elif (spec := result.spec).dtype in DIFFERENTIABLE:
            kind = NODE_KINDS.get(op, graph.OpNode)
            node = kind(op.name, spec, result.device, edges, arguments, attrs)
            arguments[0] = Tensor(result) if RESULT in reads else spec
            nodes[ref(result, self._forget)] = node
        else:
            return result
        if self._below or timing.observer or is_checking():
            node.site = call_site(0)
        for position in reads:
            if position != RESULT and isinstance(operand := operands[position], TensorHandle):
                arguments[position + 1] = Tensor(operand)
                if operand.device is not node.device:
                    node.has_guests = True
        return result

    def _record_as_call(self, op: OpDef, operands: list[Any], attrs: Attrs, result: Any) -> bool:
        """Deals with an op whose rules can't be called one by one, and tells whether it is one."""
        results = result if type(result) is tuple else (result,)
        if not results:
            return True
        if results[0].device._is_uneven(operands, result):
            # A Python scalar has no gradient, and nor has the result that stands in for it.
            handles = [x if isinstance(x, TensorHandle) else results[0] for x in operands]
            backward = uneven.backward(op, operands, attrs, result)
            self._record_call(op.name, handles, results, backward)
            return True
        if isinstance(op, GroupOp):
            self._record_call(op.name, operands, results, groups.backward(op, operands, attrs))
            return True
        return False

    def _record_call(
        self,
        name: str,
        operands: Sequence[TensorHandle],
        results: Sequence[TensorHandle],
        backward: Backward,
    ) -> None:
        parents = [self._nodes.get(ref(operand)) for operand in operands]
        edges = [(parent, position) for position, parent in enumerate(parents) if parent]
        if edges and results:
            node = graph.CallNode(
                name, tuple(part.spec for part in results), results[0].device, edges
            )
            node.backward = backward
            if self._below or timing.observer:
                node.site = call_site(0)
            self._follow_parts(node, results)

    def _drop_unused(self, handles: Iterable[ref[TensorHandle]]) -> None:
        """Forgets those of some ops' results that only their own derivative rules still hold."""
        found = [(node.number, key) for key in handles if key() and (node := self._nodes.get(key))]
        node = None
        needed: set[int] = set()
        for number, key in sorted(found, key=lambda pair: -pair[0]):
            node = self._nodes.get(key)
            if isinstance(node, graph.OpNode) and number not in needed:  # noqa: SIM102
                if isinstance(node.arguments[0], Tensor):
                    node.arguments[0] = None
                    if (result := key()) is None:
                        continue
                    node.arguments[0] = Tensor(result)
                    del result
            if isinstance(node, graph.PartNode):
                node = node.edges[0][0]
            if node is not None:
                needed.update(parent.number for parent, _ in node.edges)

    def _follow_parts(self, whole: graph.Node, parts: Sequence[TensorHandle]) -> None:
        for index, part in enumerate(parts):
            if part.dtype in DIFFERENTIABLE:
                node = graph.PartNode(whole.name, part.spec, part.device, [(whole, index)])
                self._nodes[ref(part, self._forget)] = node


def check_unconnected(method: str, unconnected: Unconnected) -> None:
    if unconnected not in ("none", "zero"):
        raise InvalidArgumentError(
            f"{method}: unconnected_gradients is 'none' or 'zero', not {unconnected!r}"
        )


def _seed_if_uneven(target: Tensor, seed: Any) -> Any:
    """Spells out the default seed of a target whose shape alone doesn't tell its size."""
    return creation.ones_like(target) if seed is None and not target._spec.known else seed


def _own(gradient: Tensor, interpreter: Interpreter | None) -> Tensor:
    """Returns a tensor that the caller can write to without changing any other gradient."""
    if isinstance(gradient, SparseGradient):
        sparse = SparseGradient(gradient.indices, gradient.values, gradient.shape)
        if interpreter is not None:
            sparse._source.read()  # an outer tape may have ended by the time this is first used
        return sparse
    return Tensor(gradient._handle or gradient.handle)


def _basis(like: Tensor) -> Iterator[Tensor]:
    """Yields each tensor that has a single 1 among zeros."""
    places = reshape(creation.arange(like.size, device=like.device), like.shape)
    for place in range(like.size):
        with scope.device(like.device):
            seed = astype(equal(places, place), like.dtype)
        yield seed
