"""Finds the types in which the installed LiteRT runs an operator, by giving one of its cases every other type.

Many of LiteRT's kernels check no types, and take any bytes for the type that they expect. So a form counts as one that
LiteRT runs only if, on small whole numbers, it gives what the case's own type gives.
"""

import warnings
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from litejit import format, ops
from litejit.graph import STRING, Graph, Node, Quantization, Tensor, initial_value
from litejit.ops.base import with_shapes
from litejit.ops.dtypes import BOOL, FLOAT32, INDICES, INT8, INT16, INT32, INT64, QUANTIZED, VALUES
from tests import oracle
from tests.cases import CASES

SCALE = 1 / 16
CONVERSIONS = {op.name: op for op in (ops.Cast(), ops.Quantize(), ops.Dequantize())}  # tried from any type to any
# Their kernels read and write floats whatever the type, or hash the bytes, so other types tell nothing.
UNCHECKED = {"FAKE_QUANT", "LSH_PROJECTION", "MATRIX_DIAG", "MATRIX_SET_DIAG"}
LITERT = oracle.Child()  # not the one that other tests use, since a kernel may write outside its tensors here


@cache
def _plain_cases():
    """By operator, the smallest case without scales, strings or empty tensors; a float one if there is any."""
    found = {}
    for case in CASES.values():
        node, tensors = case.graph.nodes[0], case.graph.tensors
        if all(tensor.size and not tensor.quantization and tensor.dtype != STRING for tensor in tensors):
            dtype = _data_type(node)
            rank = dtype != FLOAT32, dtype != INT32, node.output.size == 1, sum(tensor.size for tensor in tensors)
            found.setdefault(node.op.name, []).append((rank, case.name))
    return {name: CASES[min(ranked)[1]] for name, ranked in found.items()}


def operators():
    return sorted(_plain_cases().keys() - UNCHECKED | CONVERSIONS.keys())


def _data_type(node):
    return (node.optional(node.op.data_input) or node.output).dtype


def _encode(real, tensor):
    if tensor.dtype == STRING:
        return np.array([b"%d" % value if value else b"" for value in real.flat], STRING).reshape(real.shape)
    return ops.quantize(real, tensor) if tensor.quantization else real.astype(tensor.dtype)


def _decode(stored, tensor):
    if tensor.dtype == STRING:
        return np.array([int(text) if text.isdigit() else 0 for text in stored.flat]).reshape(stored.shape)
    return ops.dequantize(stored, tensor) if tensor.quantization else stored.astype(complex)


def _retyped(case, old, new, values, scales):
    """The case's graph and inputs, with each tensor of the type `old` changed. `scales` are for inputs and outputs."""
    (node,) = case.graph.nodes
    given = dict(zip(case.graph.inputs, case.inputs, strict=True))
    tensors = {None: None}
    for tensor in case.graph.tensors:
        tensors[tensor] = tensor
        if tensor.dtype == old:
            tensors[tensor] = changed = replace(tensor, dtype=new, quantization=scales[tensor in node.outputs])
            if tensor.constant:
                tensors[tensor] = replace(changed, data=_encode(values(tensor.data), changed))
            elif tensor in given:
                given[tensor] = _encode(values(given[tensor]), changed)

    def swap(group):
        return tuple(tensors[tensor] for tensor in group)

    options = {name: new for name, value in vars(node.op).items() if isinstance(value, np.dtype) and value == old}
    node = replace(node, op=replace(node.op, **options), inputs=swap(node.inputs), outputs=swap(node.outputs))
    return Graph((node,), swap(case.graph.inputs), swap(case.graph.outputs)), list(given.values())


def _output_scales(op, dtype):
    """A free choice, or else the ranges on which TFLite insists for the logistic function, tanh and their kin."""
    low, high = ops.dtypes.limits(dtype)
    if dtype == INT16 or op.output_range is None:
        return Quantization.of(SCALE if op.output_range is None else 2**-15)
    scale = (op.output_range[1] - op.output_range[0]) / 256
    return Quantization.of(scale, min(low - round(op.output_range[0] / scale), high))


def _conversions(op):
    real, types = np.float32([[0, 1], [1, 1]]), [dtype for dtype in VALUES if dtype != STRING]
    for pair in product(types, repeat=2):
        scaled = [dtype in (*QUANTIZED, INT32) and not isinstance(op, ops.Cast) for dtype in pair]
        if isinstance(op, ops.Cast) or scaled[1] == isinstance(op, ops.Quantize):
            x, y = (
                Tensor("", dtype, real.shape, Quantization.of(SCALE) if has else None)
                for dtype, has in zip(pair, scaled, strict=True)
            )
            yield f"{x.dtype} to {y.dtype}", Graph((Node(op, (x,), (y,)),), (x,), (y,)), [_encode(real, x)], [real]


def _retypings(name):
    """For each other type of the data, and of the indices: a label, the graph, its inputs and the real outputs."""
    case = _plain_cases()[name]
    node, plain = case.graph.nodes[0], (None, None)
    data = _data_type(node)

    def expected(values):
        return _run(*_retyped(case, data, data, values, plain))

    def small(low, high):
        return lambda x: np.random.default_rng(x.size).integers(low, high, x.shape, endpoint=True)

    if data not in INDICES or not node.op.parameters:  # otherwise it is also the type of the axes or the like
        for values, types in (small(1, 3), [dtype for dtype in VALUES if dtype != BOOL]), (small(0, 1), [BOOL]):
            try:
                wanted = expected(values)
            except ValueError:  # a division by zero, say
                continue
            for new in types:
                yield str(new), *_retyped(case, data, new, values, plain), wanted
                if new in QUANTIZED:
                    scales = Quantization.of(SCALE), _output_scales(node.op, new)
                    yield f"quantized {new}", *_retyped(case, data, new, values, scales), wanted
    for old in {tensor.dtype for tensor in case.graph.tensors if tensor.dtype != data} & set(INDICES):
        wanted = expected(np.asarray)
        for new in INT8, INT16, INT32, INT64:
            yield f"{new} indices", *_retyped(case, old, new, np.asarray, plain), wanted


def _means(outputs, graph, wanted):
    """Whether these outputs have the graph's types, and stand for the wanted values."""
    for stored, tensor, real in zip(outputs, graph.outputs, wanted, strict=True):
        if (stored.dtype, stored.shape) != (tensor.dtype, real.shape):
            return False
        if tensor.quantization or tensor.dtype == BOOL:
            real = _decode(_encode(real, tensor), tensor)  # it may saturate
        step = 2 * tensor.quant.scale if tensor.quantization else 0
        if not np.allclose(_decode(stored, tensor), real, 0.02, step, equal_nan=True):
            return False
    return True


def forms(name):
    return _conversions(CONVERSIONS[name]) if name in CONVERSIONS else _retypings(name)


def _run(graph, inputs):
    (node,), given = graph.nodes, dict(zip(graph.inputs, inputs, strict=True))
    node = with_shapes(node, node.op.infer(node))
    return ops.evaluate(node, [x and given.get(x, initial_value(x) if x.variable else x.data) for x in node.inputs])


def _fault(graph, inputs, wanted):
    try:
        return None if _means(_run(graph, inputs), graph, wanted) else "its result differs"
    except ValueError as error:
        return str(error)


def _litert_runs(graph, inputs, wanted):
    try:
        return _means(*LITERT.ask(*oracle.PLAIN, format.write(graph), [inputs]), graph, wanted)
    except (oracle.Refused, oracle.Died):
        return False


def gaps(name):
    """The forms of an operator that LiteRT runs rightly and litejit does not, each with what litejit did instead."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # casts drop imaginary parts
        return {label: fault for label, *form in forms(name) if (fault := _fault(*form)) and _litert_runs(*form)}
