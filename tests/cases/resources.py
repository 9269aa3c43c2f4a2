"""The random operators, and modules with hash tables."""

import numpy as np

from litejit import format, ops
from litejit.graph import RESOURCE, STRING, Module, Tensor

WORDS = np.array([b"pear", b"", b"apple", b"fig", b"apple", b"\xff\x00"], STRING)
NUMBERS = np.int64([5, -(2**40), 0, 7, 9, 5])
SEEDS = {"small seeds": (1234, 5678), "wide seeds": (-(2**40) - 3, 2**62 + 1), "one seed": (0, 1)}


def draw(maker, op, shape):
    return maker.node(op, [np.int32(shape)], maker.output("float32"))


def classes(maker, op, dtype):
    logits = maker.values((3, 6), "float32")
    logits[1, ::2] = -np.inf, np.nan, np.inf
    return maker.node(op, [maker.feed(logits), np.int32(9)], maker.output(dtype))


def handle(builder, keys, values, number=3):
    op = ops.Hashtable(number, keys.dtype, values.dtype)
    return builder.node(op, [], [Tensor("", RESOURCE, ())])[0]


def table_model(keys, values, shape=(2, 3)):
    """CALL_ONCE fills a table, and then tries to again. The main graph looks its input up, and gives the size too."""
    main, setup = format.Builder(), format.Builder()
    for order in slice(None), slice(None, None, -1):
        setup.node(ops.HashtableImport(), [handle(setup, keys, values), keys[order], values], [])
    main.node(ops.CallOnce(init_subgraph_index=1), [], [])
    table, default = handle(main, keys, values), np.array(b"?" if values.dtype == STRING else -1, values.dtype)
    found = main.apply(ops.HashtableFind(), table, main.input(shape, keys.dtype), default, dtype=values.dtype)
    size = main.apply(ops.HashtableSize(), table, dtype="int64")
    return format.write(Module((main.graph([found, size]), setup.graph([]))))


def recipes():
    for name, seeds in SEEDS.items():
        yield f"random_uniform/float32/{name}", draw, ops.RandomUniform(*seeds), (3, 7)
        yield f"random_standard_normal/float32/{name}", draw, ops.RandomStandardNormal(*seeds), (2, 3, 3)
    for dtype in "int32", "int64":
        yield f"multinomial/float32/to {dtype}", classes, ops.Multinomial(7, 8), dtype


def seeds():
    yield "table_of_words", table_model(WORDS, NUMBERS)
    yield "table_of_numbers", table_model(NUMBERS, WORDS)
