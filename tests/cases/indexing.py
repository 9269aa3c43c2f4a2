"""Operators that search, scatter and choose, among them those whose output shapes depend on values."""

from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import STRING, Node, Tensor

UNSORTED = {
    "sum": ops.UnsortedSegmentSum(),
    "prod": ops.UnsortedSegmentProd(),
    "max": ops.UnsortedSegmentMax(),
    "min": ops.UnsortedSegmentMin(),
}
# The most to choose, the overlap that drops a box, the least score, and how the boxes or their scores are special.
SUPPRESSIONS = {
    "few": (5, 0.5, 0.0, ""),
    "fewer than asked for": (90, 0.2, 0.3, ""),
    "none pass": (4, 0.5, 2.0, ""),
    "equal scores": (40, 0.6, 0.0, "ties"),
    "corners in any order": (20, 0.4, 0.1, "flipped"),
    "a box without area": (30, 0.5, 0.0, "flat"),
    "any overlap at all": (9, 0.0, 0.0, ""),
    "an overlap that none reach": (9, 1.5, 0.0, ""),
}


def settled(maker, op, inputs, *dtypes):
    """A node whose outputs are declared with the shapes that the case's own input values give."""
    inputs = [x if isinstance(x, Tensor) else maker.builder.constant(x) for x in inputs]
    values = dict(zip(maker.builder.graph([]).inputs, maker.arrays, strict=True))
    outputs = tuple(Tensor("", np.dtype(dtype), ()) for dtype in dtypes)
    shapes = op.infer(Node(op, tuple(replace(x, data=values.get(x, x.data)) for x in inputs), outputs))
    return maker.builder.node(op, inputs, [replace(y, shape=shape) for y, shape in zip(outputs, shapes, strict=True)])


def where(maker, dtype, shape, share=0.4):
    x = maker.feed(maker.values(shape, dtype) * (maker.random.random(shape) < share))
    return settled(maker, ops.Where(), [x], "int64")


def unique(maker, dtype, index_type):
    x = maker.feed(maker.random.choice(maker.values((9,), dtype), 40))
    return settled(maker, ops.Unique(np.dtype(index_type)), [x], dtype, index_type)


def bucketize(maker, dtype):
    x = maker.feed(np.append(maker.values((33,), dtype), [-2, 0, 3]).astype(dtype).reshape(4, 9))
    return maker.node(ops.Bucketize((-2.0, 0.0, 0.0, 0.75, 3.0)), [x], maker.output("int32"))


def look_up(maker, dtype):
    keys = np.int32([-7, -2, 0, 3, 11])
    rows = np.array([b"a", b"", b"ccc", b"d d", b"e"], STRING) if dtype == "string" else maker.values((5, 2, 3), dtype)
    inputs = [maker.feed(np.int32([3, 4, -7, 12, -8, 11, 3])), keys, rows]
    return settled(maker, ops.HashtableLookup(), inputs, rows.dtype, "uint8")


def scatter(maker, dtype, outer, depth, shape=(3, 4, 5)):
    indices = maker.feed(maker.random.integers(0, shape[:depth], (*outer, depth), "int32"))
    values = maker.input(outer + shape[depth:], dtype)
    return maker.node(ops.ScatterNd(), [indices, values, np.int32(shape)], values)


def densify(maker, dtype, index_type, indices_shape, values_shape, shape):
    indices = maker.feed(maker.random.integers(0, shape if len(shape) > 1 else shape[0], indices_shape, index_type))
    values = maker.input(values_shape, dtype)
    inputs = [indices, np.array(shape, index_type), values, maker.input((), dtype, like=values)]
    return maker.node(ops.SparseToDense(), inputs, values)


def sum_segments(maker, dtype, shape):
    inputs = [maker.input(shape, dtype), maker.feed(np.int32([0, 0, 1, 2, 2, 2, 3]))]
    return settled(maker, ops.SegmentSum(), inputs, dtype)


def unsorted_segments(maker, op, dtype, ids_shape):
    x, ids = maker.input((6, 3, 2), dtype), maker.input(ids_shape, "int32", (-1, 3))
    return maker.node(op, [x, ids, np.int32(5)], x)


def combine(maker, combiner):
    coordinates = np.int32([[0, 0, 0], [0, 0, 3], [0, 2, 1], [1, 1, 0], [1, 1, 1], [1, 1, 2]])
    ids, weights = maker.input((6,), "int32", (0, 7)), maker.input((6,), "float32", (0.5, 2))
    inputs = [ids, coordinates, np.int32([2, 3, 4]), weights, maker.values((8, 2, 5), "float32")]
    return maker.node(ops.EmbeddingLookupSparse(combiner), inputs, weights)


def suppress(maker, sigma, most, max_overlap, min_score, special):
    starts, scores = maker.values((70, 2), "float32", (0, 1)), maker.values((70,), "float32", (0, 1))
    boxes = np.hstack([starts, starts + maker.values((70, 2), "float32", (0.2, 0.6))])
    if special == "ties":
        scores = np.ceil(scores * 4) / 4
    if special == "flipped":
        boxes[::2], boxes[::3] = boxes[::2, [2, 1, 0, 3]], boxes[::3, [0, 3, 2, 1]]
    if special == "flat":
        boxes[np.argsort(scores)[-6]] = 0.5
    inputs = [maker.feed(boxes), maker.feed(scores), np.int32(most), np.float32(max_overlap), np.float32(min_score)]
    if sigma is None:
        return settled(maker, ops.NonMaxSuppressionV4(), inputs, "int32", "int32")
    return settled(maker, ops.NonMaxSuppressionV5(), [*inputs, np.float32(sigma)], "int32", "float32", "int32")


def diagonal(maker, dtype, shape):
    x = maker.input(shape, dtype)
    return maker.node(ops.MatrixDiag(), [x], x)


def set_diagonal(maker, dtype, shape):
    x = maker.input(shape, dtype)
    return maker.node(ops.MatrixSetDiag(), [x, maker.input((*shape[:-2], min(shape[-2:])), dtype, like=x)], x)


def reverse(maker, dtype, index_type, time, batch):
    x = maker.input((4, 3, 4, 2), dtype)
    return maker.node(ops.ReverseSequence(time, batch), [x, maker.feed(np.array([3, 0, 4, 1], index_type))], x)


def recipes():
    for dtype in "bool", "float32", "uint8", "int8", "int32", "int64":
        yield f"where/{dtype}/volume", where, dtype, (3, 4, 5)
        yield f"scatter_nd/{dtype}/rows that meet", scatter, dtype, (2, 9), 2
    yield "where/bool/vector", where, "bool", (19,)
    yield "scatter_nd/float32/elements", scatter, "float32", (7,), 3
    for dtype in "float32", "uint8", "int8", "int16", "int32", "int64":
        yield f"unique/{dtype}/int32 places", unique, dtype, "int32"
        yield f"matrix_diag/{dtype}/batch", diagonal, dtype, (2, 3, 4)
        yield f"matrix_set_diag/{dtype}/wide", set_diagonal, dtype, (2, 3, 5)
    yield "unique/float32/int64 places", unique, "float32", "int64"
    yield "matrix_set_diag/float32/tall", set_diagonal, "float32", (6, 4)
    for dtype in "float32", "float64", "int32", "int64":
        yield f"bucketize/{dtype}/on and between the boundaries", bucketize, dtype
    for dtype in "float32", "int8", "string":
        yield f"hashtable_lookup/{dtype}/hits and misses", look_up, dtype
    for dtype in "float32", "uint8", "int8", "int32", "int64":
        yield f"sparse_to_dense/{dtype}/coordinates that meet", densify, dtype, "int32", (20, 3), (20,), (2, 3, 4)
    yield "sparse_to_dense/float32/one value", densify, "float32", "int64", (4,), (), (9,)
    for dtype in "float32", "int32":
        yield f"segment_sum/{dtype}/rows", sum_segments, dtype, (7, 2, 3)
        yield f"segment_sum/{dtype}/vector", sum_segments, dtype, (7,)
        for name, op in UNSORTED.items():
            yield f"unsorted_segment_{name}/{dtype}/rows", unsorted_segments, op, dtype, (6,)
            yield f"unsorted_segment_{name}/{dtype}/two axes", unsorted_segments, op, dtype, (6, 3)
    for combiner in ops.Combiner:
        yield f"embedding_lookup_sparse/float32/{combiner.name}", combine, combiner
    for name, arguments in SUPPRESSIONS.items():
        yield f"non_max_suppression_v4/float32/{name}", suppress, None, *arguments
        yield f"non_max_suppression_v5/float32/soft, {name}", suppress, 0.3, *arguments
    yield "non_max_suppression_v5/float32/hard", suppress, 0, *SUPPRESSIONS["fewer than asked for"]
    for dtype in "float32", "uint8", "int16", "int32", "int64":
        yield f"reverse_sequence/{dtype}/batch first", reverse, dtype, "int32", 2, 0
    yield "reverse_sequence/float32/time first", reverse, "float32", "int64", 0, 2
