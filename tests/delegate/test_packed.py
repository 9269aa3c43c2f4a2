"""A tensor of 4 bits never holds a value outside its range."""

from dataclasses import replace

import numpy as np
import pytest

import litejit
from litejit import ops
from litejit.format import Builder, read, write
from litejit.graph import Module, Quantization
from litejit.quant.editing import substitute
from tests.cases import CASES
from tests.delegate import harness
from tests.reference import Reference

GIVING_INT8 = {
    case.graph.nodes[0].op.name: case
    for name, case in CASES.items()
    if "/int8/" in name and len(case.graph.nodes) == 1 and case.graph.outputs[0].dtype == np.int8
}


@pytest.mark.parametrize("inputs_too", [False, True])
@pytest.mark.parametrize("case", GIVING_INT8.values(), ids=GIVING_INT8)
def test_an_operator_refuses_an_int4_output_or_stays_in_range(case, inputs_too):
    def narrowed(tensor):
        return replace(tensor, bits=4, quantization=tensor.quantization and Quantization.of(tensor.quant.scale))

    ends = case.graph.outputs + case.graph.inputs * inputs_too
    graph = substitute(case.graph, {tensor: narrowed(tensor) for tensor in ends if tensor.dtype == np.int8})
    arrays = [x >> 4 if tensor.bits else x for x, tensor in zip(case.inputs, graph.inputs, strict=True)]
    try:
        y = Reference(read(write(graph)))(*arrays)[0]
    except ValueError as error:
        assert "int4" in str(error)
    else:
        assert ((y >= -8) & (y <= 7)).all()


def test_int4_between_two_conversions_clamps(isa):
    builder = Builder()
    x = builder.apply(ops.Reshape(new_shape=(2, 2)), builder.input((4,)))
    narrow = builder.apply(ops.Quantize(), x, dtype=np.int8, quantization=Quantization.of(1), bits=4)
    wide = builder.apply(ops.Quantize(), narrow, dtype=np.int8, quantization=Quantization.of(0.5))
    again = builder.apply(ops.Quantize(), wide, quantization=Quantization.of(0.5, -2), bits=4)
    graph = builder.graph([builder.apply(ops.Dequantize(), narrow, dtype=np.float32), again])
    expected = [np.float32([[-8, 3], [7, 7]]), np.int8([[-8, 4], [7, 7]])]
    harness.check(Module((graph,)), isa, [np.float32([-20, 3, 7, 20])], expected, tolerance=0)


def test_an_input_out_of_range_is_refused():
    model = litejit.load(CASES["dequantize/int4/an input"].model)
    with pytest.raises(ValueError, match=r"int4.* was given values from 8 to 8"):
        model(np.full(model.inputs[0].shape, 8, np.int8))


def test_details_report_the_block_size():
    interpreter = litejit.Interpreter(model_content=CASES["fully_connected/hybrid/blocks of int4 in runs"].model)
    sizes = [detail["quantization_parameters"]["block_size"] for detail in interpreter.get_tensor_details()]
    assert sorted(sizes) == [0, 0, 0, 0, 32]
