"""Whether a graph is valid. Workers check what they are sent, and clients what they load."""

from __future__ import annotations

import re
from collections.abc import Sequence

from farhand_core.dtypes import bool_, int64
from farhand_core.errors import InvalidArgumentError, LimitExceededError, translate
from farhand_core.graphs import ir
from farhand_core.graphs.inference import as_tuple, covers, infer, join, overlaps
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.limits import MAX_GRAPH_DEPTH, MAX_GRAPH_NODES, MAX_OPERANDS
from farhand_core.ops.base.cells import StatefulOp
from farhand_core.ops.base.registry import Attrs, lookup
from farhand_core.ops.blocks import MAP_BLOCKS
from farhand_core.specs import SCALAR_SPECS, TensorSpec, spec_of

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]{0,254}")
_BODY_COUNTS = {ir.COND: 2, ir.WHILE_LOOP: 2, ir.FUSED: 1, ir.GRADIENT: 1, ir.CUSTOM_GRADIENT: 1}


def check(graph: Graph) -> None:
    """Raises unless `graph` is within the limits, is wired soundly and has the specs it claims."""
    check_size(graph)
    try:
        _check_graph(graph)
    except Exception as error:
        raise translate(error, f"the graph {graph.name!r} is invalid") from None


def check_size(graph: Graph) -> None:
    level, count = [graph], 0
    for _ in range(MAX_GRAPH_DEPTH + 1):
        count += sum(len(each.nodes) for each in level)
        check_node_count(count)
        level = [body for each in level for node in each.nodes for body in node.bodies]
    if level:
        raise too_deep()


def check_node_count(count: int) -> None:
    if count > MAX_GRAPH_NODES:
        raise LimitExceededError(
            f"a function has at most {MAX_GRAPH_NODES} nodes. Tracing unrolls a Python loop; "
            "farhand.while_loop keeps it as one node"
        )


def too_deep() -> LimitExceededError:
    return LimitExceededError(f"branches and loops nest at most {MAX_GRAPH_DEPTH} deep")


def check_name(name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{name!r:.80} is not a name: use up to 255 letters, digits, '_' and '.', "
            "and start with a letter or '_'"
        )
    return name


def misplaced(name: str, is_made_later: bool) -> InvalidArgumentError:
    if is_made_later:
        return InvalidArgumentError(
            f"{name!r} is used before it is made, so the nodes are cyclic or out of order"
        )
    return InvalidArgumentError(f"{name!r} is dangling: no parameter or node gives it")


def _check_graph(graph: Graph) -> None:
    check_name(graph.name)
    if max(len(graph.parameters), len(graph.outputs)) > MAX_OPERANDS:
        raise LimitExceededError(f"a function has at most {MAX_OPERANDS} parameters or outputs")
    made: dict[str, Value] = {}

    def make(values: Sequence[Value]) -> None:
        for value in values:
            if check_name(value.name) in made:
                raise InvalidArgumentError(f"two values are named {value.name!r}")
            made[value.name] = value

    def use(values: Sequence[Value]) -> None:
        for value in values:
            if made.get(value.name) is not value:
                raise misplaced(value.name, value in graph.producers())

    make(graph.parameters)
    for node in graph.nodes:
        use(node.values)
        _check_node(node)
        make(node.results)
    use(graph.outputs)
    if any(value.is_variable or value.spec.weak for value in graph.outputs):
        raise InvalidArgumentError("every output must be a tensor")


def _check_node(node: Node) -> None:
    if any(not isinstance(x, Value) and type(x) not in SCALAR_SPECS for x in node.inputs):
        raise InvalidArgumentError(f"an input of {node.op} is neither a value nor a Python number")
    if len(node.bodies) != _BODY_COUNTS.get(node.op, 0):
        raise InvalidArgumentError(f"{node.op} can't have {len(node.bodies)} bodies")
    for body in node.bodies:
        _check_graph(body)
    claimed = [value.spec for value in node.results]
    actual = _result_specs(node)
    fits = len(claimed) == len(actual) and all(map(overlaps, claimed, actual))
    # A size that only the values decide must not be promised.
    if fits and all(spec_of(x).known for x in node.inputs):
        fits = all(map(covers, claimed, actual))
    if not fits or any(value.is_variable for value in node.results):
        raise InvalidArgumentError(f"{node.op} gives {list(actual)}, not {claimed}")


def _result_specs(node: Node) -> Sequence[TensorSpec]:
    match node.op:
        case ir.CONSTANT:
            if node.constant is None or node.inputs:
                raise InvalidArgumentError("a constant has a value and no inputs")
            return [TensorSpec(node.constant.shape, node.constant.dtype)]
        case ir.COND:
            _check_predicate([spec_of(x) for x in node.inputs[:1]])
            for body in node.bodies:
                _check_passed(node.inputs[1:], body)
            return branch_specs(*node.bodies)
        case ir.WHILE_LOOP:
            return _loop_specs(node)
        case ir.FUSED:
            return _fused_specs(node)
        case ir.GRADIENT:
            (body,) = node.bodies
            _check_passed(node.inputs[: len(body.parameters)], body)
            sources = body.outputs[ir.target_count(node) :]
            return gradient_specs([value.spec for value in sources], node.attrs)
        case ir.CUSTOM_GRADIENT:
            _check_passed(node.inputs[node.attrs["operands"] :], node.bodies[0])
            return []
    op = lookup(node.op)
    if op is MAP_BLOCKS:
        raise InvalidArgumentError("a function can't hold code, as map_blocks does")
    if isinstance(op, StatefulOp) and op.makes_cell:
        raise InvalidArgumentError("a function can't create a variable")
    if not isinstance(op, StatefulOp) and any(value.is_variable for value in node.values):
        raise InvalidArgumentError(f"{node.op} can't take a variable; read it first")
    return as_tuple(infer(op, list(map(spec_of, node.inputs)), node.attrs))


def gradient_specs(sources: Sequence[TensorSpec], attrs: Attrs) -> list[TensorSpec]:
    """Returns the specs of a `gradient`'s results."""
    if "tables" not in attrs:
        return list(sources)
    masks = [TensorSpec(sources[i].shape[:1], bool_) for i in attrs["tables"]]
    return [*sources, *[TensorSpec((), bool_)] * len(sources), *masks]


def branch_specs(first: Graph, second: Graph) -> list[TensorSpec]:
    """Returns the specs of a `cond`'s results. Its branches may differ only in their sizes."""
    left, right = ([value.spec for value in body.outputs] for body in (first, second))
    if len(left) != len(right) or not all(map(is_alike, left, right)):
        raise InvalidArgumentError(
            f"the branches must agree in dtypes and numbers of axes, but give {left} and {right}"
        )
    return list(map(join, left, right))


def is_alike(first: TensorSpec, second: TensorSpec) -> bool:
    ranks = first.ndim, second.ndim
    return first.dtype == second.dtype and (ranks[0] == ranks[1] or None in ranks)


def history_specs(carried: Sequence[TensorSpec]) -> list[TensorSpec]:
    stacks = [TensorSpec(None if x.shape is None else (None, *x.shape), x.dtype) for x in carried]
    return [TensorSpec((), int64), *stacks]


def _loop_specs(node: Node) -> list[TensorSpec]:
    condition, step = node.bodies
    count = len(step.outputs)
    if count > len(node.inputs) or any(
        not isinstance(x, Value) or x.is_variable or x.spec.weak for x in node.inputs[:count]
    ):
        raise InvalidArgumentError(f"a loop whose step gives {count} tensors must carry as many")
    for body in node.bodies:
        _check_passed((0, *node.inputs), body)
        _check_passed((0, *step.outputs, *node.inputs[count:]), body)
    _check_predicate([value.spec for value in condition.outputs])
    carried = [value.spec for value in step.parameters[1 : 1 + count]]
    return history_specs(carried) if node.attrs.get("history") else carried


def _fused_specs(node: Node) -> list[TensorSpec]:
    (body,) = node.bodies
    _check_passed(node.inputs, body)
    if not body.nodes or body.outputs != body.nodes[-1].results:
        raise InvalidArgumentError("a fused body gives the result of its last node")
    is_known = all(value.spec.known for value in body.values())
    if not is_known or any(lookup(x.op).effects for x in body.nodes):
        raise InvalidArgumentError("a fused body has only pure ops, of known shapes")
    return [body.outputs[0].spec]


def _check_predicate(specs: Sequence[TensorSpec]) -> None:
    if len(specs) != 1 or specs[0].dtype != bool_ or specs[0].shape not in ((), None):
        raise InvalidArgumentError(f"a predicate is one bool without axes, not {list(specs)}")


def _check_passed(inputs: Sequence[ir.Input], body: Graph) -> None:
    if len(inputs) != len(body.parameters):
        raise InvalidArgumentError(
            f"{body.name} takes {len(body.parameters)} values, not {len(inputs)}"
        )
    for x, parameter in zip(inputs, body.parameters, strict=True):
        is_variable = isinstance(x, Value) and x.is_variable
        if is_variable != parameter.is_variable or not covers(parameter.spec, spec_of(x)):
            raise InvalidArgumentError(
                f"{body.name} takes {parameter.spec} as {parameter.name!r}, not {spec_of(x)}"
            )
