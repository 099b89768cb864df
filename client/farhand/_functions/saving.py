"""A function to and from the bytes of a file."""

from __future__ import annotations

from collections.abc import Sequence

from farhand._array.streams import Masks, Restart, Source, Stream
from farhand._functions.definition import Definition, Draw
from farhand._runtime.local import LocalHandle
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import variable_of
from farhand_core.errors import InvalidArgumentError, LimitExceededError
from farhand_core.graphs import encoding, ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.limits import MAX_FUNCTION_BYTES, MAX_OPERANDS
from farhand_protos.v1 import function_pb2 as pb

_MAX_FILE_BYTES = (2 << 30) - 4 * MAX_FUNCTION_BYTES  # a protobuf message is below 2 GiB
_MAX_INLINE_BYTES = MAX_FUNCTION_BYTES // 16  # the constants that a loaded graph keeps


def to_bytes(definition: Definition) -> bytes:
    """Returns bytes that `from_bytes` is sure to accept."""
    message = encoding.to_message(_standing_alone(definition))
    _write_draws([draw.stream for draw in definition.draws], message)
    for source in definition.sources:
        message.sources.add(names=sorted(value.name for value in source))
    message.watched.extend(sorted(value.name for value in definition.watched))
    message.hides_ops = definition.hides_ops
    data = encoding.sealed(message)
    encoding.from_message(message)
    return data


def from_bytes(data: bytes) -> Definition:
    message = encoding.parse(data)
    graph = encoding.from_message(message)
    arguments = [value for value in graph.parameters if not value.spec.weak]
    numbers = [value for value in graph.parameters if value.spec.weak]
    if len(numbers) % 2:
        raise InvalidArgumentError("a random draw has a key but no number")
    streams = _read_draws(message) if message.draws else [None] * (len(numbers) // 2)
    if 2 * len(streams) != len(numbers):
        raise InvalidArgumentError("its random draws are not those of its graph")
    captures = _large_constants(graph)
    nodes = [node for node in graph.nodes if captures.keys().isdisjoint(node.results)]
    graph = graph.with_nodes(nodes).replace(parameters=(*arguments, *captures, *numbers))
    named = {value.name: value for value in (*arguments, *captures)}
    return Definition(
        graph,
        captures,
        draws=list(map(Draw, streams, numbers[::2], numbers[1::2])),
        sources=[[named[x] for x in source.names if x in named] for source in message.sources],
        watched=[named[x] for x in message.watched if x in named],
        hides_ops=message.hides_ops,
    )


def _standing_alone(definition: Definition) -> Graph:
    """Returns the graph with the present values of its captured tensors and settings in it."""
    graph = definition.graph
    tensors = {value: x for value, x in definition.captures.items() if not value.is_variable}
    if (size := sum(x.spec.nbytes for x in tensors.values())) > _MAX_FILE_BYTES:
        raise LimitExceededError(
            f"{graph.name} captures {size} bytes, but a file holds at most {_MAX_FILE_BYTES}. "
            "Make the large tensors arguments or variables, and save those with a Checkpoint"
        )
    constants = [
        Node(ir.CONSTANT, (), (v,), constant=Tensor(x).numpy()) for v, x in tensors.items()
    ]
    numbers = {value: getattr(*setting) for value, setting in definition.settings.items()}
    # A call goes to the composite device of its variables, whatever that is called by then.
    cells = [x for x in definition.captures.values() if variable_of(x) is not None]
    homes = {str(x.device) for x in cells if x.device not in x.device._members()}
    nodes = [ir.unplaced(node.substitute(numbers), homes) for node in graph.nodes]
    parameters = [v for v in graph.parameters if v not in tensors and v not in numbers]
    return graph.replace(parameters=tuple(parameters), nodes=(*constants, *nodes))


def _large_constants(graph: Graph) -> dict[Value, LocalHandle]:
    """Returns the constants to send to workers as tensors are, and not as part of the graph."""
    arrays = {node.results[0]: node.constant for node in graph.nodes if node.constant is not None}
    remaining = sum(array.nbytes for array in arrays.values())
    large = {}
    for value in sorted(arrays, key=lambda x: -x.spec.nbytes)[: MAX_OPERANDS // 2]:
        if remaining <= _MAX_INLINE_BYTES and value.spec.nbytes <= ir.MAX_CONSTANT_BYTES:
            break
        large[value] = LocalHandle(arrays[value])
        remaining -= value.spec.nbytes
    return large


def _write_draws(streams: Sequence[Source], message: pb.Function) -> None:
    numbers: dict[Stream | None, int] = {None: 0}
    for stream in streams:
        draw = message.draws.add()
        if isinstance(stream, Restart):
            draw.restart = "" if stream.seed is None else hex(stream.seed)
            continue
        if isinstance(stream, Masks):
            draw.differs_by_component, stream = True, stream.stream
        if stream is not None and stream not in numbers:
            numbers[stream] = len(numbers)
            key, number = stream._state
            message.generators.add(key=key, number=number)
        draw.generator = numbers[stream]


def _read_draws(message: pb.Function) -> list[Source]:
    generators: list[Stream | None] = [None]
    for stored in message.generators:
        generators.append(restored := Stream(0))
        restored._state = stored.key, stored.number

    def stream(draw: pb.Draw) -> Source:
        if draw.HasField("restart"):
            return Restart(int(draw.restart, 16) if draw.restart else None)
        generator = generators[draw.generator]
        return Masks(generator, None) if draw.differs_by_component else generator

    return list(map(stream, message.draws))
