"""Depth multipliers and narrow groups on the depthwise kernel."""

import numpy as np
import pytest

from litejit import ops
from litejit.codegen.isa import x86
from litejit.format import Builder
from tests.cases.weighted import Layer
from tests.delegate import harness
from tests.delegate.methods.layers import check, labels, layer_case

LAYERS = {
    "multiplier": ("depthwise", "uint8", Layer(depth=9, multiplier=5, dilation=(2, 2), batch=2)),
    "one row": ("depthwise", "float32", Layer(size=(1, 30), depth=4, multiplier=2, kernel=(1, 3))),
    "groups of four": ("conv", "int8", Layer(depth=36, channels=36, groups=9)),
    "groups of three into one": ("conv", "uint8", Layer(depth=57, channels=19, groups=19, stride=(2, 2))),
    "pointwise groups": ("conv", "float32", Layer(depth=40, channels=20, groups=20, kernel=(1, 1))),
}


@pytest.mark.parametrize(("family", "kind", "layer"), LAYERS.values(), ids=LAYERS)
def test_narrow_groups(isa, family, kind, layer):
    case = layer_case(family, kind, layer)
    assert "depthwise" in labels(case.graph, x86.AVX512_VNNI)
    check(case, isa)


@pytest.mark.parametrize("kind", ["int8", "float32"])
def test_groups_of_half_a_vector_stay_on_the_matrix_kernel(isa, kind):
    case = layer_case("conv", kind, Layer(depth=24, channels=24, groups=3))
    assert "gemm" in labels(case.graph, isa)
    check(case, isa)


def test_layers_may_share_weights_in_different_groups(isa):
    builder = Builder()
    weights = builder.constant(np.random.default_rng(0).standard_normal((32, 1, 1, 8), np.float32))
    images = [builder.input((1, 9, 9, depth)) for depth in (8, 16, 32)]
    harness.check(builder.graph([builder.apply(ops.Conv2D(stride_h=1, stride_w=1), x, weights) for x in images]), isa)
