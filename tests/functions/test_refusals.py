"""A worker checks every graph that it is sent, and goes on serving after a bad one."""

import pytest

import farhand as fh
from farhand._runtime.dispatch import dispatch
from farhand_core.limits import MAX_GRAPH_DEPTH, MAX_GRAPH_NODES
from farhand_core.ops.base.registry import OpDef
from farhand_protos.v1 import function_pb2 as pb
from tests.support import W0


def value(name, dtype="bool"):
    return pb.GraphValue(name=name, dtype=dtype)


def node(op, inputs, result, **fields):
    operands = [pb.GraphOperand(value=name) for name in inputs]
    return pb.GraphNode(op=op, inputs=operands, results=[value(result)], **fields)


def graph(*nodes, output="y"):
    return pb.Graph(name="f", parameters=[value("x")], nodes=nodes, outputs=[output])


def nested(depth):
    root = inner = graph()
    for _ in range(depth):
        inner.nodes.append(node("cond", "xx", "y", bodies=[graph(), graph(output="x")]))
        inner = inner.nodes[0].bodies[0]
    inner.nodes.append(node("logical_not", "x", "y"))
    return root


def too_long():
    return pb.Graph(name="f", nodes=[pb.GraphNode()] * (MAX_GRAPH_NODES + 1))


def mistyped():
    wrong = graph(node("logical_not", "x", "y"))
    wrong.nodes[0].results[0].shape.append(3)
    return wrong


def send(body, version=1):
    """Calls a function on a worker as the client does, but without the client's own checks."""
    message = pb.Function(version=version)
    message.graph.CopyFrom(body)
    definition = message.SerializeToString()
    op = OpDef(name="f", infer=lambda x: x, kernel=None, definition=definition)
    return fh.Tensor(dispatch(op, [fh.asarray(True, device=W0).handle], {})).item()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: graph(node("logical_not", "z", "y"), node("logical_not", "y", "z")), "cyclic"),
        (lambda: graph(node("logical_not", "y", "y")), "cyclic"),
        (lambda: graph(node("logical_not", "q", "y")), "'q' is dangling"),
        (lambda: graph(), "'y' is dangling"),
        (too_long, f"at most {MAX_GRAPH_NODES} nodes"),
        (lambda: nested(MAX_GRAPH_DEPTH + 1), f"at most {MAX_GRAPH_DEPTH} deep"),
        (lambda: nested(60), f"over {MAX_GRAPH_DEPTH} deep"),
        (lambda: graph(node("logical_not", "x", "x"), output="x"), "two values are named"),
        (lambda: graph(node("nothing", "x", "y")), "no op named 'nothing'"),
        (lambda: graph(node("cond", "x", "y")), "can't have 0 bodies"),
        (lambda: graph(node("constant", "", "y")), "a constant has a value"),
        (lambda: graph(node("variable", "x", "y")), "can't create a variable"),
        (lambda: graph(node("fused", "x", "y", bodies=[nested(1)])), "no op named 'cond'"),
        (mistyped, "logical_not gives"),
    ],
)
def test_a_bad_graph_is_refused(session, make, message):
    with pytest.raises(fh.errors.FarhandError, match=f"{message}(.|\n)*in f on /job:worker"):
        send(make())
    assert send(nested(MAX_GRAPH_DEPTH)) is False


def test_an_unknown_version_is_refused(session):
    with pytest.raises(fh.errors.UnsupportedError, match="format version 7"):
        send(nested(0), version=7)
