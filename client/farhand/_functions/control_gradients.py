"""The derivatives of a traced branch or loop, which are another branch or loop.

They compute the bodies' values again, without their updates. So the forward pass keeps nothing,
and costs the same whether or not a tape is on.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from farhand._autodiff.contingent import (
    condition_of,
    filled,
    grouped,
    of_rows,
    only_if,
    packed,
    presence,
    touched_rows,
)
from farhand._autodiff.forward import ForwardAccumulator
from farhand._autodiff.rules import DIFFERENTIABLE, zeros
from farhand._autodiff.tape import GradientTape
from farhand._autodiff.values import renamed
from farhand._base import late
from farhand._functions import reach
from farhand._functions.extraction import looked_up, without_updates
from farhand._functions.replay import Handles, Replay
from farhand._functions.symbols import TracedHandle
from farhand._runtime.device import Operand, TensorHandle
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor, apply
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph
from farhand_core.graphs.passes import without_idle_values
from farhand_core.ops.base.calculus import widened
from farhand_core.ops.base.registry import Attrs
from farhand_core.ops.views import SELECT

_Seeds: TypeAlias = Mapping[int, Tensor]


class Derivatives:
    """Both modes of one node. Positions count its operands."""

    def __init__(
        self, name: str, bodies: Sequence[Graph], operands: Handles, attrs: Attrs, replay: Replay
    ) -> None:
        self._name = name
        self._bodies = bodies
        self._operands = operands
        self._attrs = attrs
        self._replay = replay

    def backward(self, seeds: Sequence[Any], positions: Sequence[int]) -> list[Tensor | None]:
        """A result without a seed is left out, and so is an operand that only leads to such."""
        given = {i: seed for i, seed in enumerate(seeds) if seed is not None}
        given = {i: only_if(Tensor(g.handle), condition_of(g)) for i, g in given.items()}
        reached = reach.operands_behind(self._name, self._bodies, self._attrs, given)
        wanted = [position for position in positions if position in reached]
        pull = self._branch_backward if self._name == ir.COND else self._loop_backward
        found = dict(zip(wanted, pull(given, wanted), strict=True)) if wanted else {}
        return [found.get(position) for position in positions]

    def __call__(self, xp: Any, tangents: Sequence[Tensor | None], *_: Any, **__: Any) -> Any:
        """The node's `jvp` rule."""
        given = {i: tangent.handle for i, tangent in enumerate(tangents) if tangent is not None}
        push = self._branch_forward if self._name == ir.COND else self._loop_forward
        found = push(given)
        return [None if tangent is None else Tensor(tangent) for tangent in found]

    def _branch_backward(self, seeds: _Seeds, positions: Sequence[int]) -> list[Tensor]:
        predicate, *operands = self._operands
        inner = [position - 1 for position in positions]
        first, second = self._pure_bodies()
        tables = self._tables(positions)
        doubtful: set[int] = set()
        sparse: set[int] = set()

        def pull(body: Graph) -> Handles:
            """Returns the gradients, whether the branch has each, and the tables' touched rows."""
            found = dict(zip(positions, self._pull(body, operands, inner, seeds), strict=True))
            doubtful.update(i for i, g in found.items() if g is None or condition_of(g) is not None)
            sparse.update(i for i in tables if isinstance(found[i], SparseGradient))
            return packed(found, [operands[i] for i in inner], tables)

        results = self._replay.branch(predicate, lambda: pull(first), lambda: pull(second))
        found, has, masks = grouped(results, positions, positions, tables)
        found |= {i: of_rows(found[i], masks[i]) for i in tables if i in sparse}
        return [only_if(g, has[i] if i in doubtful else None) for i, g in found.items()]

    def _branch_forward(self, tangents: dict[int, TensorHandle]) -> Sequence[TensorHandle | None]:
        predicate, *operands = self._operands
        inner = {position - 1: tangent for position, tangent in tangents.items()}
        first, second = self._pure_bodies()
        pushed = self._replay.branch(
            predicate,
            lambda: self._push(first, operands, inner)[1],
            lambda: self._push(second, operands, inner)[1],
        )
        return _spread(pushed, _smooth(first), len(first.outputs))

    def _loop_backward(self, seeds: _Seeds, positions: Sequence[int]) -> list[Tensor]:
        """Runs the loop again to keep what it carries, and then goes back through that."""
        condition, step = self._pure_bodies()
        count = len(step.outputs)
        smooth = sorted(i for i in reach.behind_steps(step, seeds) if i < count)
        summed = [position for position in positions if position >= count]
        read = reach.read_by_derivatives(step)
        length, before = self._history(condition, step, read)
        runs = reach.surely_runs(condition, self._operands)
        saved = reach.worth_saving(step, read) if runs else []
        # No other step looks at the gradient of such a row, so that need not be zeroed.
        standing = reach.written_once(step, self._operands).difference(positions)
        every = [*smooth, *summed]
        tables = self._tables(summed)
        sparse: set[int] = set()

        def step_back(_: Operand, state: Handles) -> Handles:
            """Takes a step's number, the gradients, whether each exists, the touched rows, and
            the step's saved outputs.
            """
            number = Tensor(state[0]) - 1
            given, has, masks, after = grouped(state[1:], every, every, tables, saved)
            operands = before(number)
            # A sum that the backward pass starts from is added to in place, row by row.
            begun = {
                1 + i: only_if(given[i], has[i])
                for i in summed
                if given[i]._spec is self._operands[i].spec and i not in tables
            }
            pulled = self._pull(
                step,
                operands,
                [1 + position for position in every],
                {i: only_if(given[i], has[i]) for i in smooth},
                begun,
                after,
            )
            found = dict(zip(every, pulled, strict=True))
            sparse.update(i for i in tables if isinstance(found[i], SparseGradient))
            terms = filled(pulled, [self._operands[i] for i in every])
            for i, term in zip(every, map(Tensor, terms), strict=True):
                if i in standing:
                    continue
                if i in smooth or 1 + i in begun:
                    given[i], has[i] = term, presence(found[i])
                else:
                    given[i], has[i] = given[i] + term, has[i] | presence(found[i])
            rows = [masks[i] | touched_rows(found[i], size) for i, size in tables.items()]
            state = [x.handle for x in (number, *given.values(), *has.values(), *rows)]
            return [*state, *(operands[1 + i] for i in saved)]

        first = [seeds[i] if i in seeds else zeros(self._operands[i].spec) for i in smooth]
        first += [widened(late.xp, zeros(self._operands[i].spec)) for i in summed]
        first += [presence(seeds.get(i)) for i in every]
        first += [touched_rows(None, size) for size in tables.values()]
        if saved:  # the history has what each step gave, but for the last
            final = self._replay(step, before(Tensor(length) - 1))
            first += [Tensor(final[i]) for i in saved]
        _, *last = self._replay.loop(
            lambda _, state: (Tensor(state[0]) > 0).handle,
            step_back,
            [length, *(x.handle for x in first)],
        )
        found, has, masks = grouped(last, every, every, tables)
        found = {i: found[i].astype(self._operands[i].dtype, copy=False) for i in positions}
        found |= {i: of_rows(found[i], masks[i]) for i in tables if i in sparse}
        # Where one step is enough, nobody has to go through the loop to learn of a gradient.
        certain = [i for i, g in seeds.items() if condition_of(g) is None]
        sure = reach.surely_behind(step, certain)
        starts = None if runs else Tensor(self._replay(condition, [0, *self._operands])[0])
        has |= {i: starts for i in sure if starts is not None and i not in seeds}
        present = sure if runs else sure.intersection(certain)
        return [only_if(g, None if i in present else has[i]) for i, g in found.items()]

    def _history(
        self, condition: Graph, step: Graph, read: Collection[ir.Input]
    ) -> tuple[TensorHandle, Callable[[Tensor], list[TensorHandle]]]:
        """Returns the number of steps, and a function from a step's number to its operands.

        Any values will do for those that no rule reads, so these are not kept.
        """
        count = len(step.outputs)
        initial, others = self._operands[:count], self._operands[count:]
        unkept = tuple(i for i in range(count) if step.parameters[1 + i] not in read)
        forward = without_idle_values(condition, step, unkept)
        length, *stacks = self._replay.loop(
            lambda number, carried: self._replay(condition, [number, *carried, *others])[0],
            lambda number, carried: self._replay(forward, [number, *carried, *others]),
            initial,
            history=True,
            unkept=unkept,
        )

        def operands(number: Tensor) -> list[TensorHandle]:
            carried = [
                initial[i]
                if i in unkept
                else apply(SELECT, Tensor(stack), number, pattern=("index",)).handle
                for i, stack in enumerate(stacks)
            ]
            return [number.handle, *carried, *others]

        return length, operands

    def _tables(self, positions: Sequence[int]) -> dict[int, int]:
        """Returns the number of rows of each operand that may get a sparse gradient."""
        specs = looked_up(self._bodies)
        return {i: x.shape[0] for i in positions if (x := self._operands[i]).spec in specs}

    def _loop_forward(self, tangents: dict[int, TensorHandle]) -> Sequence[TensorHandle | None]:
        """Runs the loop again, with a tangent beside each value that it carries."""
        condition, step = self._pure_bodies()
        count, smooth = len(step.outputs), _smooth(step)
        initial, others = self._operands[:count], self._operands[count:]
        constant = {1 + i: tangent for i, tangent in tangents.items() if i >= count}

        def step_both(number: Operand, state: Handles) -> Handles:
            moving = {1 + i: tangent for i, tangent in zip(smooth, state[count:], strict=True)}
            values, pushed = self._push(step, [number, *state[:count], *others], moving | constant)
            return [*values, *pushed]

        has_history = self._attrs.get("history", False)
        unkept = self._attrs.get("unkept", ())
        start = [tangents.get(i) or zeros(initial[i].spec).handle for i in smooth]
        results = self._replay.loop(
            lambda number, state: self._replay(condition, [number, *state[:count], *others])[0],
            step_both,
            [*initial, *start],
            history=has_history,
            unkept=(*unkept, *(count + n for n, i in enumerate(smooth) if i in unkept)),
        )
        pushed = _spread(results[len(results) - len(smooth) :], smooth, count)
        return [None, *pushed] if has_history else pushed

    def _pull(
        self,
        body: Graph,
        operands: Sequence[Operand],
        positions: Sequence[int],
        seeds: _Seeds,
        begun: _Seeds | None = None,
        known: _Seeds | None = None,
    ) -> list[Tensor | None]:
        """Returns the gradients of some of a body's parameters, given those of its outputs.

        `begun` has what to add them to, for any of the parameters. `known` has the values of some
        outputs, which the graph then need not compute again.
        """
        sources, run = self._apart(body, operands, positions)
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            outputs = run()
        begun = begun or {}
        targets = [*(outputs[i] for i in seeds), *(sources[positions.index(i)] for i in begun)]
        weights = [*seeds.values(), *begun.values()]
        gradients = tape._backward(targets, sources, weights)
        for i, value in (known or {}).items():
            if isinstance(made := outputs[i].handle, TracedHandle):
                nodes, same = made._tracer.nodes, {made._value: made._tracer.capture(value.handle)}
                nodes[:] = [node.substitute(same) for node in nodes]
        return gradients

    def _push(
        self, body: Graph, operands: Sequence[Operand], tangents: Mapping[int, TensorHandle]
    ) -> tuple[Handles, Handles]:
        """Returns a body's outputs, and the tangents of those that have one."""
        primals, run = self._apart(body, operands, list(tangents))
        with ForwardAccumulator(primals, list(map(Tensor, tangents.values()))) as accumulator:
            outputs = run()
        pushed = accumulator.jvp(
            [outputs[position] for position in _smooth(body)], unconnected_gradients="zero"
        )
        return [output.handle for output in outputs], [tangent.handle for tangent in pushed]

    def _apart(
        self, body: Graph, operands: Sequence[Any], positions: Sequence[int]
    ) -> tuple[list[Tensor], Callable[[], list[Tensor]]]:
        """Gives some operands handles of their own. Returns them, and a way to run the body."""
        own = {position: renamed(Tensor(operands[position])) for position in positions}
        inputs = [own[i].handle if i in own else x for i, x in enumerate(operands)]
        return list(own.values()), lambda: list(map(Tensor, self._replay(body, inputs)))

    def _pure_bodies(self) -> list[Graph]:
        return [without_updates(body, self._name) for body in self._bodies]


def _smooth(body: Graph) -> list[int]:
    """Returns the positions of the outputs that can have a derivative."""
    return [i for i, value in enumerate(body.outputs) if value.spec.dtype in DIFFERENTIABLE]


def _spread(handles: Handles, positions: Sequence[int], count: int) -> list[TensorHandle | None]:
    found = dict(zip(positions, handles, strict=True))
    return [found.get(position) for position in range(count)]
