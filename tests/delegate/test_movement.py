import numpy as np
import pytest

from litejit import ops
from litejit.codegen.isa import ISAS
from litejit.delegate.common.views import Move, View
from litejit.delegate.cpu import compiler
from litejit.format import Builder
from litejit.graph import Quantization, Tensor
from tests.delegate import harness, sandwich

FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]  # where a transposition puts the channels

# The operator, the shapes of its inputs, their type, and its constants.
MOVES = {
    "three planes": (ops.Transpose(), [(2, 3, 9, 15)], "int8", LAST),
    "into three planes": (ops.Transpose(), [(2, 9, 15, 3)], "float32", FIRST),
    "squares overlap on both axes": (ops.Transpose(), [(2, 21, 7, 11)], "int8", LAST),
    "squares of halves": (ops.Transpose(), [(1, 5, 9, 35)], "float16", FIRST),
    "squares of wide elements": (ops.Transpose(), [(19, 11)], "int64", [1, 0]),
    "complex elements": (ops.Transpose(), [(9, 3)], "complex64", [1, 0]),
    "twelve axes": (ops.Transpose(), [(2,) * 12], "uint8", range(11, -1, -1)),
    "runs of six bytes": (ops.DepthToSpace(2), [(1, 3, 37, 12)], "int8"),
    "runs of two bytes": (ops.SpaceToDepth(2), [(1, 4, 70, 1)], "uint8"),
    "each channel repeated": (ops.BroadcastTo(), [(70, 1)], "int8", [70, 3]),
    "one value fills a long run": (ops.BroadcastTo(), [(3, 1)], "int16", [3, 301]),
    "tiled": (ops.Tile(), [(3, 1, 33)], "float32", [2, 3, 2]),
    "every other byte": (ops.StridedSlice(), [(3, 141)], "int8", [0, 1], [3, 141], [1, 2]),
    "pixels reversed": (ops.ReverseV2(), [(2, 3, 40, 3)], "int8", [1, 2]),
    "rows that read nothing": (ops.Pad(), [(2, 5, 30, 3)], "int8", [[1, 0], [3, 4], [1, 2], [0, 1]]),
    "rows that read backwards": (ops.MirrorPad(), [(2, 6, 20, 4)], "int8", [[0, 0], [4, 5], [19, 1], [0, 0]]),
    "inputs that some rows skip": (ops.Concatenation(1), [(2, 3, 70), (2, 1, 70), (2, 4, 70)], "int8"),
    "channels of uneven widths": (ops.Concatenation(-1), [(9, 1), (9, 300), (9, 17)], "int8"),
    "interleaved": (ops.Pack(axis=2), [(5, 17)] * 3, "float32"),
    "inside one block": (ops.SpaceToBatchNd(), [(2, 2, 9, 3)], "int8", [5, 2], [[1, 2], [3, 2]]),
    "cropped inside blocks": (ops.BatchToSpaceNd(), [(12, 4, 5, 20)], "int8", [3, 2], [[4, 1], [1, 1]]),
}


@pytest.mark.parametrize("case", MOVES.values(), ids=MOVES)
def test_moves_match_the_reference(case, isa):
    sandwich.check(isa, *case)


def test_each_part_of_a_split_is_written(isa):
    sandwich.check(isa, ops.SplitV(3), [(4, 9, 40)], "int8", [3, -1, 20], 2, outputs=3)


def test_a_rescaling_concatenation_reads_and_writes_the_arena(isa):
    builder = Builder()
    a, b = (builder.input((5, size), np.uint8, Quantization.of(0.1 * size, size)) for size in (3, 70))
    joined = builder.apply(
        ops.Concatenation(1), builder.apply(ops.ReverseV2(), a, [0]), b, quantization=Quantization.of(2, 99)
    )
    harness.check(builder.graph([builder.apply(ops.ReverseV2(), joined, [0])]), isa)


@pytest.mark.parametrize("seed", range(5))
def test_clipping_keeps_exactly_the_bytes_in_range(seed):
    random = np.random.default_rng(seed)
    tensor = Tensor("", np.dtype(np.uint8), (4, 5, 6))
    ranges = [range(random.integers(2), size, random.integers(1, 3)) for size in tensor.shape]
    box = Move(*[View.of(tensor).take(ranges)] * 2).box()
    written = np.arange(tensor.size).reshape(tensor.shape)[np.ix_(*ranges)].ravel()
    for start, stop in np.sort(random.integers(0, tensor.size + 1, (200, 2))).tolist():
        found = [
            part.target + sum(i * axis.target for i, axis in zip(index, part.axes, strict=True))
            for part in box.clip(start, stop)
            for index in np.ndindex(*(axis.count for axis in part.axes))
        ]
        assert sorted(found) == [byte for byte in written if start <= byte < stop]


@pytest.mark.parametrize("target", ISAS.values(), ids=ISAS)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize(
    ("shape", "order", "tile"),
    [
        ((1, 3, 224, 224), LAST, "weave"),
        ((1, 224, 224, 3), FIRST, "weave"),
        ((1, 64, 56, 56), LAST, "square"),
        ((1, 56, 56, 64), FIRST, "square"),
    ],
)
def test_layouts_are_transposed_in_registers(shape, order, tile, dtype, target):
    builder = Builder()
    graph = builder.graph([builder.apply(ops.Transpose(), builder.input(shape, dtype), order)])
    (step,), _ = compiler.plan(*compiler.split(harness.specialize(graph)), target, 1, "float32")
    assert step.label == f"copy {tile}"


@pytest.mark.parametrize("index", [-1, 7, 2**32 + 1])
@pytest.mark.parametrize("op", [ops.Gather(), ops.GatherNd()], ids=["GATHER", "GATHER_ND"])
def test_a_bad_index_is_reported(op, index, isa):
    builder = Builder()
    graph = builder.graph([builder.apply(op, builder.input((7, 7, 5)), builder.input((2, 2), np.int64))])
    with pytest.raises(IndexError):
        harness.run(graph, isa, [np.zeros((7, 7, 5), np.float32), np.int64([[0, 6], [1, index]])])


def test_threads_share_a_batched_gather(isa):
    indices = np.random.default_rng(0).integers(0, 7, (2, 500))
    sandwich.check(isa, ops.Gather(2, 1), [(2, 5, 7, 3)], "int8", indices)
