import numpy as np
import pytest

from litejit import ops
from litejit.format import Builder
from litejit.graph import Quantization
from tests.delegate import harness
from tests.delegate.elementwise.chains import labels
from tests.delegate.patterns import nets
from tests.reference import Reference

pytestmark = pytest.mark.two_isas

EPSILON = np.float32(1e-3)
RELU = {"fused_activation_function": ops.Activation.RELU}


class Net(nets.Net):
    def __init__(self, shape, axis=-1):
        super().__init__()
        self.x, self.axis = self.source(*shape), np.int32([axis])
        self.gamma, self.beta = self.weights(shape[-1]), self.weights(shape[-1])

    def mean(self, x, keep_dims=True):
        return self.apply(ops.Mean(keep_dims=keep_dims), x, self.axis)


def keras(n):
    mean = n.mean(n.x)
    gain = n.Mul(n.Rsqrt(n.Add(n.mean(n.SquaredDifference(n.x, mean)), EPSILON)), n.gamma)
    return n.Add(n.Mul(n.x, gain), n.Sub(n.beta, n.Mul(mean, gain)))


def pytorch(n):
    def column(x):
        return n.Reshape(x, np.int32([*n.x.shape[:-1], 1]))

    mean = n.mean(n.x, False)
    inverse = n.Rsqrt(n.Add(n.mean(n.SquaredDifference(n.x, column(mean)), False), EPSILON))
    normal = n.Add(n.Mul(n.x, column(inverse)), column(n.Sub(np.float32(0), n.Mul(inverse, mean))))
    return n.Add(n.Mul(normal, n.gamma), n.beta)


def onnx(n):
    centred = n.Sub(n.x, n.mean(n.x))
    return n.Div(centred, n.Sqrt(n.Add(n.mean(n.Pow(centred, np.float32(2))), EPSILON)))


def rms(n):
    return n.Mul(n.gamma, n.Mul(n.x, n.Rsqrt(n.Add(EPSILON, n.mean(n.Mul(n.x, n.x))))))


def keras3(n):
    centred = n.Sub(n.x, mean := n.mean(n.x))
    variance = n.Sub(n.mean(n.SquaredDifference(n.x, mean)), n.Square(n.mean(centred)), **RELU)
    return n.Mul(centred, n.Mul(n.Rsqrt(n.Add(variance, EPSILON)), n.gamma))


def flax(n, count=None):
    def mean(x):
        return n.Div(n.Sum(x, n.axis, keep_dims=True), np.float32(count or x.shape[-1]))

    centre = mean(n.x)
    variance = n.Maximum(np.float32(0), n.Sub(mean(n.Mul(n.x, n.x)), n.Mul(centre, centre)))
    return n.Add(n.Mul(n.Sub(n.x, centre), n.Mul(n.Rsqrt(n.Add(variance, EPSILON)), n.gamma)), n.beta)


def summed(n):
    total = n.Sum(n.Square(n.x), n.axis, keep_dims=True)
    return n.Mul(n.x, n.Rsqrt(n.Add(n.Mul(total, np.float32(0.01)), EPSILON)))


def unit_length(n):
    return n.Mul(n.x, n.Rsqrt(n.Add(n.Sum(n.Mul(n.x, n.x), n.axis, keep_dims=True), EPSILON)))


@pytest.mark.parametrize(
    ("form", "channels"),
    [(keras, 5), (pytorch, 333), (onnx, 600), (rms, 16), (keras3, 37), (flax, 37), (summed, 37), (unit_length, 37)],
)
def test_a_norm_is_one_step(form, channels, isa):
    net = Net((2, 19, channels))
    graph = net.graph(form(net))
    harness.check(graph, isa, [harness.random_inputs(graph)[0] + 3])
    assert len(labels(graph)) == 1


@pytest.mark.parametrize("form", [keras, rms])
def test_statistics_along_another_axis_are_no_norm(form, isa):
    net = Net((6, 6, 6), axis=1)
    graph = net.graph(form(net))
    harness.check(graph, isa, threads=1)
    assert len(labels(graph)) > 1


def test_a_sum_over_another_count_is_no_mean(isa):
    net = Net((3, 20))
    harness.check(net.graph(flax(net, count=21)), isa, threads=1)


def test_statistics_that_meet_columns_are_no_norm(isa):
    net = Net((6, 6))
    graph = net.graph(net.Mul(net.x, net.Rsqrt(net.Add(net.mean(net.Square(net.x), False), EPSILON))))
    harness.check(graph, isa, threads=1)


def test_an_inner_tensor_that_is_read_elsewhere_is_still_made(isa):
    net = Net((4, 20))
    variance = net.mean(net.Square(net.x))
    harness.check(net.graph([net.Mul(net.x, net.Rsqrt(net.Add(variance, EPSILON))), variance]), isa, threads=1)


@pytest.mark.parametrize("by_tanh", [False, True])
def test_gelu_after_a_dynamic_range_layer_is_far_closer_than_that_layer(by_tanh, isa):
    b = Builder()
    weights = b.constant(np.int8([[1], [-1]]), Quantization.of(1))  # which quantizes each row exactly
    graph = b.graph(b.apply(ops.Gelu(by_tanh), b.apply(ops.FullyConnected(), b.input((999, 1)), weights)))
    x = np.append(np.linspace(0, 9, 996), [1e4, 1e20, np.nan]).astype("float32")[:, None]
    (actual,), (expected,) = harness.run(graph, isa, [x]), Reference(harness._module(graph))(x)
    assert (np.abs(actual - expected)[:-1] <= 1e-4 * x[:-1]).all()
    assert np.isnan(actual[-1]).all()
