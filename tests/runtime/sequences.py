"""Small models with an open length, each as a list of steps on an input of [1, height, length, channels]."""

import numpy as np

from litejit import ops
from litejit.format import Builder
from litejit.graph import Tensor
from litejit.quant.convert import Recipe, convert
from litejit.quant.scales import Range

SAME, VALID = ops.Padding.SAME, ops.Padding.VALID
CHANNELS, DECLARED = 8, 48


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def step(op, *constants, **options):
    operands = [np.int32(value) if isinstance(value, int | list) else value for value in constants]
    return lambda builder, x: builder.apply(op, x, *operands, **options)


def conv(kernel, stride=1, dilation=1, padding=SAME, height=1, channels=CHANNELS):
    op = ops.Conv2D(stride_w=stride, dilation_w_factor=dilation, padding=padding)

    def apply(builder, x):
        weights = noise(channels, height, kernel, x.shape[-1]) / (height * kernel * x.shape[-1]) ** 0.5
        return builder.apply(op, x, weights, noise(channels))

    return apply


def depthwise(kernel, stride=1, padding=SAME):
    op = ops.DepthwiseConv2D(stride_w=stride, padding=padding)
    return lambda builder, x: builder.apply(op, x, noise(1, 1, kernel, x.shape[-1]) / 2, noise(x.shape[-1]))


def dense(channels=CHANNELS, **options):
    op = ops.FullyConnected(**options)
    return lambda builder, x: builder.apply(op, x, noise(channels, x.shape[-1]) / 3, noise(channels))


def pool(kind, size, stride, padding=SAME):
    return step(kind(stride_w=stride, filter_width=size, padding=padding))


def pad(before, after):
    return step(ops.Pad(), [[0, 0], [0, 0], [before, after], [0, 0]])


def part(begin, end, stride=1, **masks):
    """Of the length's axis."""
    masks = {"begin_mask": 0b1011 | 4 * (begin is None), "end_mask": 0b1011 | 4 * (end is None), **masks}
    return step(ops.StridedSlice(**masks), [0, 0, begin or 0, 0], [0, 0, end or 0, 0], [1, 1, stride, 1])


def beside(op, *steps):
    """`op` of x and of what the steps make of x."""
    return lambda builder, x: builder.apply(op, x, through(builder, x, steps))


def through(builder, x, steps):
    for each in steps:
        x = each(builder, x)
    return x


def length_of(builder, x):
    shape = builder.apply(ops.ShapeOf(), x, dtype=np.int32)
    return step(ops.StridedSlice(shrink_axis_mask=1), [2], [3], [1])(builder, shape)


def positions(builder, x):
    """Adds the first rows of a table that is 100 long."""
    size = builder.apply(ops.Pack(values_count=2), length_of(builder, x), np.int32(CHANNELS))
    rows = builder.apply(ops.Slice(), noise(100, CHANNELS), np.int32([0, 0]), size, shape=x.shape[2:])
    return builder.apply(ops.Add(), x, rows)


def over_length(builder, x):
    return builder.apply(ops.Div(), x, builder.apply(ops.Cast(), length_of(builder, x), dtype=np.float32))


def frames(builder, x):
    """Every pair of neighbours, gathered by indices that are computed from the length."""
    count = builder.apply(ops.Sub(), length_of(builder, x), np.int32(1))
    firsts = builder.apply(ops.Range(), np.int32(0), count, np.int32(1), shape=(x.shape[2] - 1,))
    indices = builder.apply(ops.Add(), step(ops.ExpandDims(), 1)(builder, firsts), np.int32([0, 1]))
    return builder.apply(ops.Gather(axis=2), x, indices)


def attention(builder, x, transposed=False):
    sizes = builder.apply(ops.Pack(values_count=4), np.int32(1), length_of(builder, x), np.int32(2), np.int32(4))

    def heads(y):
        split = builder.apply(ops.Reshape(), y, sizes, shape=(1, x.shape[2], 2, 4))
        return step(ops.Transpose(), [0, 2, 1, 3])(builder, split)

    queries, keys = heads(x), heads(dense(keep_num_dims=True)(builder, x))
    scores = builder.apply(ops.BatchMatmul(adj_y=True), queries, keys)
    shares = builder.apply(ops.Softmax(beta=1.0), LAST(builder, scores) if transposed else scores)
    joining = step(ops.Transpose(), [0, 2, 1, 3]), step(ops.Reshape(), [1, 1, -1, CHANNELS])
    return through(builder, builder.apply(ops.BatchMatmul(), shares, keys), joining)


def dilated(builder, x):
    """As TensorFlow writes a dilated convolution whose length is open."""
    spare = builder.apply(ops.FloorMod(), length_of(builder, x), np.int32(2))

    def borders(amount):
        row = builder.apply(
            ops.Pack(values_count=2), np.int32(amount), builder.apply(ops.Add(), spare, np.int32(amount))
        )
        return builder.apply(ops.Pack(values_count=2), np.int32([0, 0]), row)

    blocks, length = np.int32([1, 2]), x.shape[2]
    phases = builder.apply(ops.SpaceToBatchNd(), x, blocks, borders(2), shape=(2, 1, length // 2 + 2, CHANNELS))
    return builder.apply(
        ops.BatchToSpaceNd(), conv(3, padding=VALID)(builder, phases), blocks, borders(0), shape=x.shape
    )


def after_token(builder, x):
    return builder.apply(ops.Concatenation(axis=2), noise(1, 1, 1, CHANNELS), x)


def shape_of(builder, x):
    return builder.apply(ops.ShapeOf(), x, dtype=np.int32)


def graph_of(steps, dtype=np.float32, height=1):
    builder = Builder()
    x = builder.input((1, height, DECLARED, CHANNELS), signature=(1, height, -1, CHANNELS))
    graph = builder.graph(through(builder, x, steps))
    if dtype == np.float32:
        return graph
    reals: list[Tensor] = [y for y in (x, *graph.producers) if y.dtype == np.float32]
    return convert(graph, Recipe(np.dtype(dtype), dict.fromkeys(reals, Range(-3, 4)))).graph


def samples(length, dtype=np.float32, height=1):
    x = noise(1, height, length, CHANNELS)
    return x if dtype == np.float32 else (x * 60).astype(np.int64).astype(dtype)


MAX, AVERAGE = ops.MaxPool2D, ops.AveragePool2D
LAST = step(ops.Transpose(), [0, 1, 3, 2])  # puts the length last

# Those that a bucket runs, in floats and in bytes.
ANY_TYPE = {
    "valid": [conv(5, padding=VALID), depthwise(3, padding=VALID), pool(AVERAGE, 2, 2, VALID)],
    "same, with even windows": [conv(4), conv(2, dilation=3), depthwise(4)],
    "strided": [conv(4, padding=VALID), conv(5, 2), pool(MAX, 3, 2)],
    "strides of 3 and 4": [conv(7, 3), conv(2, 4)],
    "padded": [pad(6, 0), conv(3, dilation=3, padding=VALID), pad(1, 9), conv(3, 2)],
    "residual": [beside(ops.Add(), conv(7)), beside(ops.Concatenation(axis=-1), conv(3))],
    "a pooled head": [conv(3, 2), step(ops.Mean(), [1, 2]), dense()],
    "a sum along the last axis": [LAST, step(ops.Sum(), [3])],
    "less its maximum": [beside(ops.Sub(), step(ops.ReduceMax(keep_dims=True), [2]))],
    "the place of the maximum": [step(ops.ArgMax(), 2, dtype=np.int32)],
    "a softmax over time": [LAST, step(ops.Softmax(beta=1.0))],
    "attention": [attention, dense(keep_num_dims=True)],
    "attention with transposed scores": [lambda builder, x: attention(builder, x, transposed=True)],
}
FLOAT_ONLY = {
    "reversed": [step(ops.ReverseV2(), [2]), conv(3)],
    "slices from both ends": [part(2, -3), part(None, None, -2), part(-9, None)],
    "the last position": [conv(3), part(-1, 0, shrink_axis_mask=4)],
    "the least, and its place": [beside(ops.Mul(), step(ops.ReduceMin(), [2])), step(ops.ArgMin(), 2, dtype=np.int32)],
    "a table of positions": [positions, after_token, conv(3)],
    "divided by the length": [over_length],
    "frames": [frames, step(ops.Reshape(), [1, -1, 2 * CHANNELS]), step(ops.Tile(), [2, 1, 1])],
    "unit length over time": [LAST, step(ops.L2Normalization())],
    "joined to itself in time": [beside(ops.Concatenation(axis=2), conv(3))],
    "mirrored": [step(ops.MirrorPad(), [[0, 0], [0, 0], [3, 4], [0, 0]]), conv(8, 2, padding=VALID)],
    "a mean with the length inside": [LAST, step(ops.Mean(), [2, 3])],
    "dilated through the batch": [dilated],
    "a product over time": [step(ops.Logistic()), step(ops.ReduceProd(), [2])],
    "counted from the start": [step(ops.Cast(), dtype=np.int32), step(ops.Cumsum(), 2)],
    "its shape": [conv(3, 2), shape_of],
}
# Those that only their own plans get right.
UNFIT = {
    "an average whose windows pass the end": [pool(AVERAGE, 3, 1)],
    "a sum that transposes may move": [LAST, beside(ops.Sub(), step(ops.Mean(keep_dims=True), [3])), LAST],
    "repeated in time": [step(ops.Tile(), [1, 1, 2, 1])],
    "flattened with the length inside": [LAST, step(ops.Reshape(), [1, -1])],
    "counted from the end": [step(ops.Cast(), dtype=np.int32), step(ops.Cumsum(reverse=True), 2)],
    "a length that is folded into weights": [conv(1), over_length],
}


def random_steps(generator):
    """One to four steps that keep the rank, in any order."""

    def number(least, most):
        return int(generator.integers(least, most, endpoint=True))

    def pick(*choices):
        return choices[number(0, len(choices) - 1)]

    def along_length(*steps):
        return lambda builder, x: through(builder, x, [LAST, *steps, LAST])

    def one():
        padding, channels = pick(SAME, VALID), pick(1, 3, 8, 24, 40)
        axes = pick([2], [3], [1, 2], [2, 3])
        return pick(
            conv(number(1, 6), number(1, 3), padding=padding, channels=channels),
            conv(3, dilation=number(1, 3), height=pick(1, 3), channels=32),
            depthwise(number(1, 7), number(1, 2), padding),
            pool(pick(MAX, AVERAGE), number(1, 4), number(1, 2), padding),
            pad(number(0, 3), number(0, 3)),
            step(ops.MirrorPad(mode=number(0, 1)), [[0, 0], [0, 0], [number(0, 3), number(0, 3)], [0, 0]]),
            part(number(0, 3), -number(1, 3), number(1, 2)),
            dense(channels, keep_num_dims=True),
            beside(ops.Sub(), step(pick(ops.Mean, ops.ReduceMax)(keep_dims=True), axes)),
            beside(ops.Concatenation(axis=2), step(ops.Tanh())),
            along_length(step(ops.Softmax(beta=1.0))),
        )

    return [one() for _ in range(number(1, 4))]
