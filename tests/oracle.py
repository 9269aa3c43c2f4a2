"""Runs .tflite bytes on TFLite's reference kernels, in a child process because they can abort.

The oracle is tflite-runtime 2.14. LiteRT stands in for what 2.14 lacks, and where 2.14 is not installed; there a test
is skipped if its model has a node on which the two may differ. Strings travel as object arrays of bytes.
"""

import atexit
import importlib
import importlib.util
import os
import pickle
import signal
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import tflite

HAS_TFLITE_RUNTIME = importlib.util.find_spec("tflite_runtime") is not None


class Oracle(NamedTuple):
    package: str
    resolver: str


REFERENCE_2_14 = Oracle("tflite_runtime", "BUILTIN_REF")
PLAIN_2_14 = Oracle("tflite_runtime", "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
REFERENCE = Oracle("ai_edge_litert", "BUILTIN_REF")
PLAIN = Oracle("ai_edge_litert", "BUILTIN_WITHOUT_DEFAULT_DELEGATES")  # has operators that the reference lacks
DEFAULT = Oracle("ai_edge_litert", "AUTO")  # what a user of LiteRT gets: XNNPACK, where it can

# The custom operators that only XNNPACK has, or has right. They are float.
_DELEGATE_ONLY = {b"Convolution2DTransposeBias", b"MaxPoolingWithArgmax2D", b"MaxUnpooling2D"}
_DELEGATE_ONLY.add(b"odml.scaled_dot_product_attention")

# Pairs of an operator and the kind of node that `_kind` gives. On these, LiteRT's reference has drifted from 2.14's:
_DRIFTED = {
    *product(["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"], ["UINT8"]),
    *product(["FULLY_CONNECTED", "BATCH_MATMUL", "MUL", "DIV", "LEAKY_RELU", "PRELU"], ["UINT8", "INT8", "INT16"]),
    *product(["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"], ["UINT8", "INT8", "INT16"]),
    *product(["TRANSPOSE_CONV", "ABS"], ["INT16"]),
    *product(["EQUAL", "LESS", "GREATER_EQUAL"], ["BOOL from INT16"]),
    *product(["SCATTER_ND"], ["UINT8", "INT8"]),
    ("LSTM", "UINT8"),
    ("BATCH_MATMUL", "INT32"),  # it refuses zero points
    ("FULLY_CONNECTED", "per channel, of rank 3 or more"),
    ("CUSTOM", "UINT8"),  # the order of detections with equal scores
}
# and on these, 2.14 runs but gives nonsense:
_BROKEN = {("SUM", "INT8"), *product(["FULLY_CONNECTED"], ["hybrid per channel", "per channel, of rank 3 or more"])}

_TYPE_NAMES, _OPERATOR_NAMES = (
    {number: name for name, number in vars(enum).items() if name.isupper()}
    for enum in (tflite.TensorType, tflite.BuiltinOperator)
)


class Refused(RuntimeError):
    """The oracle raised an error."""


class Died(RuntimeError):
    """The oracle aborted or crashed."""


def run(model, *inputs, tensors=None):
    """The outputs for `inputs`, which may have new shapes; or the values of the tensors with indices `tensors`."""
    return run_calls(model, [inputs], tensors=tensors)[0]


def run_calls(model, calls, tensors=None):
    """`run` for each list of inputs in `calls`, on one interpreter, so that state carries over.

    A call may also be a dict of a signature's key and its inputs by name. Its answer is the outputs by name.
    """
    model = bytes(model) if tensors is None else with_outputs(model, tensors)
    if not _trusts_tflite_runtime(model) and (drifted := drift(model)):
        import pytest

        pytest.skip(f"only LiteRT can run this model here, and it rounds {drifted} differently")
    return consult(model, calls)[1]


def consult(model, calls):
    """The best of the oracles that can run the model, and its answers."""
    # The reference's LOCAL_RESPONSE_NORMALIZATION leaves the last channel out of each window.
    has_window_bug = any(name == "LOCAL_RESPONSE_NORMALIZATION" for name, _ in _nodes(model))
    oracles = [PLAIN_2_14 if has_window_bug else REFERENCE_2_14] if _trusts_tflite_runtime(model) else []
    oracles += [PLAIN] if has_window_bug else [REFERENCE, PLAIN]
    if _DELEGATE_ONLY & _custom_operators(model):
        oracles = [DEFAULT]
    for oracle in oracles[:-1]:
        with suppress(Refused):
            return oracle, ask(oracle, model, calls)
    return oracles[-1], ask(oracles[-1], model, calls)


def ask(oracle, model, calls):
    return CHILD.ask(*oracle, _with_first_versions(model) if oracle.package == "tflite_runtime" else model, calls)


def drift(model):
    """The model's kinds of node on which LiteRT may differ from 2.14."""
    return sorted(set(_nodes(model)) & _DRIFTED)


def _trusts_tflite_runtime(model):
    return HAS_TFLITE_RUNTIME and _BROKEN.isdisjoint(_nodes(model))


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


def _custom_operators(model):
    root = tflite.Model.GetRootAs(model)
    return {root.OperatorCodes(index).CustomCode() for index in range(root.OperatorCodesLength())}


@lru_cache(maxsize=1)  # each question about a model goes through its nodes several times
def _nodes(model):
    return tuple(_each_node(model))


def _each_node(model):
    root = tflite.Model.GetRootAs(model)
    for graph in map(root.Subgraphs, range(root.SubgraphsLength())):
        for node in map(graph.Operators, range(graph.OperatorsLength())):
            name = _OPERATOR_NAMES.get(root.OperatorCodes(node.OpcodeIndex()).BuiltinCode())
            if node.InputsLength() and node.OutputsLength():
                yield name, _kind(name, graph, node)


def _kind(name, graph, node):
    """The type of a built-in operator's first output, or of a custom operator's first input."""
    kind = _TYPE_NAMES.get(graph.Tensors(node.Inputs(0) if name == "CUSTOM" else node.Outputs(0)).Type())
    if kind == "BOOL" and graph.Tensors(node.Inputs(0)).Type() == tflite.TensorType.INT16:
        return "BOOL from INT16"
    if (
        name == "FULLY_CONNECTED"
        and (scales := graph.Tensors(node.Inputs(1)).Quantization())
        and scales.ScaleLength() > 1
    ):
        if kind == "FLOAT32":
            return "hybrid per channel"
        if graph.Tensors(node.Outputs(0)).ShapeLength() > 2:
            return "per channel, of rank 3 or more"
    return kind


class Child:
    """This file run as a program, started when needed and again after it dies. It is killed after `seconds`."""

    def __init__(self, seconds=600):
        self.process, self.lock, self.seconds = None, threading.Lock(), seconds
        atexit.register(self.stop)

    def ask(self, *request):
        with self.lock:
            if self.process is None:
                pipe, command = subprocess.PIPE, [sys.executable, "-P", __file__]
                self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            timer = threading.Timer(self.seconds, self.process.kill)
            timer.start()
            try:
                pickle.dump(request, self.process.stdin)
                self.process.stdin.flush()
                answer = pickle.load(self.process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                status = self.stop()
                late = status == -signal.SIGKILL
                raise Died(f"it took over {self.seconds} s" if late else f"it died with status {status}") from None
            except BaseException:  # an interrupt would leave this answer in the pipe for the next question
                self.stop()
                raise
            finally:
                timer.cancel()
                timer.join()
        if isinstance(answer, str):
            raise Refused(answer)
        return answer

    def stop(self):
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.communicate()
            return process.returncode


CHILD = Child()


def _answer(package, resolver, model, calls):
    """`package` may also be litejit. With no calls, the answer is `_inputs`."""
    lite = importlib.import_module(package if package == "litejit" else f"{package}.interpreter")
    options = {"model_content": model, "num_threads": 1, "experimental_op_resolver_type": lite.OpResolverType[resolver]}
    if package == "ai_edge_litert" and b"odml.update_external_kv_cache" in _custom_operators(model):
        registerer = importlib.import_module(f"{package}.pywrap_genai_ops").GenAIOpsRegisterer
        interpreter = lite.InterpreterWithCustomOps([registerer], **options)
    else:
        interpreter = lite.Interpreter(**options)
    return make_calls(interpreter, calls) if calls else _inputs(interpreter)


def _inputs(interpreter):
    """The details of the inputs, in the form of a call of the main graph and one of each signature."""
    runners = {key: interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()}
    return [interpreter.get_input_details(), *({key: runner.get_input_details()} for key, runner in runners.items())]


def make_calls(interpreter, calls):
    """The answers of any Interpreter."""
    answers, allocated = [], False
    for inputs in calls:
        if isinstance(inputs, dict):
            ((key, named),) = inputs.items()
            answers.append(interpreter.get_signature_runner(key)(**named))
            continue
        pairs = list(zip(interpreter.get_input_details(), inputs, strict=True))
        resized = [(detail, x) for detail, x in pairs if tuple(detail["shape"]) != x.shape]
        for detail, x in resized:
            interpreter.resize_tensor_input(detail["index"], x.shape)
        if resized or not allocated:
            interpreter.allocate_tensors()
        allocated = True
        for detail, x in pairs:
            interpreter.set_tensor(detail["index"], x)
        interpreter.invoke()
        answers.append([_output(interpreter, detail) for detail in interpreter.get_output_details()])
    return answers


def _output(interpreter, detail):
    if 0 in detail["shape"]:  # which `get_tensor` may refuse
        return np.empty(detail["shape"], object if detail["dtype"] is np.bytes_ else detail["dtype"])
    return interpreter.get_tensor(detail["index"])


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
