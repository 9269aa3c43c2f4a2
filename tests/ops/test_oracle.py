import numpy as np
import pytest

from litejit import format, ops
from litejit.graph import Quantization
from tests import oracle


def test_intermediates_are_not_overwritten():
    builder, values = format.Builder(), np.float32([[1, 2, 3]])
    logits = builder.apply(ops.Neg(), builder.input(values.shape))
    model = format.write(builder.graph(builder.apply(ops.Softmax(), builder.apply(ops.Add(), logits, values))))
    np.testing.assert_array_equal(oracle.run(model, values, tensors=[logits.index])[0], -values)


def test_oracle_is_restarted_after_it_aborts():
    def add(scale):
        builder = format.Builder()
        x = builder.input((1,), "int8", Quantization.of(1))
        graph = builder.graph(builder.apply(ops.Add(), x, x, quantization=Quantization.of(scale)))
        return oracle.run(format.write(graph), np.int8([3]))

    with pytest.raises(oracle.Died):
        add(1e-9)
    assert add(1)[0] == 6
