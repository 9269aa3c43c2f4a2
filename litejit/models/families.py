"""The MobileNets as tables of blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

RELU, RELU6, HARD_SWISH = "relu", "relu6", "hard-swish"


class Block(NamedTuple):
    """An optional 1x1 expansion, a depthwise convolution, an optional squeeze-and-excite, and a 1x1 projection."""

    kernel: int
    expansion: float  # 1 leaves the expansion out
    channels: int
    stride: int = 1
    activation: str = RELU6
    excite: bool = False


class Universal(NamedTuple):
    """v4's block: a 1x1 expansion between two depthwise convolutions, and a 1x1 projection."""

    first_kernel: int  # 0 leaves that convolution out, as for the next
    kernel: int
    expansion: float
    channels: int
    stride: int = 1


class Plain(NamedTuple):
    """One ordinary convolution."""

    kernel: int
    channels: int
    stride: int = 1


@dataclass(frozen=True)
class Family:
    """One architecture at width 1."""

    stem: int  # channels of the first convolution
    stages: Sequence[Sequence[Block | Universal | Plain]]
    activation: str  # of the layers outside the stages
    bottlenecks: bool = True  # projections are linear, and are added to a block's input where the shapes agree
    features: int = 0  # channels of a 1x1 convolution before the pooling
    hidden: int = 0  # channels of a 1x1 convolution after the pooling
    hidden_norm: str | None = None  # the batch norm that follows it
    whole_stem_below: float = 0  # narrower models keep all the channels of their stem


def _stage(repeats: int, first: Block) -> list[Block]:
    return [first] + [first._replace(stride=1)] * (repeats - 1)


V1 = Family(
    stem=32,
    stages=[
        _stage(1, Block(3, 1, 64)),
        _stage(2, Block(3, 1, 128, 2)),
        _stage(2, Block(3, 1, 256, 2)),
        _stage(6, Block(3, 1, 512, 2)),
        _stage(2, Block(3, 1, 1024, 2)),
    ],
    activation=RELU6,
    bottlenecks=False,
)

V2 = Family(
    stem=32,
    stages=[
        _stage(1, Block(3, 1, 16)),
        _stage(2, Block(3, 6, 24, 2)),
        _stage(3, Block(3, 6, 32, 2)),
        _stage(4, Block(3, 6, 64, 2)),
        _stage(3, Block(3, 6, 96)),
        _stage(3, Block(3, 6, 160, 2)),
        _stage(1, Block(3, 6, 320)),
    ],
    activation=RELU6,
    features=1280,
)

V3_LARGE = Family(
    stem=16,
    stages=[
        [Block(3, 1, 16, 1, RELU)],
        [Block(3, 4, 24, 2, RELU), Block(3, 3, 24, 1, RELU)],
        _stage(3, Block(5, 3, 40, 2, RELU, excite=True)),
        [Block(3, 6, 80, 2, HARD_SWISH), Block(3, 2.5, 80, 1, HARD_SWISH), *[Block(3, 2.3, 80, 1, HARD_SWISH)] * 2],
        _stage(2, Block(3, 6, 112, 1, HARD_SWISH, excite=True)),
        _stage(3, Block(5, 6, 160, 2, HARD_SWISH, excite=True)),
    ],
    activation=HARD_SWISH,
    features=960,
    hidden=1280,
    whole_stem_below=0.75,
)

V3_SMALL = Family(
    stem=16,
    stages=[
        [Block(3, 1, 16, 2, RELU, excite=True)],
        [Block(3, 4.5, 24, 2, RELU), Block(3, 3.67, 24, 1, RELU)],
        [Block(5, 4, 40, 2, HARD_SWISH, excite=True), *[Block(5, 6, 40, 1, HARD_SWISH, excite=True)] * 2],
        _stage(2, Block(5, 3, 48, 1, HARD_SWISH, excite=True)),
        _stage(3, Block(5, 6, 96, 2, HARD_SWISH, excite=True)),
    ],
    activation=HARD_SWISH,
    features=576,
    hidden=1024,
    whole_stem_below=0.75,
)

V4_SMALL = Family(
    stem=32,
    stages=[
        [Plain(3, 32, 2), Plain(1, 32)],
        [Plain(3, 96, 2), Plain(1, 64)],
        [Universal(5, 5, 3, 96, 2), *[Universal(0, 3, 2, 96)] * 4, Universal(3, 0, 4, 96)],
        [
            Universal(3, 3, 6, 128, 2),
            Universal(5, 5, 4, 128),
            Universal(0, 5, 4, 128),
            Universal(0, 5, 3, 128),
            *[Universal(0, 3, 4, 128)] * 2,
        ],
    ],
    activation=RELU,
    features=960,
    hidden=1280,
    hidden_norm="norm_head",
    whole_stem_below=1,
)

FAMILIES = {
    "mobilenet_v1": V1,
    "mobilenet_v2": V2,
    "mobilenet_v3_large": V3_LARGE,
    "mobilenet_v3_small": V3_SMALL,
    "mobilenet_v4_small": V4_SMALL,
}
