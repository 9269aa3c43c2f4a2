"""Random models of the kinds that nobody tunes a runtime for. Each function draws one, and says what it drew."""

from collections.abc import Callable, Sequence

from litejit import ops
from litejit.graph import Tensor

from .layers import NONE, RELU, RELU6, Layers

Drawn = tuple[str, Tensor]

_PRIMES = (7, 13, 17, 23, 31, 43, 59, 71, 97, 113)


class Draw(Layers):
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


KINDS: dict[str, Callable[[Draw], Drawn]] = {
    kind.__name__.replace("_", "-"): kind
    for kind in (
        *(odd_channels, prime_image, strip, large_image, large_batch, large_kernel, dilated),
        *(grouped, audio, fully_connected, tiny, pooling, gated),
    )
}


def kind_of(number: int) -> str:
    return list(KINDS)[number % len(KINDS)]


def model(seed: int, number: int) -> tuple[str, bytes]:
    """A name and a file that depend on nothing but the two numbers."""
    net, kind = Draw([seed, number]), kind_of(number)
    dtype = net.pick(("fp32", "qs8") if kind == "grouped" else ("fp32", "fp32", "qs8", "qs8", "qu8"))
    description, y = KINDS[kind](net)
    shape = "x".join(map(str, net.graph(y).inputs[0].shape))
    return f"{number} {kind} {dtype} {shape} {description}", net.file(y, dtype)
