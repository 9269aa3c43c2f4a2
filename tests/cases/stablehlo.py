"""StableHLO's operators. Those that call other graphs are modules, not cases."""

from functools import cache

import numpy as np

from litejit import format, ops
from litejit.graph import Module, Tensor
from litejit.ops.stablehlo import elementwise
from litejit.ops.stablehlo.calls import Case, Composite
from litejit.ops.stablehlo.combining import Combiner
from litejit.ops.stablehlo.indexing import Gather, Scatter
from litejit.ops.stablehlo.padding import Dilate, Pad
from litejit.ops.stablehlo.random import Algorithm, RngBitGenerator
from litejit.ops.stablehlo.windows import ReduceWindow, StablehloReduceWindow
from tests.cases.case import Maker

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
ORDERED = (*INTEGERS, "float16", "float32", "float64", "bool")
WINDOW_TYPES = ("int8", "int16", "int32", "int64", "uint8", "float32", "float64")

# Each operator, and the types in which LiteRT has it.
PAIRWISE = {
    "add": (elementwise.Add(), ORDERED),
    "multiply": (elementwise.Multiply(), ORDERED),
    "maximum": (elementwise.Maximum(), ORDERED),
    "minimum": (elementwise.Minimum(), ORDERED),
    "and": (elementwise.And(), (*INTEGERS, "bool")),
}
PADS = {
    "edges": ((1, 0, 2), (0, 0, 3), (0, 0, 0)),
    "between": ((0, 1, 0), (2, 0, 0), (1, 0, 3)),
    "crops": ((-1, -3, 2), (0, -1, -4), (0, 1, 2)),
    "crops all of the input": ((0, -7, 0), (0, 9, 0), (0, 0, 0)),
}
# Of an operand [4, 5, 6]: the shape of the indices, and the options.
GATHERS = {
    "rows": ((7, 1), Gather((1, 2), (0,), (0,), 1, (1, 5, 6))),
    "elements": ((2, 3, 3), Gather((), (0, 1, 2), (2, 0, 1), 2, (1, 1, 1))),
    "windows among the batch axes": ((2, 2, 3), Gather((0, 2), (0,), (1, 0), 1, (1, 2, 3))),
    "one window": ((3,), Gather((0, 1, 2), (), (0, 1, 2), 0, (2, 5, 3))),
}
# Of an operand [4, 5, 6]: the shapes of the indices and of the updates, and the options.
SCATTERS = {
    "rows": ((9, 1), (9, 5, 6), Scatter(False, (1, 2), (0,), (0,), 1, False, 1)),
    "elements": ((3, 40), (40,), Scatter(False, (), (0, 1, 2), (2, 0, 1), 0, False, 1)),
    "windows among the batch axes": ((2, 2, 3), (2, 2, 3, 3), Scatter(False, (0, 2), (0,), (1, 0), 1, False, 1)),
}
# Of an operand [2, 7, 8, 3].
WINDOWS = {
    "pool": StablehloReduceWindow((1, 2, 3, 1), (1, 2, 1, 1), body_subgraph_index=1),
    "padded pool": StablehloReduceWindow((1, 3, 3, 1), (1, 2, 2, 1), (), (), (0, 0, 1, 1, 0, 1, 0, 0), 1),
    "dilated and cropped": StablehloReduceWindow(
        (2, 2, 3, 1), (1, 3, 1, 2), (1, 2, 1, 3), (1, 3, 2, 1), (1, 0, -1, 2, 0, -1, 0, 1), 1
    ),
}


def stored(maker, shape, dtype, span=None):
    """An input with no scale. Integers cover their range by default, so that results wrap."""
    if dtype in INTEGERS:
        values = maker.random.integers(*span or (np.iinfo(dtype).min, np.iinfo(dtype).max), shape, dtype)
    else:
        values = maker.values(shape, dtype)
    maker.arrays.append(np.asarray(values))
    return maker.builder.input(shape, dtype)


def pairwise(maker, op, dtype, span=None):
    a = stored(maker, (3, 2, 7), dtype)
    return maker.node(op, [a, stored(maker, a.shape, dtype, span)], a)


def filled(maker, op, dtype, *parameters):
    x = stored(maker, (3, 5, 4), dtype)
    return maker.node(op, [x, *parameters, np.ones((), dtype)], x)


def gather(maker, dtype, index_type, shape, op):
    x = stored(maker, (4, 5, 6), dtype)
    return maker.node(op, [x, stored(maker, shape, index_type, (-2, 8))], x)


def reduce_window(maker, dtype, combiner):
    x = stored(maker, (4, 9, 7), dtype)
    initial = np.array(combiner != Combiner.ANY, dtype)
    return maker.node(ReduceWindow(combiner), [x, initial, *np.int64([[1, 2, 2], [2, 3, 1], [1, 1, 3]])], x)


def random_bits(maker, algorithm, words, dtype):
    state = stored(maker, (words,), "uint64")
    maker.arrays[-1][1] |= np.uint64(2**32 - 2)  # the counter carries into its upper word
    return maker.builder.node(RngBitGenerator(algorithm), [state], [state, Tensor("", np.dtype(dtype), (3, 7))])


def recipes():
    for name, (op, types) in PAIRWISE.items():
        for dtype in types:
            yield f"stablehlo_{name}/{dtype}/plain", pairwise, op, dtype
    for dtype in "int8", "int16", "int32":
        yield f"stablehlo_shift_left/{dtype}/plain", pairwise, elementwise.ShiftLeft(), dtype, (0, 8)
    for dtype in "float32", "int8", "int64", "bool", "complex64":
        for name, options in PADS.items():
            yield f"stablehlo_pad/{dtype}/{name}", filled, Pad(*options), dtype
        yield f"dilate/{dtype}/plain", filled, Dilate(), dtype, np.int32([2, 1, 3])
    for dtype, index_type in ("float32", "int32"), ("uint8", "int64"), ("float16", "int32"), ("int64", "int32"):
        for name, arguments in GATHERS.items():
            yield f"stablehlo_gather/{dtype}/{name}", gather, dtype, index_type, *arguments
    for combiner in Combiner:
        for dtype in ("bool", "int32") if combiner in (Combiner.ALL, Combiner.ANY) else WINDOW_TYPES:
            yield f"reduce_window/{dtype}/{combiner.name}", reduce_window, dtype, combiner
    for algorithm, words in (Algorithm.DEFAULT, 2), (Algorithm.PHILOX, 3), (Algorithm.THREEFRY, 2):
        for dtype in "int32", "uint32", "int64", "uint64":
            yield f"stablehlo_rng/{dtype}/{algorithm.name}", random_bits, algorithm, words, dtype


def combining(op, dtype):
    """The graph that combines two values by `op`, or takes the second."""
    builder = format.Builder()
    old, new = builder.input((), dtype), builder.input((), dtype)
    return builder.graph(builder.apply(op, old, new) if op else new)


def scatter(maker, dtype, combine, indices, updates, op):
    x = stored(maker, (4, 5, 6), dtype)
    inputs = [x, stored(maker, indices, "int32", (-1, 6)), stored(maker, updates, dtype)]
    return maker.node(op, inputs, x), combining(combine, dtype)


def windows(maker, dtype, combine, initial, op):
    x = stored(maker, (2, 7, 8, 3), dtype)
    return maker.node(op, [x, np.array(initial, dtype)], x), combining(combine, dtype)


def applying(op):
    builder = format.Builder()
    return builder.graph(builder.apply(op, builder.input((2, 3))))


def case(maker, count, index):
    inputs = [maker.feed(np.array(index, np.int32)), maker.input((2, 3), "float32")]
    branches = map(applying, [ops.Neg(), ops.Abs(), ops.Square(), ops.Sin(), ops.Exp()][:count])
    y = maker.builder.apply(Case(tuple(range(count, 0, -1))), *inputs, dtype=np.float32, shape=(2, 3))
    return [y], *branches


def composite(maker):
    op = Composite("example.negate", 1, b"\0\0\1\0\0\x24\1")
    return [maker.builder.apply(op, maker.input((2, 3), "float32"), shape=(2, 3))], applying(ops.Neg())


def _module_recipes():
    combiners = {"replace": None} | {name: op for name, (op, _) in PAIRWISE.items() if name != "and"}
    for name, op in combiners.items():
        for layout, arguments in SCATTERS.items():
            yield f"scatter/float32/{name}, {layout}", scatter, "float32", op, *arguments
    for dtype in ORDERED:
        yield f"scatter/{dtype}/sums", scatter, dtype, elementwise.Add(), *SCATTERS["rows"]
    for name, op in WINDOWS.items():
        yield f"windows/float32/maximum, {name}", windows, "float32", elementwise.Maximum(), -np.inf, op
        yield f"windows/float32/maximum from 1, {name}", windows, "float32", ops.Maximum(), 1, op
        yield f"windows/int32/sum from 3, {name}", windows, "int32", elementwise.Add(), 3, op
        yield f"windows/bool/any, {name}", windows, "bool", ops.LogicalOr(), False, op
    for count in 1, 2, 5:
        for index in range(-1, count + 1):
            yield f"case/float32/{index} of {count}", case, count, index
    yield "composite/float32/plain", composite


@cache
def modules():
    """By name, a file and its inputs."""
    made = {}
    for seed, (name, recipe, *arguments) in enumerate(_module_recipes()):
        maker = Maker(seed)
        outputs, *others = recipe(maker, *arguments)
        made[name] = format.write(Module((maker.builder.graph(outputs), *others))), maker.arrays
    return made


def seeds():
    for name in (
        *("scatter/float32/add, windows among the batch axes", "scatter/float32/replace, elements"),
        *("windows/float32/maximum, padded pool", "windows/int32/sum from 3, dilated and cropped"),
        *("case/float32/2 of 5", "composite/float32/plain"),
    ):
        yield name.replace("/", "_"), modules()[name][0]
