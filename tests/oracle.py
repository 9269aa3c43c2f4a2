"""Runs .tflite bytes on TFLite's reference kernels, in a child process because they can abort.

The oracle is tflite-runtime 2.14. LiteRT stands in for operators that 2.14 lacks, and where 2.14 is not installed;
there a test is skipped if its model has a node on which the two may differ.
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

import tflite

HAS_TFLITE_RUNTIME = importlib.util.find_spec("tflite_runtime") is not None

# Operators whose rounding LiteRT's reference has changed, with the input types for which it has.
_QUANTIZED = {tflite.TensorType.UINT8, tflite.TensorType.INT8, tflite.TensorType.INT16}
_DRIFTED = {
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"], frozenset([tflite.TensorType.UINT8])),
    **dict.fromkeys(["FULLY_CONNECTED", "BATCH_MATMUL", "MUL", "DIV", "LEAKY_RELU", "PRELU"], _QUANTIZED),
    **dict.fromkeys(["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"], _QUANTIZED),
}


class Refused(RuntimeError):
    """The oracle raised an error or died."""


def run(model, *inputs, tensors=None):
    """The outputs for `inputs`, which may have new shapes; or the values of the tensors with indices `tensors`."""
    return run_calls(model, [inputs], tensors=tensors)[0]


def run_calls(model, calls, tensors=None):
    """`run` for each list of inputs in `calls`, on one interpreter, so that state carries over."""
    model = _as_version_1(model)
    if not HAS_TFLITE_RUNTIME and (names := _drifted(model)):
        import pytest

        pytest.skip(f"tflite-runtime is not installed, and LiteRT rounds {', '.join(sorted(names))} differently")
    if HAS_TFLITE_RUNTIME:
        try:
            return _CHILD.ask("tflite_runtime", model, calls, tensors)
        except Refused as error:
            if not any(sign in str(error) for sign in ("Didn't find op", "unresolved custom op")):
                raise
    return _CHILD.ask("ai_edge_litert", model, calls, tensors)


def _as_version_1(model):
    """2.14 refuses newer operator versions, though its kernels do not depend on the number."""
    copy = bytearray(model)
    root = tflite.Model.GetRootAs(copy)
    for index in range(root.OperatorCodesLength()):
        table = root.OperatorCodes(index)._tab
        if offset := table.Offset(8):
            struct.pack_into("<i", copy, table.Pos + offset, 1)
    return bytes(copy)


def _drifted(model):
    root, found = tflite.Model.GetRootAs(model), set()
    for graph in map(root.Subgraphs, range(root.SubgraphsLength())):
        for node in map(graph.Operators, range(graph.OperatorsLength())):
            name = tflite.opcode2name(root.OperatorCodes(node.OpcodeIndex()).BuiltinCode())
            if name in _DRIFTED and graph.Tensors(node.Outputs(0)).Type() in _DRIFTED[name]:
                found.add(name)
    return found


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
                raise Refused(f"the oracle died with status {self.stop()}") from None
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


def _answer(package, model, calls, tensors):
    lite = importlib.import_module(f"{package}.interpreter")
    interpreter = lite.Interpreter(
        model_content=model,
        num_threads=1,
        experimental_op_resolver_type=lite.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=tensors is not None,
    )
    wanted = [detail["index"] for detail in interpreter.get_output_details()] if tensors is None else tensors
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
