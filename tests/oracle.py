"""Runs .tflite bytes on TFLite's reference kernels, in a child process because they can abort.

The oracle is tflite-runtime 2.14. LiteRT stands in for what 2.14 lacks, and where 2.14 is not installed; there a test
is skipped if its model has a node on which the two may differ.
"""

import atexit
import importlib
import importlib.util
import os
import pickle
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import product

import tflite

HAS_TFLITE_RUNTIME = importlib.util.find_spec("tflite_runtime") is not None

# Pairs of an operator and the kind of node that `_kind` gives. On these, LiteRT's reference has drifted from 2.14's:
_DRIFTED = {
    *product(["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"], ["UINT8"]),
    *product(["FULLY_CONNECTED", "BATCH_MATMUL", "MUL", "DIV", "LEAKY_RELU", "PRELU"], ["UINT8", "INT8", "INT16"]),
    *product(["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"], ["UINT8", "INT8", "INT16"]),
    *product(["TRANSPOSE_CONV", "ABS"], ["INT16"]),
    ("CUSTOM", "UINT8"),  # the order of detections with equal scores
}
# and on these, 2.14 runs but gives nonsense:
_BROKEN = {("SUM", "INT8"), ("FULLY_CONNECTED", "hybrid per channel")}

_TYPE_NAMES = {number: name for name, number in vars(tflite.TensorType).items() if name.isupper()}


class Refused(RuntimeError):
    """The oracle raised an error."""


class Died(RuntimeError):
    """The oracle aborted or crashed."""


def run(model, *inputs, tensors=None):
    """The outputs for `inputs`, which may have new shapes; or the values of the tensors with indices `tensors`."""
    return run_calls(model, [inputs], tensors=tensors)[0]


def run_calls(model, calls, tensors=None):
    """`run` for each list of inputs in `calls`, on one interpreter, so that state carries over."""
    model = bytes(model) if tensors is None else with_outputs(model, tensors)
    nodes = set(_nodes(model))
    if HAS_TFLITE_RUNTIME and not nodes & _BROKEN:
        with suppress(Refused):
            return _CHILD.ask("tflite_runtime", _with_first_versions(model), calls)
    elif drifted := nodes & _DRIFTED:
        import pytest

        pytest.skip(f"only LiteRT can run this model here, and it rounds {sorted(drifted)} differently")
    return _CHILD.ask("ai_edge_litert", model, calls)


def with_outputs(model, tensors):
    """The model with other outputs. Even told to preserve all tensors, 2.14 lets some operators overwrite an input."""
    copy = bytearray(model) + bytes(-len(model) % 4)
    graph = tflite.Model.GetRootAs(model).Subgraphs(0)._tab
    field = graph.Pos + graph.Offset(8)
    struct.pack_into("<I", copy, field, len(copy) - field)
    return bytes(copy) + struct.pack(f"<I{len(tensors)}i", len(tensors), *tensors)


def _with_first_versions(model):
    """2.14 refuses newer operator versions, though its kernels do not depend on the number."""
    copy = bytearray(model)
    root = tflite.Model.GetRootAs(copy)
    for code in map(root.OperatorCodes, range(root.OperatorCodesLength())):
        if offset := code._tab.Offset(8):
            first = 2 if code.BuiltinCode() == tflite.BuiltinOperator.BROADCAST_TO else 1
            struct.pack_into("<i", copy, code._tab.Pos + offset, first)
    return bytes(copy)


def _nodes(model):
    root = tflite.Model.GetRootAs(model)
    for graph in map(root.Subgraphs, range(root.SubgraphsLength())):
        for node in map(graph.Operators, range(graph.OperatorsLength())):
            name = tflite.opcode2name(root.OperatorCodes(node.OpcodeIndex()).BuiltinCode())
            if node.InputsLength() and node.OutputsLength():
                yield name, _kind(name, graph, node)


def _kind(name, graph, node):
    """The type of a built-in operator's first output, or of a custom operator's first input."""
    kind = _TYPE_NAMES[graph.Tensors(node.Inputs(0) if name == "CUSTOM" else node.Outputs(0)).Type()]
    if (name, kind) == ("FULLY_CONNECTED", "FLOAT32"):
        quantization = graph.Tensors(node.Inputs(1)).Quantization()
        return "hybrid per channel" if quantization and quantization.ScaleLength() > 1 else kind
    return kind


class _Child:
    """This file run as a program, started when needed and again after it dies."""

    def __init__(self):
        self.process, self.lock = None, threading.Lock()

    def ask(self, *request):
        with self.lock:
            if self.process is None:
                pipe, command = subprocess.PIPE, [sys.executable, "-P", __file__]
                self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            try:
                pickle.dump(request, self.process.stdin)
                self.process.stdin.flush()
                answer = pickle.load(self.process.stdout)
            except (EOFError, BrokenPipeError):
                raise Died(f"the oracle died with status {self.stop()}") from None
            except BaseException:  # an interrupt would leave this answer in the pipe for the next question
                self.stop()
                raise
        if isinstance(answer, str):
            raise Refused(answer)
        return answer

    def stop(self):
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.communicate()
            return process.returncode


_CHILD = _Child()
atexit.register(_CHILD.stop)


def _answer(package, model, calls):
    lite = importlib.import_module(f"{package}.interpreter")
    # Only LiteRT's default delegate has MediaPipe's operator, and the models that use it are float.
    resolver = "AUTO" if b"Convolution2DTransposeBias" in model else "BUILTIN_REF"
    interpreter = lite.Interpreter(
        model_content=model,
        num_threads=1,
        experimental_op_resolver_type=lite.OpResolverType[resolver],
    )
    wanted = [detail["index"] for detail in interpreter.get_output_details()]
    answers = []
    for inputs in calls:
        pairs = list(zip(interpreter.get_input_details(), inputs, strict=True))
        resized = [(detail, x) for detail, x in pairs if tuple(detail["shape"]) != x.shape]
        for detail, x in resized:
            interpreter.resize_tensor_input(detail["index"], x.shape)
        if resized or not answers:
            interpreter.allocate_tensors()
        for detail, x in pairs:
            interpreter.set_tensor(detail["index"], x)
        interpreter.invoke()
        answers.append([interpreter.get_tensor(index) for index in wanted])
    return answers


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever TFLite prints must stay out of the answers
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = _answer(*request)
        except (ValueError, RuntimeError) as error:
            answer = str(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
