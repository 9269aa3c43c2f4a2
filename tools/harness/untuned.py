"""Random models of the kinds that nobody tunes a runtime for. Each function draws one, and says what it drew."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.format import write
from litejit.graph import Tensor

from . import measure, stretched
from .layers import NONE, RELU, RELU6
from .recurrent import recurrent_model
from .sequences import Sequences, encoder

Drawn = tuple[str, Tensor | list[Tensor]]

_PRIMES = (7, 13, 17, 23, 31, 43, 59, 71, 97, 113)


class Model(NamedTuple):
    name: str
    content: bytes
    inputs: list[np.ndarray] | None = None


class Draw(Sequences):
    def pick(self, options: Sequence):
        return options[self.rng.integers(len(options))]

    def between(self, least: int, most: int) -> int:
        return int(self.rng.integers(least, most + 1))

    def odd(self, most: int) -> int:
        return self.between(1, most) | 1

    def activation(self) -> ops.Activation:
        return self.pick((NONE, RELU, RELU6))

    def separable(self, x: Tensor, channels: int, kernel: int | tuple[int, int] = 3, stride: int = 1) -> Tensor:
        x = self.depthwise(x, kernel, stride=stride, activation=self.activation())
        return self.conv(x, channels, activation=self.activation())


def odd_channels(net: Draw) -> Drawn:
    side, middle, channels, kernel = net.between(8, 48), net.odd(150), net.odd(150), net.pick((1, 3))
    x = net.conv(net.input((1, side, side, net.odd(70))), middle, kernel, activation=RELU6)
    return f"{kernel}x{kernel} to {middle}, separable to {channels}", net.separable(x, channels)


def prime_image(net: Draw) -> Drawn:
    channels, stride = 8 * net.between(1, 6), net.pick((1, 2))
    x = net.input((1, net.pick(_PRIMES), net.pick(_PRIMES), net.pick((1, 3, 4))))
    x = net.conv(x, channels, 3, stride=stride, activation=RELU)
    return f"3x3 stride {stride} to {channels}, separable", net.separable(x, 2 * channels, stride=2)


def strip(net: Draw) -> Drawn:
    length, channels = net.between(50, 3000), net.between(4, 64)
    x = net.input((1, *net.pick(((1, length), (length, 1))), net.between(1, 48)))
    return f"3x3 to {channels}, separable", net.separable(net.conv(x, channels, 3, activation=RELU), channels)


def large_image(net: Draw) -> Drawn:
    channels, stride = net.pick((4, 8, 12, 16)), net.pick((1, 2))
    x = net.conv(net.input((1, 1024, 1024, net.pick((1, 3)))), channels, 3, stride=stride, activation=RELU)
    return f"3x3 stride {stride} to {channels}, separable", net.separable(x, channels, stride=2)


def large_batch(net: Draw) -> Drawn:
    side, channels = net.between(4, 28), net.between(8, 48)
    x = net.conv(net.input((64, side, side, net.between(1, 16))), channels, 3, activation=RELU)
    return f"3x3 to {channels}, pool, classifier", net.dense(net.mean(net.pool(x, 2, 2)), 10)


def large_kernel(net: Draw) -> Drawn:
    side, kernel, stride = net.between(14, 64), net.pick((5, 7, 7, 9)), net.pick((1, 2))
    if net.pick((True, False)):
        x = net.input((1, side, side, net.between(8, 128)))
        return f"depthwise {kernel}x{kernel} stride {stride}", net.depthwise(x, kernel, stride=stride)
    x, channels = net.input((1, side, side, net.between(1, 32))), net.between(4, 64)
    return f"{kernel}x{kernel} stride {stride} to {channels}", net.conv(x, channels, kernel, stride=stride)


def dilated(net: Draw) -> Drawn:
    side, dilation, channels = net.between(17, 65), net.pick((2, 3, 4, 6, 12)), net.between(8, 96)
    x = net.input((1, side, side, channels))
    if net.pick((True, False)):
        return f"depthwise 3x3 dilation {dilation}", net.depthwise(x, dilation=dilation, activation=RELU6)
    return f"3x3 dilation {dilation}", net.conv(x, channels, 3, dilation=dilation, activation=RELU)


def grouped(net: Draw) -> Drawn:
    side, groups, width, kernel = net.between(7, 56), net.pick((2, 3, 4, 8, 32)), net.pick((4, 8, 20)), net.pick((1, 3))
    x = net.input((1, side, side, groups * width))
    return f"{kernel}x{kernel} in {groups} groups", net.conv(x, groups * width, kernel, groups, activation=RELU)


def audio(net: Draw) -> Drawn:
    kernel, stride, channels = net.pick((3, 9, 31, 80)), net.pick((1, 2, 4)), net.between(8, 64)
    x = net.input((1, 1, net.between(4000, 48_000), net.pick((1, 1, 2, 13))))
    x = net.conv(x, channels, (1, kernel), stride=(1, stride), activation=RELU)
    return f"1x{kernel} stride {stride} to {channels}, 1x3", net.conv(x, channels, (1, 3), stride=(1, 2))


def fully_connected(net: Draw) -> Drawn:
    channels = net.between(200, 4096)
    return f"to {channels}", net.dense(net.input((net.pick((1, 1, 3, 16, 64)), net.between(200, 4096))), channels)


def tiny(net: Draw) -> Drawn:
    x, sizes = net.input((1, net.between(1, 64))), [net.between(2, 64) for _ in range(net.between(1, 4))]
    for size in sizes:
        x = net.dense(x, size, RELU)
    return f"dense {'-'.join(map(str, sizes))}", x


def pooling(net: Draw) -> Drawn:
    kind, kernel, stride = net.pick((ops.MaxPool2D, ops.AveragePool2D)), net.between(2, 7), net.between(1, 3)
    x = net.input((1, net.pick(_PRIMES), net.pick(_PRIMES), net.between(1, 100)))
    return f"{kind.name} {kernel}x{kernel} stride {stride}", net.pool(x, kernel, stride, kind)


def gated(net: Draw) -> Drawn:
    side, channels = net.between(5, 40), net.between(5, 200)
    source = net.input((1, side, side, channels))
    x = net.apply(ops.HardSwish(), net.depthwise(source, net.pick((3, 5))))
    gate = net.conv(net.conv(net.mean(x, keep_dims=True), channels // 4, activation=RELU), channels)
    x = net.apply(ops.Mul(), x, net.apply(ops.Logistic(), gate))
    return "squeeze-and-excite block", net.apply(ops.Add(), source, net.conv(x, channels))


def residual(net: Draw) -> Drawn:
    channels = net.pick((16 * net.between(1, 16), net.between(16, 200)))
    x = net.input((net.pick((1, 1, 2, 5)), net.between(3, 40), net.between(3, 40), channels))
    y = net.conv(net.conv(x, net.pick((channels, net.between(16, 200))), 3, activation=RELU), channels, 3)
    return "two 3x3 and a shortcut", net.apply(ops.Add(fused_activation_function=RELU), x, y)


def hourglass(net: Draw) -> Drawn:
    sides, channels = (net.between(5, 90), net.between(5, 90)), net.between(4, 48)
    x = net.conv(net.input((1, *sides, net.between(1, 24))), channels, 3, activation=RELU)
    resize = net.pick((ops.ResizeBilinear(half_pixel_centers=True), ops.ResizeNearestNeighbor()))
    y = net.apply(resize, net.separable(net.pool(x, 2, 2), 2 * channels), np.int32(sides))
    return f"{channels} channels, {resize.name}", net.conv(net.apply(ops.Concatenation(3), x, y), net.odd(20), 3)


def transformer_block(net: Draw) -> Drawn:
    heads, depth = net.between(1, 6), net.pick((16, 32, 64, net.between(3, 80)))
    x = net.input((net.pick((1, 1, 3)), net.between(1, 260), heads * depth))
    x = net.apply(ops.Add(), x, net.attention(net.layer_norm(x), None, heads))
    hidden = net.apply(ops.Gelu(), net.project(net.layer_norm(x), net.between(2, 4) * heads * depth))
    return f"{heads} heads of {depth}", net.apply(ops.Add(), x, net.project(hidden, heads * depth))


def text_encoder(net: Draw) -> Drawn:
    heads, depth, layers = net.between(1, 6), 4 * net.between(2, 16), net.between(1, 2)
    return f"{layers} x {heads} heads of {depth}", encoder(net, net.between(2, 200), heads * depth, heads, layers)


def decoder_block(net: Draw) -> Drawn:
    """New keys and values go into caches, to which groups of heads then attend."""
    groups, sharing, depth = net.between(1, 3), net.between(1, 4), net.pick((32, 64, net.between(4, 96)))
    tokens, held, width = net.pick((1, 1, net.between(2, 70))), net.between(80, 900), groups * sharing * depth
    x, mask, at = net.input((1, tokens, width)), net.input((tokens, 1, held)), net.input((4,), np.int32)
    power = net.apply(ops.Mean(keep_dims=True), net.apply(ops.Mul(), x, x), np.int32([2]))
    normal = net.apply(ops.Mul(), x, net.apply(ops.Rsqrt(), net.apply(ops.Add(), power, np.float32(1e-6))))
    news = [net.reshape(net.project(normal, groups * depth), 1, tokens, groups, depth) for _ in "kv"]
    caches = [net.apply(ops.DynamicUpdateSlice(), net.input((1, held, groups, depth)), new, at) for new in news]
    keys, values = (net.transpose(cache, 0, 2, 1, 3) for cache in caches)
    queries = net.transpose(net.reshape(net.project(normal, width), 1, tokens, groups, sharing * depth), 0, 2, 1, 3)
    scores = net.apply(ops.BatchMatmul(adj_y=True), net.reshape(queries, 1, groups, -1, depth), keys)
    scores = net.apply(ops.Add(), net.reshape(scores, groups, tokens, sharing, held), mask)
    shares = net.reshape(net.apply(ops.Softmax(beta=depth**-0.5), scores), 1, groups, -1, held)
    mixed = net.reshape(net.apply(ops.BatchMatmul(), shares, values), 1, groups, tokens, -1)
    y = net.project(net.reshape(net.transpose(mixed, 0, 2, 1, 3), *x.shape), width)
    return f"{groups} x {sharing} heads of {depth}, cache of {held}", [net.apply(ops.Add(), x, y), *caches]


def _built(layers: Callable[[Draw], Drawn], *types: str) -> Callable[[Draw, int], Model]:
    def draw(net: Draw, _: int) -> Model:
        dtype = net.pick(types)
        description, outputs = layers(net)
        shape = "x".join(map(str, net.graph(outputs).inputs[0].shape))
        return Model(f"{dtype} {shape} {description}", net.file(outputs, dtype))

    return draw


def _loop(net: Draw, _: int) -> Model:
    form = net.pick(("lstm", "gru")), net.between(2, 120), net.between(1, 150), net.between(2, 200), net.pick((0, 1))
    return Model("{} of {} steps from {} to {}".format(*form) + ", sequence" * form[-1], recurrent_model(*form))


def _operator(net: Draw, turn: int) -> Model:
    name, graph, inputs = stretched.draw(net.rng, turn)
    return Model(name, write(graph), inputs)


_FLOATS = "fp32", "fp32", "dynamic8", "int4"
_ANY = "fp32", "fp32", "fp32", "qs8", "qs8", "qs8", "qu8", "16x8", "fp16", "dynamic8"
_TYPES = {
    **dict.fromkeys((odd_channels, prime_image, strip, large_image, large_batch, large_kernel, dilated), _ANY),
    **dict.fromkeys((audio, tiny, pooling, gated, residual, hourglass), _ANY),
    grouped: ("fp32", "qs8"),
    fully_connected: (*_ANY, "int4", "int4"),
    transformer_block: (*_FLOATS, "qs8", "qs8", "16x8"),
    text_encoder: _FLOATS,
    decoder_block: _FLOATS,
}
KINDS = {layers.__name__.replace("_", "-"): _built(layers, *types) for layers, types in _TYPES.items()}
KINDS |= {"loop": _loop, "operator": _operator}


def kind_of(number: int) -> str:
    """Odd numbers go through the operators, and even ones through the other kinds."""
    return "operator" if number % 2 else list(KINDS)[number // 2 % (len(KINDS) - 1)]


def model(seed: int, number: int) -> Model:
    """It depends on nothing but the two numbers."""
    drawn = KINDS[kind_of(number)](Draw([seed, number]), number // 2)
    inputs = measure.random_inputs(drawn.content) if drawn.inputs is None else drawn.inputs
    return Model(f"{number} {kind_of(number)} {drawn.name}", drawn.content, inputs)
