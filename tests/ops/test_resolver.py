"""Whatever the installed LiteRT runs, litejit runs. docs/operators.md gives the exceptions."""

import flatbuffers
import pytest
from ai_edge_litert import schema_py_generated as schema

from litejit import ops
from tests import oracle
from tests.ops import probe

BUILTINS = {name: code for name, code in vars(schema.BuiltinOperator).items() if name.isupper() and name != "CUSTOM"}
CUSTOM = ("AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess", "aeq.hadamard_rotation")


def has_kernel(name):
    """LiteRT looks for the kernel of each operator that a file names, whether or not a node uses it."""
    model = schema.ModelT()
    model.version, model.buffers, model.subgraphs = 3, [schema.BufferT()], [schema.SubGraphT()]
    model.subgraphs[0].tensors, model.subgraphs[0].operators = [], []
    for version in 1, 2:  # some have no first version
        code = schema.OperatorCodeT()
        code.builtinCode, code.deprecatedBuiltinCode, code.version = BUILTINS[name], min(BUILTINS[name], 127), version
        model.operatorCodes, builder = [code], flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        try:
            return bool(oracle.ask(oracle.PLAIN, bytes(builder.Output()), [[]]))
        except oracle.Refused as error:
            assert "Didn't find op" in str(error)
    return False


def test_litejit_has_every_operator_that_litert_has():
    with_kernels = set(filter(has_kernel, BUILTINS))
    assert {"ADD", "BROADCAST_TO", "STABLEHLO_COMPOSITE"} <= with_kernels
    assert with_kernels.union(CUSTOM) - ops.OPERATORS.keys() == set()


@pytest.mark.parametrize("name", probe.operators())
def test_litejit_has_every_type_that_litert_has(name):
    assert probe.gaps(name) == {}


def test_the_probe_finds_a_missing_type(monkeypatch):
    monkeypatch.setattr(ops.Mul, "types", tuple(dtype for dtype in ops.Mul.types if dtype != "int64"))
    assert list(probe.gaps("MUL")) == ["int64"]
