"""Operators that move values without arithmetic, and the resizes."""

import numpy as np

from litejit import ops
from tests.cases.case import MAIN_TYPES, REALS

IMAGE = (2, 6, 8, 12)
BORDERS = [[0, 0], [1, 2], [3, 0], [0, 0]]

# The operator, its input's shape, and its constant inputs after that.
SINGLE = {
    "option": (ops.Reshape((4, -1)), IMAGE),
    "tensor": (ops.Reshape(), IMAGE, [-1, 3, 8]),
    "all ones": (ops.Squeeze(), (1, 5, 1, 3)),
    "one axis": (ops.Squeeze((-2,)), (1, 5, 1, 3)),
    "last": (ops.ExpandDims(), (4, 5), -1),
    "to channels first": (ops.Transpose(), (2, 19, 17, 3), [0, 3, 1, 2]),
    "to channels last": (ops.Transpose(), (1, 35, 5, 9), [0, 2, 3, 1]),
    "matrix": (ops.Transpose(), (37, 70), [1, 0]),
    "last axis stays": (ops.Transpose(), (2, 3, 4, 5, 6), [3, 1, 0, 2, 4]),
    "image": (ops.Pad(), IMAGE, BORDERS),
    "channels": (ops.Pad(), IMAGE, [[0, 0], [0, 0], [0, 0], [0, 21]]),
    "every axis": (ops.Pad(), (2, 3, 5), [[1, 1], [0, 2], [3, 1]]),
    "reflect": (ops.MirrorPad(ops.MirrorMode.REFLECT), IMAGE, [[0, 0], [5, 2], [3, 7], [0, 0]]),
    "symmetric": (ops.MirrorPad(ops.MirrorMode.SYMMETRIC), IMAGE, [[1, 0], [6, 2], [3, 0], [2, 1]]),
    "middle": (ops.Slice(), IMAGE, [1, 2, 0, 3], [1, -1, 5, 7]),
    "steps": (ops.StridedSlice(), IMAGE, [0, 1, -7, 0], [2, 99, -1, 12], [1, 2, 3, 1]),
    "backwards": (ops.StridedSlice(2, 4), IMAGE, [1, 0, 5, -1], [-9, 1, 0, 2], [-1, -2, -1, -3]),
    "shrunk": (ops.StridedSlice(1, 1, shrink_axis_mask=2), IMAGE, [0, -1], [0, 0], [1, 1]),
    "ellipsis and new axis": (ops.StridedSlice(0, 0, 2, 4), (3, 4, 5), [1, 0, 0, 2], [3, 0, 0, 4], [1, 1, 1, 1]),
    "offsets": (ops.StridedSlice(2, offset=True), IMAGE, [1, 3, -2, 9], [1, 2, 2, -5], [1, 1, 1, -2]),
    "blocks of 2": (ops.SpaceToDepth(2), IMAGE),
    "to blocks of 2": (ops.DepthToSpace(2), IMAGE),
    "padded": (ops.SpaceToBatchNd(), IMAGE, [3, 2], [[1, 2], [0, 2]]),
    "one spatial axis": (ops.SpaceToBatchNd(), (2, 7, 3), [4], [[1, 0]]),
    "cropped": (ops.BatchToSpaceNd(), (12, 3, 4, 5), [3, 2], [[1, 2], [0, 1]]),
    "two axes": (ops.Tile(), (2, 3, 5), [2, 1, 3]),
    "new axis": (ops.BroadcastTo(), (3, 1), [2, 3, 7]),
    "width": (ops.ReverseV2(), IMAGE, [2]),
}
SIZES = {"doubled": (12, 16), "enlarged": (17, 29), "shrunk": (4, 3), "one pixel": (1, 1)}
CENTRES = {"plain": (False, False), "aligned corners": (True, False), "half pixels": (False, True)}


def single(maker, dtype, op, shape, *constants):
    x = maker.input(shape, dtype)
    return maker.node(op, [x, *map(np.int32, constants)], x)


def pad_with_value(maker, dtype):
    x = maker.input(IMAGE, dtype)
    return maker.node(
        ops.PadV2(), [x, np.int32(BORDERS), maker.builder.constant(np.array(7, dtype), x.quantization)], x
    )


def join(maker, dtype, op, shapes, rescaled=False):
    first = maker.input(shapes[0], dtype)
    others = [maker.input(shape, dtype, like=None if rescaled else first) for shape in shapes[1:]]
    return maker.node(op, [first, *others], first)


def split(maker, dtype, op, count, before, after):
    x = maker.input(IMAGE, dtype)
    return maker.node(op, [*map(np.int32, before), x, *map(np.int32, after)], *[x] * count)


def gather(maker, dtype, op, shape, largest):
    x = maker.input(IMAGE, dtype)
    return maker.node(op, [x, maker.input(shape, "int32", (0, largest))], x)


def embed(maker, dtype):
    table = maker.constant(maker.values((50, 12), dtype), zero_point=0)
    return maker.node(ops.EmbeddingLookup(), [maker.input((9,), "int32", (0, 49)), table], maker.output("float32"))


def update(maker):
    x = maker.input((5, 6), "float32")
    return maker.node(ops.DynamicUpdateSlice(), [x, maker.input((2, 3), "float32"), maker.feed(np.int32([1, 9]))], x)


def of_shape(maker, op, result):
    return maker.node(op, [maker.input(IMAGE, "float32")], maker.output(result))


def fill(maker, dtype):
    value = maker.input((), dtype)
    return maker.node(ops.Fill(), [np.int32([3, 4]), value], value)


def one_hot(maker, axis):
    inputs = [maker.input((3, 4), "int32", (-1, 5)), np.int32(5), np.float32(2), np.float32(-1)]
    return maker.node(ops.OneHot(axis), inputs, maker.output("float32"))


def of_constants(maker, op, *constants):
    return maker.node(op, constants, maker.output(constants[0].dtype.name))


def recipes():
    for dtype in MAIN_TYPES:
        for name, (op, *arguments) in SINGLE.items():
            yield f"{op.name.lower()}/{dtype}/{name}", single, dtype, op, *arguments
        yield f"padv2/{dtype}/image", pad_with_value, dtype
        yield f"concatenation/{dtype}/channels", join, dtype, ops.Concatenation(-1), [(2, 3, 5), (2, 3, 67), (2, 3, 1)]
        yield f"concatenation/{dtype}/rows", join, dtype, ops.Concatenation(1), [(2, 3, 5), (2, 9, 5)]
        yield f"pack/{dtype}/middle", join, dtype, ops.Pack(1, 3), [(4, 5)] * 3
        yield f"pack/{dtype}/last", join, dtype, ops.Pack(-1, 2), [(4, 5)] * 2
        yield f"split/{dtype}/channels", split, dtype, ops.Split(3), 3, [-1], []
        yield f"split_v/{dtype}/rows", split, dtype, ops.SplitV(3), 3, [], [[1, -1, 2], 1]
        yield f"unpack/{dtype}/rows", split, dtype, ops.Unpack(6, 1), 6, [], []
        yield f"gather/{dtype}/first axis", gather, dtype, ops.Gather(), (5,), 1
        yield f"gather/{dtype}/last axis", gather, dtype, ops.Gather(-1), (3, 5), 11
        yield f"gather/{dtype}/scalar index", gather, dtype, ops.Gather(1), (), 5
        yield f"gather/{dtype}/batched", gather, dtype, ops.Gather(2, 1), (2, 5), 7
        yield f"gather_nd/{dtype}/rows", gather, dtype, ops.GatherNd(), (3, 4, 2), 1
        yield f"gather_nd/{dtype}/elements", gather, dtype, ops.GatherNd(), (7, 4), 1
    for kind in ops.ResizeBilinear, ops.ResizeNearestNeighbor:
        for dtype in REALS:
            for name, size in SIZES.items():
                for centres, options in CENTRES.items():
                    yield f"{kind.name.lower()}/{dtype}/{name}, {centres}", single, dtype, kind(*options), IMAGE, size
    yield "concatenation/uint8/rescaled", join, "uint8", ops.Concatenation(0), [(9, 200)] * 4, True
    yield "embedding_lookup/float32/rows", embed, "float32"
    yield "embedding_lookup/hybrid/rows", embed, "int8"
    yield "dynamic_update_slice/float32/clamped", update
    yield "shape/float32/image", of_shape, ops.ShapeOf(), "int32"
    yield "rank/float32/image", of_shape, ops.Rank(), "int32"
    yield "zeros_like/float32/image", of_shape, ops.ZerosLike(), "float32"
    yield "one_hot/float32/last", one_hot, -1
    yield "one_hot/float32/first", one_hot, 0
    yield "broadcast_args/int32/shapes", of_constants, ops.BroadcastArgs(), np.int32([4, 1, 3]), np.int32([5, 1])
    for dtype in "float32", "int32":
        yield f"fill/{dtype}/matrix", fill, dtype
        yield f"range/{dtype}/falling", of_constants, ops.Range(), *np.array([9, -4, -3], dtype)
