import numpy as np
import pytest
from numpy.testing import assert_allclose

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import Quantization, Tensor
from tests import oracle


def test_an_output_is_like_the_first_input_unless_told_otherwise():
    builder = Builder()
    x = builder.input((2, 6), np.int8, Quantization.of(0.5))
    reshaped = builder.apply(ops.Reshape(), x, builder.constant([3, -1]))
    real = builder.apply(ops.Dequantize(), reshaped, dtype=np.float32)
    assert (reshaped.shape, reshaped.dtype, reshaped.quantization) == ((3, 4), np.int8, x.quantization)
    assert (real.dtype, real.quantization) == (np.float32, None)
    assert [tensor.index for tensor in builder.graph(real).tensors] == [0, 1, 2, 3]


def test_a_node_with_several_outputs():
    builder = Builder()
    x = builder.input((2, 6))
    parts = builder.node(ops.Split(num_splits=3), [np.array(1, np.int32), x], [Tensor("", x.dtype, ())] * 3)
    assert [part.shape for part in parts] == [(2, 2)] * 3
    assert len({part.name for part in parts}) == 3


def test_a_constant_is_a_copy():
    values = np.zeros(3)
    constant = Builder().constant(values)
    values[0] = 1
    assert not constant.value.any()


def test_a_node_is_checked_as_it_is_added():
    builder = Builder()
    with pytest.raises(ValueError, match=r"node 0 \(ADD\)"):
        builder.apply(ops.Add(), builder.input((2, 3)), builder.input((2, 4)))


def test_batch_norm():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 3, 3, 5), np.float32)
    mean, variance, gamma, beta = rng.uniform(0.5, 2, (4, 5))
    builder = Builder()
    y = builder.batch_norm(builder.input(x.shape), mean, variance, gamma, beta, 0.01, ops.Activation.RELU)
    expected = np.maximum(gamma * (x - mean) / np.sqrt(variance + 0.01) + beta, 0)
    assert_allclose(oracle.run(write(builder.graph(y)), x)[0], expected, atol=1e-5)
