"""A graph to and from the bytes of a `Function` message."""

from __future__ import annotations

import hashlib
import struct

from google.protobuf.message import DecodeError

from farhand_core import dtypes
from farhand_core.errors import InvalidArgumentError, UnsupportedError, translate
from farhand_core.graphs import checks
from farhand_core.graphs.ir import Graph, Input, Node, Value
from farhand_core.limits import MAX_GRAPH_DEPTH
from farhand_core.specs import SCALAR_SPECS, TensorSpec
from farhand_core.transfer import wire
from farhand_protos.v1 import function_pb2 as pb

_BARE, _SEALED = 1, 2  # the versions of the format
_SEAL_BYTES = 34  # a checksum, with its field's tag and length
_NUMBERS = {
    pb.GraphValue.KIND_INTEGER: SCALAR_SPECS[int],
    pb.GraphValue.KIND_FLOAT: SCALAR_SPECS[float],
}
_NUMBER_KINDS = {spec: kind for kind, spec in _NUMBERS.items()}


def encode(graph: Graph, *, with_sites: bool = False) -> bytes:
    return to_message(graph, with_sites=with_sites).SerializeToString(deterministic=True)


def decode(data: bytes) -> Graph:
    """Returns a graph that has passed every check, whatever `data` holds."""
    return from_message(parse(data))


def to_message(graph: Graph, *, with_sites: bool = False) -> pb.Function:
    """Sites mean something only to the process that traced the graph, so a file has none."""
    message = pb.Function(version=_BARE)
    _write_graph(graph, message.graph, with_sites)
    return message


def sealed(message: pb.Function) -> bytes:
    """Returns the bytes for a file, which end with their checksum."""
    message.version = _SEALED
    data = message.SerializeToString(deterministic=True)
    return data + _seal(data)


def _seal(data: bytes | memoryview) -> bytes:
    return pb.Function(checksum=hashlib.sha256(data).digest()).SerializeToString()


def parse(data: bytes) -> pb.Function:
    """Returns a message of a known version, which matches its checksum if it should have one."""
    try:
        message = pb.Function.FromString(data)
    except DecodeError:
        raise InvalidArgumentError(
            f"the data is not a function: it is damaged, or nests over {MAX_GRAPH_DEPTH} deep"
        ) from None
    if not message.version or not message.HasField("graph"):
        raise InvalidArgumentError("the data is not a function: it has no version or no graph")
    if message.version not in (_BARE, _SEALED):
        raise UnsupportedError(
            f"the function is of format version {message.version}, but this release of Farhand "
            f"reads only up to version {_SEALED}"
        )
    needs_seal = message.version == _SEALED or message.checksum
    if needs_seal and not data.endswith(_seal(memoryview(data)[:-_SEAL_BYTES])):
        raise InvalidArgumentError("the function is damaged: it doesn't match its checksum")
    return message


def from_message(message: pb.Function) -> Graph:
    """Returns a graph that has passed every check, whatever the message holds."""
    try:
        graph = _read_graph(message.graph)
    except Exception as error:
        raise translate(error, f"the graph {message.graph.name!r:.80} is invalid") from None
    checks.check(graph)
    return graph


def _write_graph(graph: Graph, message: pb.Graph, with_sites: bool) -> None:
    message.name = graph.name
    message.parameters.extend(map(_encode_value, graph.parameters))
    message.outputs.extend(value.name for value in graph.outputs)
    for node in graph.nodes:
        entry = message.nodes.add(
            op=node.op,
            inputs=map(_encode_input, node.inputs),
            results=map(_encode_value, node.results),
            attrs={name: wire.encode_attribute(value) for name, value in node.attrs.items()},
            device=node.device,
            site=node.site if with_sites else 0,
            constant=None if node.constant is None else wire.encode_array(node.constant),
            overwrites=node.overwrites,
        )
        for body in node.bodies:
            _write_graph(body, entry.bodies.add(), with_sites)


def _encode_value(value: Value) -> pb.GraphValue:
    spec = value.spec
    if spec in _NUMBER_KINDS:
        return pb.GraphValue(name=value.name, kind=_NUMBER_KINDS[spec])
    return pb.GraphValue(
        name=value.name,
        kind=pb.GraphValue.KIND_VARIABLE if value.is_variable else pb.GraphValue.KIND_TENSOR,
        dtype=dtypes.name_of(spec.dtype),
        shape=[-1 if size is None else size for size in spec.shape or ()],
        unknown_rank=spec.shape is None,
    )


def _encode_input(x: Input) -> pb.GraphOperand:
    if isinstance(x, Value):
        return pb.GraphOperand(value=x.name)
    kind, words = wire.OPERAND_KINDS[type(x)], wire.SCALAR_WRITERS[type(x)](x)
    return pb.GraphOperand(number=pb.GraphOperand.Number(kind=kind, words=words))


def _read_graph(message: pb.Graph) -> Graph:
    checks.check_node_count(len(message.nodes))
    parameters = tuple(map(_decode_value, message.parameters))
    made = {value.name: value for value in parameters}

    def find(name: str) -> Value:
        if name not in made:
            later = any(result.name == name for node in message.nodes for result in node.results)
            raise checks.misplaced(name[:80], later)
        return made[name]

    nodes = []
    for entry in message.nodes:
        inputs = [
            _decode_number(x.number) if x.HasField("number") else find(x.value)
            for x in entry.inputs
        ]
        node = Node(
            op=entry.op,
            inputs=tuple(inputs),
            results=tuple(map(_decode_value, entry.results)),
            attrs={name: wire.decode_attribute(entry.attrs[name]) for name in sorted(entry.attrs)},
            device=entry.device,
            site=entry.site,
            bodies=tuple(map(_read_graph, entry.bodies)),
            constant=wire.decode_array(entry.constant) if entry.HasField("constant") else None,
            overwrites=entry.overwrites,
        )
        made.update((value.name, value) for value in node.results)
        nodes.append(node)
    return Graph(message.name, parameters, tuple(nodes), tuple(map(find, message.outputs)))


def _decode_value(message: pb.GraphValue) -> Value:
    if message.kind in _NUMBERS:
        return Value(message.name, _NUMBERS[message.kind])
    if message.kind not in (pb.GraphValue.KIND_TENSOR, pb.GraphValue.KIND_VARIABLE):
        raise InvalidArgumentError(f"{message.name!r:.80} is of an unknown kind")
    shape = [None if size == -1 else size for size in message.shape]
    spec = TensorSpec(None if message.unknown_rank else shape, dtypes.from_name(message.dtype))
    return Value(message.name, spec, message.kind == pb.GraphValue.KIND_VARIABLE)


def _decode_number(message: pb.GraphOperand.Number) -> Input:
    try:
        number: Input = wire.SCALAR_READERS[message.kind](iter(message.words))
    except (KeyError, StopIteration, struct.error):
        raise InvalidArgumentError("a number is cut short, or of an unknown kind") from None
    return number
