"""Whether the results of a whole model are right. Its content decides the oracle and the tolerance."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit import format, ops
from litejit.cli.checking.nodes import Subject
from litejit.cli.checking.tflite_bugs import known_bug
from litejit.graph import Node, Quantization, Tensor
from litejit.ops.tolerances import DRIFTED, DYNAMIC_RANGE, FLOAT
from litejit.ops.weighted import Product
from litejit.runtime.options import Options
from tests import oracle

NEAR_TIES = 0.02  # the tolerance where a pool gives the place of its largest value, which a last bit can move

_HIDING = ops.Softmax, ops.Logistic, ops.ArgMax, ops.DetectionPostProcess  # small errors, as a model's last step


class Expected(NamedTuple):
    judge: oracle.Oracle
    answers: list  # for each call, the outputs as a list or by name
    allowance: float  # what any output may be off by, even one of integers
    spreads: dict = {}  # by call and output, how far the judge itself moves when the inputs change in their last bits

    def worst(self, found):
        """The error, the limit and the name of the output that is furthest off, those past their limit first."""
        errors = [
            (error, max(self.allowance, FLOAT * is_float, 2 * self.spreads.get(place, 0)), place[1])
            for place, error, is_float in _errors(found, self.answers)
        ]
        return max(errors, key=lambda row: (row[0] > row[1], row[0]), default=(0, 0, ""))


def telling_tensors(graph):
    """The indices of the outputs, then of the logits and scores in which an error shows better."""
    last = []
    for tensor in graph.outputs:
        while (node := graph.producers.get(tensor)) and isinstance(
            node.op, ops.Reshaping | ops.Quantize | ops.Dequantize
        ):
            tensor = node.input()
        last += node.operands if node and isinstance(node.op, _HIDING) else []
    scores = [node.input() for node in graph.nodes if isinstance(node.op, ops.Softmax | ops.TopkV2)]
    inner = [tensor for tensor in dict.fromkeys(last + scores) if tensor not in graph.outputs and not tensor.constant]
    return [tensor.index for tensor in (*graph.outputs, *inner)]


def expect(model, calls):
    module = format.read(model)
    nodes = [node for graph in module.graphs for node in graph.nodes]
    mended = {node: new for node in nodes if (new := _mended(node))}
    if mended:
        graphs = (replace(g, nodes=tuple(new for n in g.nodes for new in mended.get(n, [n]))) for g in module.graphs)
        model = format.write(replace(module, graphs=tuple(graphs)))
    if any(map(_is_dynamic_range, nodes)):
        return _expect_in_dynamic_range(model, calls)
    try:
        judge, answers = oracle.consult(model, calls)
    except (oracle.Refused, oracle.Died):
        judge, answers = oracle.DEFAULT, oracle.ask(oracle.DEFAULT, model, calls)
    allowances = [
        DRIFTED * (judge.package != "tflite_runtime" and bool(oracle.drift(model))),
        NEAR_TIES * any(node.op.name == "MaxPoolingWithArgmax2D" for node in nodes),
        FLOAT * any(isinstance(node.op, ops.BatchMatmul) for node in mended),
    ]
    return Expected(judge, answers, max(allowances))


def judge_nodes(model, run, inputs):
    """Give TFLite's nodes litejit's operands. Returns the outputs, the first fault, and TFLite's bugs that were met.

    `run(model, calls)` gives litejit's answers.
    """
    main = Subject(format.read(model), 0, inputs, Options())
    tensors = [*dict.fromkeys([*main.tensors, *main.graph.outputs])]
    (arrays,) = run(oracle.with_outputs(model, [y.index for y in tensors]), [inputs])
    values = dict(zip(tensors, arrays, strict=True))
    found = {y: values[y] for y in main.tensors}
    module, operands = main.rewired(main.tensors, found)
    expected, bugs = expect(format.write(module), [operands]), set()
    for node, mismatch in main.mismatches(found, dict(zip(found, expected.answers[0], strict=True))):
        if not (bug := known_bug(expected.judge.package, node, main.inputs | found, mismatch)):
            return [], f"at {node}, {mismatch}", bugs
        bugs.add(bug)
    return [values[y] for y in main.graph.outputs], "", bugs


def _is_dynamic_range(node):
    given = list(filter(None, node.inputs))
    has_floats = any(x.dtype == np.float32 and not x.constant for x in given)
    return has_floats and any(x.dtype.itemsize == 1 and x.quantization for x in given)


def _expect_in_dynamic_range(model, calls):
    """In a deep model, each value that tips over a rounding boundary tips more. LiteRT shows how far that goes."""
    random = np.random.default_rng(0)

    def nudged(value):
        if isinstance(value, np.ndarray | np.generic):
            return (
                np.asarray(value + value * np.float32(random.normal(0, 1e-6, value.shape)))
                if value.dtype == "float32"
                else value
            )
        return (
            {key: nudged(item) for key, item in value.items()} if isinstance(value, dict) else list(map(nudged, value))
        )

    answers, others = (oracle.ask(oracle.DEFAULT, model, each) for each in (calls, nudged(calls)))
    spreads = {place: error for place, error, _ in _errors(others, answers) if error < np.inf}
    return Expected(oracle.DEFAULT, answers, DYNAMIC_RANGE, spreads)


def _mended(node):
    """If the oracles get a node wrong, others that mean the same and that they get right."""
    weights = node.optional(1)
    if not (isinstance(node.op, Product) and weights and weights.quantization and not weights.quant.blocks):
        return None
    y, quant = node.output, weights.quant
    if isinstance(node.op, ops.DepthwiseConv2D) and node.op.hybrid(node) and not quant.per_channel:
        # LiteRT reads a scale for each channel, even where there is one for all.
        weights = replace(weights, quantization=Quantization.of(quant.scales.repeat(weights.shape[3]), axis=3))
        return [replace(node, inputs=(node.input(), weights, *node.inputs[2:]))] if weights.constant else None
    if not quant.per_channel or node.op.hybrid(node):
        return None
    if isinstance(node.op, ops.BatchMatmul):  # LiteRT gives zeros
        *operands, real = (Tensor(x.name, np.dtype(np.float32), x.shape) for x in (*node.inputs, y))
        return [
            *(Node(ops.Dequantize(), (x,), (floats,)) for x, floats in zip(node.inputs, operands, strict=True)),
            Node(node.op, tuple(operands), (real,)),
            Node(ops.Quantize(), (real,), (y,)),
        ]
    if isinstance(node.op, ops.FullyConnected) and len(y.shape) > 2:  # 2.14 is right only for a matrix
        rows = replace(y, shape=(y.size // y.shape[-1], y.shape[-1]), signature=None)
        shape = Tensor("", np.dtype(np.int32), (len(y.shape),), data=np.int32([-1, *y.shape[1:]]))
        flat = replace(node, op=replace(node.op, keep_num_dims=False), outputs=(rows,))
        return [flat, Node(ops.Reshape(), (rows, shape), (y,))]
    return None


def _errors(found, answers):
    for call, (ours, theirs) in enumerate(zip(map(_by_name, found), map(_by_name, answers), strict=True)):
        for name, wanted in theirs.items():
            yield (call, name), _error(ours[name], wanted), wanted.dtype.kind in "fcV"


def _by_name(answer):
    return answer if isinstance(answer, dict) else dict(enumerate(answer))


def _error(found, wanted):
    """As a share of the largest finite value; infinite if the two cannot be compared."""
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return np.inf
    if wanted.dtype.kind in "SO" or np.array_equal(found, wanted):
        return 0 if np.array_equal(found, wanted) else np.inf
    found, wanted = found.astype(np.complex128), wanted.astype(np.complex128)
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
        return np.inf
    error, largest = (np.abs(values).max(initial=0) for values in (found[finite] - wanted[finite], wanted[finite]))
    return float(error and (error / largest if largest else np.inf))
