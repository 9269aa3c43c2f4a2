"""The quantizer's stages, each against what it claims."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from litejit import ops
from litejit.format import Builder, read, write
from litejit.graph import Module, Quantization, Tensor
from litejit.media.progress import no_progress
from litejit.ops.dtypes import FLOAT32, INT8, UINT8
from litejit.quant.calibrate import calibrate
from litejit.quant.chains import find_chains
from litejit.quant.data import CalibrationData
from litejit.quant.equalize import equalize
from litejit.quant.histogram import Histogram
from litejit.quant.layers import Layer
from litejit.quant.ranges import choose_ranges
from litejit.quant.rounding import fit
from litejit.quant.running import IncrementalRunner, Tracer
from litejit.quant.schemes import SCHEMES
from litejit.quant.sensitivity import gradients
from litejit.quant.swish import decompose_swishes, swishes
from litejit.quant.widening import fewest
from tests.quant import networks
from tests.quant.networks import RELU, Network, inputs


def observe(content):
    module = read(content)
    return calibrate(module, CalibrationData(module, inputs(12)), SCHEMES["qs8"], no_progress).observed


def test_histogram_keeps_moments_while_its_bins_slide():
    rng = np.random.default_rng(0)
    batches = [np.float32(rng.normal([1, -20], [1, 5], (500, 2)) * size) for size in (1e-3, 1, 30)]
    histogram = Histogram(Tensor("x", FLOAT32, (500, 2)))
    for batch in batches:
        histogram.add(batch, rng)
    found, values = histogram.distribution(), np.concatenate(batches)
    assert_allclose(found.power, (values**2).mean(axis=0), rtol=0.02)
    assert_allclose([found.low, found.high], [values.min(axis=0), np.maximum(values.max(axis=0), 0)])


@pytest.mark.parametrize("name", ["classifier", "uneven_excite", "with_sine", "enlarging"])
def test_gradient_matches_a_finite_difference(name):
    module = read(getattr(networks, name)())
    observed = observe(write(module))
    graph, [y], trace = observed.graph, observed.results, Tracer(module, observed.graph)
    x, direction = inputs(2)[:, None]
    found = dict(gradients(graph, [y], trace([x]), np.random.default_rng(0)))
    change = (trace([x + 1e-3 * direction])[y] - trace([x - 1e-3 * direction])[y]) / 2e-3
    assert (found[graph.inputs[0]] * direction).sum() == pytest.approx((found[y] * change).sum(), rel=0.05)


@pytest.mark.parametrize("dtype", [INT8, UINT8], ids=str)
@pytest.mark.parametrize(
    "name", ["classifier", "uneven_relu", "uneven_excite", "uneven_swish", "uneven_silu", "branches", "enlarging"]
)
def test_equalizing_and_opening_keep_the_function(name, dtype):
    source = getattr(networks, name)()
    observed = observe(source)
    for start in observed, decompose_swishes(observed, [layer.output for layer in swishes(observed)]):
        assert networks.snr(source, write(replace(equalize(start, dtype).graph, tensors=()))) > 90


BETWEEN = {
    "ReLU": (lambda net, x: net.apply(ops.Relu(), x), True),
    "residual": (lambda net, x: net.apply(ops.Add(), x, net.conv(x, 12)), True),
    "mean over the image": (lambda net, x: net.mean(x, keep_dims=True), True),
    "square": (lambda net, x: net.apply(ops.Mul(), x, x), False),
    "product with its own ReLU": (lambda net, x: net.apply(ops.Mul(), x, net.apply(ops.Relu(), x)), False),
    "added constant": (lambda net, x: net.apply(ops.Add(), x, net.draw(12)), False),
    "transpose": (lambda net, x: net.apply(ops.Transpose(), x, np.int32([0, 1, 3, 2])), False),
    "tanh": (lambda net, x: net.apply(ops.Tanh(), x), False),
}


@pytest.mark.parametrize(("between", "passes"), BETWEEN.values(), ids=BETWEEN)
def test_gains_pass_only_where_they_can_be_undone(between, passes):
    net = Network()
    x = net.conv(net.x, 12)
    assert any(x in chain.tensors for chain in find_chains(net.graph(net.conv(between(net, x), 4)))) == passes


def test_range_leaves_out_what_hard_swish_ignores():
    net = Network()
    x = net.conv(net.x, 8, gains=5)
    observed = observe(net.file(net.conv(net.apply(ops.HardSwish(), x), 4)))
    x = observed.graph.nodes[0].output
    assert observed.seen[x].low.min() < -15
    assert -3.5 < choose_ranges(observed)[x].low < -2.5


def test_fitting_beats_nearest_rounding_on_new_inputs():
    """The inputs are correlated and off centre, as activations are."""
    net = Network()
    layer = Layer.of(net.graph(net.conv(net.conv(net.x, 32, RELU), 8, kernel=3)).nodes[1])
    x = replace(layer.source, dtype=INT8, quantization=Quantization.of(0.05, -128))
    steps = np.abs(inputs(16) @ net.draw(3, 32) * 20).round().clip(0, 255)[:, None]
    exact, stored = np.float32(0.05 * steps), (steps - 128).astype(INT8)

    def error(node):
        weights, bias = (ops.dequantize(tensor.value, tensor) for tensor in node.inputs[1:])
        found = ops.evaluate(layer.node, [exact[-1], weights, bias])[0]
        return np.square(
            found - ops.evaluate(layer.node, [exact[-1], *(t.value for t in layer.node.inputs[1:])])[0]
        ).mean()

    fitted = fit(layer, x, exact[:-1], stored[:-1], lambda each: each.grid(x))
    assert error(fitted.layer.integer_node(x, fitted.grid)) < 0.3 * error(layer.integer_node(x, layer.grid(x)))


def test_fitting_follows_the_positions_that_matter():
    """One token in 16 decides the result, and its values have a mean of their own."""
    net = Network()
    layer = Layer.of(net.graph(net.dense(net.input((16, 64)), 8)).nodes[0])
    x, sample = layer.source, net.draw(40, 16, 64)
    sample[:, 0] = 3 * net.draw(64) + 0.1 * sample[:, 0]
    sample[:, 1:] *= 3

    def error(importance):
        found = fit(layer, x, sample[8:], sample[8:], lambda each: each.grid(x, 4, False), importance).layer
        return np.square(sample[:8, 0] @ (found.rows - layer.rows).T + found.bias - layer.bias).mean()

    assert error(np.eye(16)[0]) < 0.5 * error(None)


def test_a_sample_goes_through_a_mean_as_each_runtime_rounds_it():
    """The sum is 0.4 of a step, which the reference rounds up to a half and then to 1."""
    builder = Builder()
    x = builder.input((1, 7, 7, 1), INT8, Quantization.of(1))
    graph = builder.graph(y := builder.apply(ops.Mean(), x, np.int32([1, 2]), quantization=Quantization.of(10 / 49)))
    values = (np.arange(49) < 4).astype(INT8).reshape(x.shape)
    walk = IncrementalRunner(Module((graph,)), [{x: values}, {x: values}], lambda _: True)
    assert [each.item() for each in walk.reach(y, graph.nodes)] == [1, 0]


def test_a_product_with_a_number_rounds_nothing_again():
    observed = observe(networks.uneven_excite())
    [gate] = [node for node in observed.graph.nodes if isinstance(node.op, ops.Mul) and len(node.operands) == 1]
    ranges = choose_ranges(observed)
    assert ranges[gate.output].high == pytest.approx(ranges[gate.operands[0]].high / 6)


@pytest.mark.parametrize(("needed", "expected"), [(1, 1), (2, 2), (7, 7), (20, 20), (21, 20)])
def test_fewest(needed, expected):
    assert fewest(20, lambda count: count, lambda count: count >= needed) == expected
