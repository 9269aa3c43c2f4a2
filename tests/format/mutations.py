"""Damaging models, and the check that litejit takes the damage well. The fuzzer and the quick test share these."""

import dataclasses
import random
import struct
import traceback
from dataclasses import replace
from enum import Enum
from pathlib import Path
from unittest import mock

import numpy as np

import litejit
from litejit import ops
from litejit.format import read, write
from litejit.graph import STRING, Graph, Module, Node, Quantization, Tensor
from litejit.media import labels
from litejit.ops import control, dtypes
from litejit.passes.specialize import specialize

_INTEGERS = (-(2**31), -65, -2, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 16, 17, 64, 255, 256, 65536, 2**30, 2**31 - 1)
_REALS = (0.0, -1.0, 1e-45, 1e-30, 1e-12, 1e-6, 1 / 256, 0.5, 1.0, 300.0, 1e12, 3e38, float("inf"), float("nan"))
_DTYPES = (*dtypes.NUMBERS * 3, *dtypes.FIXED_SIZE)  # the usual ones come up most often

# A valid model may be as large as the limits allow, and slow for that reason alone. Past this size it is only loaded.
_RUN_BYTES = 2**18


@mock.patch.object(control, "MAX_ITERATIONS", 1000)  # a damaged loop may never end
def exercise(content: bytes) -> bool:
    """Whether the model loads and runs. Any exception but litejit's own refusals is a fault, and gets out."""
    try:
        module = read(content)
        labels.packed(module)
        graph = specialize(module)
        tensors = [*graph.inputs, *(tensor for node in graph.nodes for tensor in (*node.operands, *node.outputs))]
        model = litejit.load(content, cache=False)
        if any(tensor.nbytes > _RUN_BYTES for tensor in tensors):
            return False
        rng = np.random.default_rng(0)
        model.run([_small_values(tensor, rng) for tensor in graph.inputs])
    except (ValueError, RuntimeError) as error:
        if not _deliberate(error):
            raise
        return False
    return True


def _small_values(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    if tensor.dtype == STRING:
        return np.array(rng.choice(np.array([b"", b"a", b"b a c d"], STRING), tensor.shape), STRING)
    return rng.integers(-1, 4, tensor.shape).astype(tensor.dtype)


def _deliberate(error: Exception) -> bool:
    """NumPy, LLVM and Python raise these types too, but with messages that name no cause in the model."""
    origin = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(origin.filename).is_relative_to(Path(litejit.__file__).parent)
    return ours and origin.line.startswith("raise ") and not isinstance(error, NotImplementedError)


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
    try:
        module = read(content)
        graphs = list(module.graphs)
        place = rng.randrange(len(graphs))
        if graphs[place].nodes and graphs[place].tensors:
            graphs[place] = rng.choice((_change_tensor, _change_node))(graphs[place], rng)
        return write(Module(tuple(graphs)))
    except ValueError:
        return mutate_bytes(content, rng)


def _change_tensor(graph: Graph, rng: random.Random) -> Graph:
    old = rng.choice(graph.tensors)
    new = rng.choice((_reshape, _reshape, _retype, _requantize, _refill))(old, rng)

    def swap(tensors: tuple) -> tuple:
        return tuple(new if tensor is old else tensor for tensor in tensors)

    nodes = tuple(
        replace(node, inputs=swap(node.inputs), outputs=swap(node.outputs), intermediates=swap(node.intermediates))
        for node in graph.nodes
    )
    # A constant that has lost its data becomes an input, and so a value that is known only at run time.
    inputs = swap(graph.inputs) + (new,) * (old.constant and not new.constant)
    return Graph(nodes, inputs, swap(graph.outputs), swap(graph.tensors))


def _reshape(tensor: Tensor, rng: random.Random) -> Tensor:
    shape, axis = list(tensor.shape), rng.randint(0, len(tensor.shape))
    size = rng.randrange(10) if tensor.constant or rng.random() < 0.7 else rng.choice(_INTEGERS)
    shape[axis : axis + rng.choice((0, 1, 1, 1))] = [size] * rng.choice((0, 1, 1, 1, 1))
    data = np.resize(tensor.value, shape) if tensor.constant else None
    return replace(tensor, shape=tuple(shape), data=data, signature=None)


def _retype(tensor: Tensor, rng: random.Random) -> Tensor:
    dtype = rng.choice((*_DTYPES, STRING))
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
