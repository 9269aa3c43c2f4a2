"""The cases of the benchmark suites. A model is built only when its case is run."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from litejit import models, ops
from litejit.format import read

from .layers import NONE, RELU, Layers
from .recurrent import recurrent_model


class Built(NamedTuple):
    content: bytes
    work: int  # floating-point operations (a multiply-add is two), or bytes read and written


class Case(NamedTuple):
    name: str
    build: Callable[[], Built]
    quick: bool  # whether the quick mode runs it
    baseline: str | None = None  # an earlier case that this one should be about as fast as


def end_to_end() -> Iterator[Case]:
    for name in models.NAMES:
        yield Case(name, partial(_mobilenet, name), "v3_small" in name)


def _mobilenet(name: str) -> Built:
    content = models.build(name)
    layers = [node for node in read(content).main.nodes if isinstance(node.op, ops.Weighted)]
    return Built(content, sum(2 * node.output.size * node.input(1).size // node.output.shape[-1] for node in layers))


# Side, kernel, channels in and out.
_RESNET = [
    *((56, 1, 64, 64), (56, 1, 64, 256), (56, 1, 256, 64), (56, 3, 64, 64)),
    *((28, 1, 128, 128), (28, 1, 128, 512), (28, 1, 512, 128), (28, 3, 512, 128)),
    *((14, 1, 256, 256), (14, 1, 256, 1024), (14, 1, 1024, 256), (14, 3, 256, 256)),
]
_NASNET = [
    (side, 1, channels, channels)
    for side, channels in (
        *((165, 96), (83, 84), (42, 336), (42, 168), (21, 1008)),
        *((21, 336), (11, 672), (21, 2016), (11, 2688), (11, 4032)),
    )
]


def convolution() -> Iterator[Case]:
    """ "fused" is one operator in the file; "unfused" has the bias, batch norm and ReLU as operators of their own."""
    for kernel, batch, after, relu in itertools.product((1, 3), (8, 16, 32), ("plain", "bias", "norm"), (False, True)):
        name = f"fusion {kernel}x{kernel} b{batch} {after}{' relu' * relu}"
        build, quick = partial(_fusion, kernel, batch, after, relu), (batch, after, relu) == (8, "norm", True)
        yield Case(f"{name} fused", partial(build, fused=True), quick)
        if after != "plain" or relu:
            yield Case(f"{name} unfused", partial(build, fused=False), quick, f"{name} fused")
    for family, shapes in ("resnet", _RESNET), ("nasnet", _NASNET):
        variants = itertools.product(shapes, (16, 32, 64), ("nhwc", "nchw"), ("fp32", "fp16", "qs8"))
        for shape, batch, layout, kind in variants:
            side, kernel, depth, channels = shape
            name = f"{family} {side}x{side} {kernel}x{kernel} {depth}-{channels} b{batch} {layout} {kind}"
            quick = batch == 16 and kind != "fp16" and shape in (_RESNET[0], _RESNET[-1], _NASNET[6])
            yield Case(name, partial(_layer, *shape, batch, layout, kind), quick)


def _fusion(kernel: int, batch: int, after: str, relu: bool, fused: bool) -> Built:
    net = Layers()
    x = net.input((batch, 32, 32, 128))
    y = net.conv(x, 1024, kernel, bias=fused and after != "plain", activation=RELU if fused and relu else NONE)
    if not fused:
        if after == "bias":
            y = net.apply(ops.Add(), y, net.noise(1024))
        elif after == "norm":
            y = net.batch_norm(y, net.noise(1024), np.exp(net.noise(1024)), net.noise(1024), net.noise(1024))
        y = net.apply(ops.Relu(), y) if relu else y
    return Built(net.file(y), 2 * net.macs)


def _layer(side: int, kernel: int, depth: int, channels: int, batch: int, layout: str, kind: str) -> Built:
    net = Layers()
    if layout == "nhwc":
        y = net.conv(net.input((batch, side, side, depth)), channels, kernel)
    else:
        x = net.transpose(net.input((batch, depth, side, side)), 0, 2, 3, 1)
        y = net.transpose(net.conv(x, channels, kernel), 0, 3, 1, 2)
    return Built(net.file(y, kind), 2 * net.macs)


def loops() -> Iterator[Case]:
    """LSTMs and GRUs as a WHILE, which return their whole sequence or only their last output."""
    sizes = (20, 16, 32), (50, 64, 128), (100, 128, 256)  # steps, features and units
    for kind, size, sequence in itertools.product(("lstm", "gru"), sizes, (True, False)):
        name = "{} {} steps of {} to {} ".format(kind, *size) + ("sequence" if sequence else "last")
        yield Case(name, partial(_recurrent, kind, *size, sequence), size == sizes[0])


def _recurrent(kind: str, steps: int, features: int, units: int, sequence: bool) -> Built:
    macs = steps * (4 if kind == "lstm" else 3) * units * (features + units)
    return Built(recurrent_model(kind, steps, features, units, sequence), 2 * macs)


def max_pool() -> Iterator[Case]:
    sizes = {"small": (1, 14, 14, 24), "large": (1, 112, 112, 64), "batched": (8, 56, 56, 256)}
    windows = (2, 2), (3, 1), (3, 2), (5, 2), (7, 3)
    for (size, shape), (kernel, stride), kind in itertools.product(sizes.items(), windows, ("fp32", "qs8", "qu8")):
        build = partial(_streaming, partial(Layers.pool, kernel=kernel, stride=stride), [shape], kind)
        yield Case(f"{size} {kernel}x{kernel} stride {stride} {kind}", build, (kernel, stride) == (3, 2))


def hard_swish() -> Iterator[Case]:
    for length, kind in itertools.product((1000, 112 * 112 * 16, 8_000_000), ("fp32", "qs8", "qu8")):
        build = partial(_streaming, lambda net, x: net.apply(ops.HardSwish(), x), [(1, length)], kind)
        yield Case(f"{length} values {kind}", build, length < 1_000_000)


# The output shapes of each rank: the small ones have a few thousand values, the large ones about a million.
_BROADCAST_SHAPES = {
    "small": [(4096,), (64, 64), (16, 16, 16), (8, 8, 8, 8), (8, 8, 8, 8, 8)],
    "large": [(2**20,), (1024, 1024), (128, 128, 64), (32, 32, 32, 32), (16, 16, 16, 16, 16)],
}


def broadcast() -> Iterator[Case]:
    """Every choice of axes on which the second operand has size 1, after the case with none."""
    for (size, shapes), kind, op in itertools.product(_BROADCAST_SHAPES.items(), ("fp32", "qs8"), (ops.Add, ops.Mul)):
        for shape in shapes:
            whole = None
            for other in itertools.product(*((length, 1) for length in shape)):
                name = f"{size} {op.name} {kind} {'x'.join(map(str, shape))} with {'x'.join(map(str, other))}"
                build = partial(_streaming, lambda net, a, b, op=op: net.apply(op(), a, b), [shape, other], kind)
                yield Case(name, build, op is ops.Add and other in ((8, 8, 8, 8), (1, 8, 1, 8), (8, 8, 8, 1)), whole)
                whole = whole or name


def _streaming(layer: Callable, shapes: list[tuple[int, ...]], kind: str) -> Built:
    net = Layers()
    y = layer(net, *map(net.input, shapes))
    values = y.size + sum(map(math.prod, shapes))
    return Built(net.file(y, kind), values * (4 if kind == "fp32" else 1))
