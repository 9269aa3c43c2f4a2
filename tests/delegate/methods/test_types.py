"""float16 tensors around each method, int4 weights, and denormals."""

import numpy as np
import pytest

from litejit import format, ops
from litejit.codegen.isa import select
from litejit.graph import Quantization
from tests import oracle
from tests.delegate import harness
from tests.delegate.networks import Network
from tests.delegate.targets import BEST
from tests.ops.test_references import pack_weights_as_int4


def _halves(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float16)


NETWORKS = {
    "Winograd": ((1, 9, 8, 64), lambda net: net.conv(64, (3, 3))),
    "depth multiplier": ((1, 5, 6, 16), lambda net: net.depthwise(multiplier=2)),
    "matrix product": ((2, 5, 6), lambda net: net.apply(ops.BatchMatmul(adj_y=True), net.x)),
    "transposed": (
        (1, 4, 5, 6),
        lambda net: net.apply(ops.Convolution2DTransposeBias(ops.Padding.VALID, 2, 3), _halves(3, 3, 2, 6), _halves(3)),
    ),
}


@pytest.mark.parametrize(("shape", "build"), NETWORKS.values(), ids=NETWORKS)
def test_float16_tensors(isa, shape, build):
    harness.check(build(Network(shape, "float16")).graph(), isa, tolerance=1e-3)


def test_int4_weights(isa):
    net = Network((1, 5, 6, 8), "int8")
    weights = net.builder.constant(net.random.integers(-7, 8, (20, 3, 3, 8), "int8"), Quantization.of(0.03))
    bias = net.builder.constant(np.arange(20, dtype=np.int32), Quantization.of(0.001))
    model = pack_weights_as_int4(format.write(net.apply(ops.Conv2D(), weights, bias).graph()))
    inputs = harness.random_inputs(net.graph())
    harness.check(format.read(model), isa, inputs, oracle.run(model, *inputs) if oracle.HAS_TFLITE_RUNTIME else None)


@pytest.mark.skipif(BEST.architecture != "x86_64", reason="denormals are slow, and so flushed, only on x86")
@pytest.mark.parametrize("name", [BEST.name, "portable"])
def test_denormals_count_as_zero_only_during_the_call(name):
    graph = Network((1, 2), "float32").apply(ops.FullyConnected(), np.eye(2, dtype=np.float32)).graph()
    x = np.float32([[1e-40, 2e-38]])
    np.testing.assert_array_equal(harness.run(graph, select(name), [x])[0], [[0, x[0, 1]]])
    assert (x * np.float32(2))[0, 0] > 0
