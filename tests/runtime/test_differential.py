"""Our Interpreter and TFLite's go through the same calls, and give the same results and exception types."""

import importlib
import importlib.util

import numpy as np
import pytest

from litejit.api import compat
from tests.runtime import graphs

PACKAGES = [name for name in ("tflite_runtime", "ai_edge_litert") if importlib.util.find_spec(name)]
IMAGE = np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 3), np.int8)
ROW = np.float32([[1, -2, 3, -4]])
SCORES = 10


def script(model, *lines):
    return model, lines


# Each line is evaluated with `it` the interpreter, `tflite` its module and `kept` a list that keeps values alive.
SCRIPTS = {
    "details": script(
        graphs.classifier,
        "it.get_input_details(), it.get_output_details()",
        "it.get_tensor_details()[:11], it._get_ops_details()",
        "it._get_tensor_details(1, 0), it._get_op_details(2)",
        "it.get_signature_list(), it._get_full_signature_list()",
        "it.allocate_tensors()",
        "it.get_input_details(), it.get_output_details(), it.get_tensor_details()[:11]",
    ),
    "the wrapper": script(
        graphs.classifier,
        "it._interpreter.NumNodes(), it._interpreter.NodeName(1), it._interpreter.TensorName(3, 0)",
        "it._interpreter.NodeInputs(0), it._interpreter.NodeOutputs(0), it._interpreter.TensorSize(0, 0)",
        "it._interpreter.InputIndices(), it._interpreter.OutputIndices(), it._interpreter.TensorType(0, 0)",
        "it._interpreter.TensorQuantization(0, 0), it._interpreter.TensorSizeSignature(0, 0)",
        "it._interpreter.NodeInputs(99)",
    ),
    "before allocation": script(
        graphs.classifier,
        "it.set_tensor(0, IMAGE)",
        "it.get_tensor(0)",
        "it.tensor(0)()",
        "it.get_tensor(SCORES)",
        "it.get_tensor(1)",
        "it.invoke()",
    ),
    "setting": script(
        graphs.classifier,
        "it.allocate_tensors()",
        "it.invoke()",
        "it.set_tensor(0, IMAGE.astype(np.uint8))",
        "it.set_tensor(0, IMAGE.tolist())",
        "it.set_tensor(0, IMAGE[0])",
        "it.set_tensor(0, IMAGE[:, :1])",
        "it.set_tensor(0, np.asfortranarray(IMAGE)), it.get_tensor(0)",
        "it.set_tensor(0, IMAGE[:, ::-1]), it.get_tensor(0)",
        "it.set_tensor(np.int64(0), list(IMAGE)), it.get_tensor(np.int32(0))",
        "it.allocate_tensors(), it.get_tensor(0)",
        "it.invoke(), it.get_tensor(SCORES)",
        "[it.get_tensor(SCORES).flags[flag] for flag in ('OWNDATA', 'WRITEABLE', 'C_CONTIGUOUS')]",
    ),
    "bad indices": script(
        graphs.classifier,
        "it.allocate_tensors()",
        *(f"it.get_tensor({index})" for index in ("-1", "999", "'image'", "0, 7", "0, -1")),
        *(f"it.set_tensor({index}, IMAGE)" for index in ("-1", "999", "'image'")),
        "it.tensor(999)()",
        "it.resize_tensor_input(999, [1])",
    ),
    "views": script(
        graphs.classifier,
        "it.allocate_tensors()",
        "np.copyto(it.tensor(0)(), IMAGE), it.invoke(), it.tensor(SCORES)().copy()",
        "kept.append(it.tensor(0)()[0, 1:])",
        "it._safe_to_run()",
        "it.invoke()",
        "it.allocate_tensors()",
        "it.resize_tensor_input(0, [1, 8, 8, 3])",
        "it.set_tensor(0, -IMAGE), it.get_tensor(0), kept[0].copy()",
        "kept.clear(), it._safe_to_run(), it.invoke(), it.get_tensor(SCORES)",
    ),
    "resizing": script(
        graphs.calculator,
        "it.allocate_tensors()",
        "it.resize_tensor_input(0, [1, 4]), it.invoke()",
        "it.resize_tensor_input(0, [1, 5], strict=True)",
        "it.resize_tensor_input(0, [1, 1, 4], strict=True)",
        "it.resize_tensor_input(0, [None, 4])",
        "it.resize_tensor_input(0, [[3, 4]])",
        "it.resize_tensor_input(0, np.int64([3, 4]), strict=True)",
        "it.get_input_details(), it.get_output_details()",
        "it.invoke()",
        "it.allocate_tensors(), it.get_output_details(), it.get_tensor_details()",
        "it.set_tensor(0, ROW)",
        "it.set_tensor(0, np.tile(ROW, (3, 1))), it.set_tensor(1, -ROW), it.invoke(), it.get_tensor(3)",
        "it.resize_tensor_input(1, [2, 4]), it.allocate_tensors()",
    ),
    "an open length": script(
        graphs.audio,
        "it.resize_tensor_input(0, [1, 1, 48, 4], strict=True), it.allocate_tensors(), it.get_output_details()",
        "it.set_tensor(0, IMAGE.reshape(1, 1, 48, 4)), it.invoke(), it.get_tensor(3)",
    ),
    "scalars": script(
        lambda: graphs.chain((), (graphs.ops.Abs(),)),
        "it.allocate_tensors(), it.get_input_details()",
        "it.set_tensor(0, np.float32(-2)), it.invoke(), it.get_tensor(1)",
    ),
    "signatures": script(
        graphs.calculator,
        "it.get_signature_list(), it._get_full_signature_list()",
        "it.get_signature_runner()",
        "it.get_signature_runner('divide')",
        "kept.append(it.get_signature_runner('multiply'))",
        "kept[0].get_input_details(), kept[0].get_output_details()",
        "kept[0](x=ROW, y=ROW + 1)",
        "kept[0](x=np.tile(ROW, (2, 1)), y=np.tile(-ROW, (2, 1))), kept[0].get_output_details()",
        "it.get_tensor(2, 1)",
        "kept[0](x=ROW)",
        "kept[0](x=ROW, z=ROW)",
        "kept[0](x=ROW, y=ROW.astype(np.float64))",
        "it.get_signature_runner('subtract')(x=ROW, y=-ROW)",
    ),
    "no signatures": script(graphs.dense, "it.get_signature_list()", "it.get_signature_runner()"),
    "resource variables": script(
        graphs.accumulator,
        "it.allocate_tensors()",
        *["it.set_tensor(0, ROW), it.invoke(), it.get_tensor(4)", "it.reset_all_variables()"] * 3,
    ),
    "control flow": script(
        graphs.branching,
        "it.allocate_tensors()",
        *(
            f"it.set_tensor(0, np.array([{flag}])), it.set_tensor(1, np.float32([3])), it.invoke(), it.get_tensor(2)"
            for flag in (True, False)
        ),
    ),
    "an unknown custom operator": script(
        lambda: graphs.with_custom("Missing"), "it.get_input_details()", "it.allocate_tensors()"
    ),
    "constructors": script(
        graphs.classifier,
        "tflite.Interpreter()",
        "tflite.Interpreter('nowhere.tflite')",
        "tflite.Interpreter('nowhere.tflite', content)",
        "tflite.Interpreter(model_content=b'not a model at all')",
        *(f"tflite.Interpreter(None, content, None, {threads})" for threads in ("2.0", "'2'", "-2")),
        "tflite.Interpreter(None, content, None, 1, 2)",
        "tflite.InterpreterWithCustomOps(model_content=content).get_input_details()",
        "[(resolver.name, resolver.value) for resolver in tflite.OpResolverType]",
    ),
}


def described(value):
    """Plain data that also records types, less the keys that only LiteRT has."""
    if isinstance(value, dict):
        newer = "block_size", "operand_types", "result_types"
        return [(key, described(item)) for key, item in value.items() if key not in newer]
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return type(value), value


def play(tflite, content, lines, **options):
    names = {
        "tflite": tflite,
        "content": content,
        "it": tflite.Interpreter(model_content=content, **options),
        "kept": [],
    }
    scope = globals() | names
    for line in lines:
        try:
            yield described(eval(line, scope))
        except (ValueError, RuntimeError, TypeError) as error:
            yield type(error)


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize(("model", "lines"), SCRIPTS.values(), ids=SCRIPTS)
def test_the_same_calls_give_the_same_outcomes(model, lines, package):
    tflite = importlib.import_module(f"{package}.interpreter")
    theirs = play(tflite, model(), lines, experimental_op_resolver_type=tflite.OpResolverType.BUILTIN_REF)
    for line, ours, expected in zip(lines, play(compat, model(), lines), theirs, strict=True):
        assert ours == expected, line


def test_variable_tensors_keep_and_reset_their_state_alike(shared):
    content = (shared / "corpus/models/dtln_noise_suppression_qs8.tflite").read_bytes()
    output = compat.Interpreter(model_content=content).get_output_details()[0]["index"]
    call = f"it.set_tensor(0, np.resize(IMAGE, (1, 1, 257))), it.invoke(), it.get_tensor({output})"
    lines = "it.allocate_tensors()", call, call, "it.allocate_tensors()", call, "it.reset_all_variables()", call
    tflite = pytest.importorskip("tflite_runtime.interpreter", reason="LiteRT rounds FULLY_CONNECTED differently")
    theirs = list(play(tflite, content, lines, experimental_op_resolver_type=tflite.OpResolverType.BUILTIN_REF))
    assert theirs[1] == theirs[6] != theirs[2]
    assert list(play(compat, content, lines)) == theirs
