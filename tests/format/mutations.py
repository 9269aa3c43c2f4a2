"""Changing models at random, for the fuzzer and the quick test."""

import dataclasses
import math
import random
import struct
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import cache, partial

import numpy as np

from litejit import ops
from litejit.format import Builder, read, write
from litejit.graph import STRING, Graph, Module, Node, Quantization, Tensor, scale_of
from litejit.ops import dtypes
from litejit.ops.stablehlo.calls import Composite
from litejit.passes.specialize import specialize
from tests.format import seeds

_LONG_SIZES = (0, 16, 32, 63, 64, 65, 127, 128, 257, 1000, 4099, 70_000, 2**22)
_INTEGERS = (-(2**31), -65, -2, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 16, 17, 64, 255, 256, 65536, 2**30, 2**31 - 1)
_LONG_INTEGERS = (-(2**63), -(2**32), 2**32 + 1, 2**62, 2**63 - 1)
_REALS = (0.0, -1.0, 1e-45, 1e-30, 1e-12, 1e-6, 1 / 256, 0.5, 1.0, 300.0, 1e12, 3e38, float("inf"), float("nan"))
_DTYPES = (*dtypes.NUMBERS * 3, *dtypes.FIXED_SIZE)  # the usual ones come up most often


def mutate_bytes(content: bytes, rng: random.Random) -> bytes:
    """Truncate the file, or overwrite a byte or an aligned word, which is often an offset, a length or an index."""
    data, position = bytearray(content), rng.randrange(max(len(content) - 3, 1))
    word = slice(position & ~3, (position & ~3) + 4)
    match rng.randrange(8):
        case 0:
            del data[position:]
        case 1 | 2:
            data[position : position + 1] = rng.randbytes(1)
        case 3 | 4:
            data[word] = struct.pack("<I", (int.from_bytes(data[word], "little") + rng.choice((-4, -1, 1, 4))) % 2**32)
        case 5:
            data[word] = struct.pack("<f", rng.choice(_REALS))
        case _:
            data[word] = struct.pack("<i", rng.choice(_INTEGERS))
    return bytes(data)


def mutate_structure(content: bytes, rng: random.Random) -> bytes:
    """Change one tensor or node and write a well-formed flatbuffer, so that the damage gets past the reader."""

    def change(graphs: list[Graph]) -> None:
        if (graph := graphs[place := rng.randrange(len(graphs))]).nodes and graph.tensors:
            graphs[place] = rng.choice((_change_tensor, _change_node))(graph, rng)

    return _rewrite(content, change, rng)


def mutate_soundly(content: bytes, rng: random.Random) -> bytes:
    """Make a change that often leaves the model valid, so that it reaches the passes and the kernels."""
    change = rng.choice((*[_resize] * 4, *[_append] * 4, _convert, _convert, _expose, _open_axis, _nest))
    return _rewrite(content, lambda graphs: change(graphs, rng), rng)


def _rewrite(content: bytes, change: Callable[[list[Graph]], None], rng: random.Random) -> bytes:
    try:
        graphs = list(read(content).graphs)
        if any(x.constant and x.size > 4 * seeds.LONGEST for graph in graphs for x in graph.tensors):
            return mutate_bytes(content, rng)  # a sparse one, which would be written whole
        change(graphs)
        return write(Module(tuple(graphs)))
    except ValueError:
        return mutate_bytes(content, rng)


def _resize(graphs: list[Graph], rng: random.Random) -> None:
    """Every axis of one size gets another."""
    old = rng.choice([size for graph in graphs for tensor in graph.inputs for size in tensor.shape] or [1])
    new = rng.choice((rng.randrange(1, 10), rng.randrange(70), rng.choice(_LONG_SIZES)))

    def resized(tensor: Tensor) -> Tensor:
        small = tensor.constant and tensor.dtype == np.int32 and tensor.size <= 8 and not tensor.quantization
        if small and old > 4 and old in tensor.value:  # probably a shape
            return replace(tensor, data=np.where(tensor.value == old, np.int32(new), tensor.value))
        shape, quant = tuple(new if size == old else size for size in tensor.shape), tensor.quantization
        if shape == tensor.shape or (tensor.constant and math.prod(shape) > seeds.LONGEST):
            return tensor
        if quant and not quant.blocks and len(quant.scales) == old > 1:
            quant = Quantization.of(np.resize(quant.scales, new), quant.zero_point, quant.axis)
        data = np.resize(tensor.value, shape) if tensor.constant else None
        return replace(tensor, shape=shape, data=data, quantization=quant)

    graphs[:] = [_substitute(graph, resized) for graph in graphs]


def _convert(graphs: list[Graph], rng: random.Random) -> None:
    """Every tensor of one type gets another."""
    old = rng.choice([tensor.dtype for graph in graphs for tensor in graph.inputs] or _DTYPES)
    new = rng.choice((*_DTYPES, STRING))

    def converted(tensor: Tensor) -> Tensor:
        if tensor.dtype != old:
            return tensor
        quantization = Quantization.of(rng.uniform(0.01, 0.1)) if new in dtypes.QUANTIZED else None
        return replace(_cast(tensor, new), quantization=quantization)

    graphs[:] = [_substitute(graph, converted) for graph in graphs]


def _append(graphs: list[Graph], rng: random.Random) -> None:
    """An output becomes the first input of a one-node model: the first of a few that takes it."""
    main = graphs[0]
    for end in rng.choices(main.outputs, k=10) if main.outputs else ():
        if tails := _one_node_graphs(end.dtype):
            tail = rng.choice(tails)
            tail = _substitute(tail, partial(_joined, tail.inputs[0], end))
            outputs = (*(y for y in main.outputs if y is not end), *tail.outputs)
            graphs[0] = Graph(main.nodes + tail.nodes, main.inputs + tail.inputs[1:], outputs, main.tensors)
            if not _is_refused(Module(tuple(graphs))):
                return


def _is_refused(module: Module) -> bool:
    """Any other error is left for the check to meet, which keeps the file."""
    try:
        specialize(module)
    except Exception as error:
        return isinstance(error, ValueError)
    return False


def _joined(first: Tensor, end: Tensor, tensor: Tensor) -> Tensor:
    """Other tensors that are like the first input stay so."""
    shape = end.shape if tensor.shape == first.shape and not tensor.constant else tensor.shape
    same = scale_of(tensor) == scale_of(first)
    quantization = end.quantization if same and tensor.dtype == end.dtype else tensor.quantization
    return end if tensor is first else replace(tensor, shape=shape, quantization=quantization)


@cache
def _one_node_graphs(dtype: np.dtype) -> list[Graph]:
    graphs = (read(file).main for file in seeds.one_node_models().values())
    return [graph for graph in graphs if graph.inputs and graph.inputs[0].dtype == dtype]


def _expose(graphs: list[Graph], rng: random.Random) -> None:
    """A constant becomes an input, or an inner tensor an output."""
    main = graphs[0]
    for old in rng.sample(main.tensors, min(len(main.tensors), 1)):
        if old.constant:
            graphs[0] = _swap(main, old, replace(old, data=None))
        else:
            graphs[0] = replace(main, outputs=(*main.outputs, old))


def _open_axis(graphs: list[Graph], rng: random.Random) -> None:
    """The inputs' axes of one size may then have any."""
    main = graphs[0]
    chosen = rng.choice([size for tensor in main.inputs for size in tensor.shape] or [1])

    def opened(x: Tensor) -> Tensor:
        return (
            replace(x, signature=tuple(-1 if size == chosen else size for size in x.shape)) if x in main.inputs else x
        )

    graphs[0] = _substitute(main, opened)


def _nest(graphs: list[Graph], rng: random.Random) -> None:
    """The main graph becomes a composite's decomposition, both branches of an IF, or the body of a loop."""
    inner, index, main = graphs[0], len(graphs), Builder()
    inputs = [main.input(x.shape, x.dtype, x.quantization) for x in inner.inputs]
    condition, flag = Builder(), Tensor("", np.dtype(bool), ())
    match rng.randrange(3):
        case 0:
            op = Composite("example.inner", index)
        case 1:
            op, inputs = ops.If(index, index), [main.input((), bool), *inputs]
        case _:  # which runs at most once, as its body gives false
            for x in (flag, *inner.inputs):
                condition.input(x.shape, x.dtype, x.quantization)
            outputs = Builder().constant(np.False_), *inner.outputs, *inner.inputs[len(inner.outputs) :]
            inner = replace(inner, inputs=(flag, *inner.inputs), outputs=outputs)
            op, inputs = ops.While(index + 1, index), [main.input((), bool), *inputs]
    results = main.node(op, inputs, [Tensor("", y.dtype, y.shape, y.quantization) for y in inner.outputs], infer=False)
    test = condition.graph([])
    graphs[:] = main.graph(results), *graphs[1:], inner, replace(test, outputs=test.inputs[:1])


def _substitute(graph: Graph, change: Callable[[Tensor], Tensor]) -> Graph:
    new = {tensor: change(tensor) for tensor in graph.tensors}

    def swap(tensors: tuple) -> tuple:
        return tuple(new.get(tensor, tensor) for tensor in tensors)

    nodes = tuple(
        replace(node, inputs=swap(node.inputs), outputs=swap(node.outputs), intermediates=swap(node.intermediates))
        for node in graph.nodes
    )
    return Graph(nodes, swap(graph.inputs), swap(graph.outputs), swap(graph.tensors))


def _swap(graph: Graph, old: Tensor, new: Tensor) -> Graph:
    """A constant that has lost its data becomes an input, and so a value that is known only at run time."""
    graph = _substitute(graph, lambda tensor: new if tensor is old else tensor)
    return replace(graph, inputs=graph.inputs + (new,) * (old.constant and not new.constant))


def _change_tensor(graph: Graph, rng: random.Random) -> Graph:
    old = rng.choice(graph.tensors)
    return _swap(graph, old, rng.choice((_reshape, _reshape, _retype, _requantize, _refill))(old, rng))


def _reshape(tensor: Tensor, rng: random.Random) -> Tensor:
    shape, axis = list(tensor.shape), rng.randint(0, len(tensor.shape))
    size = rng.randrange(10) if tensor.constant or rng.random() < 0.7 else rng.choice(_INTEGERS)
    shape[axis : axis + rng.choice((0, 1, 1, 1))] = [size] * rng.choice((0, 1, 1, 1, 1))
    data = np.resize(tensor.value, shape) if tensor.constant else None
    return replace(tensor, shape=tuple(shape), data=data, signature=None)


def _retype(tensor: Tensor, rng: random.Random) -> Tensor:
    if rng.random() < 0.2:
        return replace(_cast(tensor, rng.choice(dtypes.BYTES)), bits=rng.choice((2, 4)))
    return _cast(tensor, rng.choice((*_DTYPES, STRING)))


def _cast(tensor: Tensor, dtype: np.dtype) -> Tensor:
    tensor = replace(tensor, bits=None)
    if tensor.constant and STRING in (dtype, tensor.dtype):
        return replace(tensor, dtype=dtype, data=np.full(tensor.shape, b"a b" if dtype == STRING else 1, dtype))
    with np.errstate(all="ignore"):
        return replace(tensor, dtype=dtype, data=tensor.value.real.astype(dtype) if tensor.constant else None)


def _requantize(tensor: Tensor, rng: random.Random) -> Tensor:
    axis = rng.randrange(len(tensor.shape) + 1)
    count = min(tensor.shape[axis], 64) if axis < len(tensor.shape) and rng.random() < 0.3 else 1
    quantization = Quantization.of([rng.choice(_REALS)] * count, rng.choice((0, 0, -128, 127, 3, 255, 2**20)), axis)
    return replace(tensor, quantization=quantization if rng.random() < 0.9 else None)


def _refill(tensor: Tensor, rng: random.Random) -> Tensor:
    if not tensor.constant:
        return replace(tensor, variable=not tensor.variable)
    if not tensor.size or tensor.dtype == STRING or rng.random() < 0.25:
        return replace(tensor, data=None)
    data = tensor.value.copy()
    if data.dtype in dtypes.INDICES and rng.random() < 0.25:
        data = data.astype(np.int64)
        data.flat[rng.randrange(data.size)] = rng.choice(_LONG_INTEGERS)
        return replace(tensor, dtype=data.dtype, data=data)
    with np.errstate(all="ignore"):
        data.flat[rng.randrange(data.size)] = np.array(
            rng.choice(_REALS if data.dtype.kind == "f" else _INTEGERS)
        ).astype(data.dtype)
    return replace(tensor, data=data)


def _change_node(graph: Graph, rng: random.Random) -> Graph:
    nodes, place = list(graph.nodes), rng.randrange(len(graph.nodes))
    node = nodes[place]
    match rng.randrange(8):
        case 0:
            nodes.insert(rng.randrange(len(nodes)), nodes.pop(place))
        case 1:
            nodes[place] = replace(node, op=rng.choice(list(ops.OPERATORS.values()))())
        case 2:
            nodes[place] = replace(node, inputs=_rewire(node.inputs, (*graph.tensors, None), rng))
        case 3:
            nodes[place] = replace(node, outputs=_rewire(node.outputs, graph.tensors, rng))
        case 4:
            return replace(graph, outputs=_rewire(graph.outputs, graph.tensors, rng))
        case _:
            nodes[place] = _change_option(node, rng)
    return replace(graph, nodes=tuple(nodes))


def _rewire(tensors: tuple, candidates: tuple, rng: random.Random) -> tuple:
    """Replace, insert or remove one."""
    place, removed, added = rng.randint(0, len(tensors)), *rng.choice(((1, 1), (1, 1), (0, 1), (1, 0)))
    return (*tensors[:place], *[rng.choice(candidates)] * added, *tensors[place + removed :])


def _change_option(node: Node, rng: random.Random) -> Node:
    fields = dataclasses.fields(node.op)
    if not fields:
        return node
    name = rng.choice(fields).name
    match value := getattr(node.op, name):
        case Enum():
            value = rng.choice(list(type(value)))
        case bool():
            value = not value
        case int():
            value = rng.choice(_INTEGERS)
        case float():
            value = rng.choice(_REALS)
        case np.dtype():
            value = rng.choice(_DTYPES)
        case tuple():
            value = _rewire(value, _INTEGERS, rng)
    return replace(node, op=replace(node.op, **{name: value}))
