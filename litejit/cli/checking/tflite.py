"""An installed TFLite's reference kernels as the judge of each node."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from pathlib import Path

import numpy as np

from litejit.cli.checking.nodes import Disagreement, Mismatch, Subject, Values
from litejit.cli.checking.tflite_bugs import known_bug
from litejit.cli.isolated import in_new_process
from litejit.format import write
from litejit.graph import STRING, Node
from litejit.ops.tolerances import EXACT

# In the order of preference: litejit equals the first, from which the others have drifted in a few last bits.
_MODULES = ("tflite_runtime.interpreter", "ai_edge_litert.interpreter", "tensorflow.lite.python.interpreter")

Run = tuple[str | bytes, Sequence[np.ndarray]]  # a file or its path, and its inputs


def compare(subject: Subject, found: Values, source: str | bytes | None) -> tuple[str, list[str]]:
    """The name of the first TFLite that runs the model, and a remark for each of its known bugs that was met.

    `source` is the user's own file. TFLite must take it as it takes what litejit has read and written again, or a
    mistake in reading it would reach both sides.
    """
    module, arrays = subject.rewired(list(found), found)
    runs: list[Run] = [(write(module), arrays)]
    if source:
        runs += [(content, list(subject.inputs.values())) for content in (source, write(subject.module))]
    package, (values, *outputs) = _first_that_runs(runs)

    bugs: dict[str, list[Node]] = {}
    operands = {**subject.inputs, **found}
    for node, mismatch in subject.mismatches(found, dict(zip(found, values, strict=True))):
        if (bug := known_bug(package, node, operands, mismatch)) is None:
            raise Disagreement(f"litejit and {package} differ at {node}: {mismatch}")
        bugs.setdefault(bug, []).append(node)
    if bugs:  # so nothing has judged those nodes yet
        subject.require_agreement(found)
    elif outputs:
        for tensor, original, rewritten in zip(subject.graph.outputs, *outputs, strict=True):
            if misread := Mismatch.of(tensor, rewritten, original, subject.tolerances().get(tensor, EXACT)):
                raise Disagreement(f"litejit and {package} read the file differently: {misread}")
    return package, [_remark(package, bug, list(dict.fromkeys(nodes))) for bug, nodes in bugs.items()]


def _remark(package: str, bug: str, nodes: Sequence[Node]) -> str:
    more = f" and {len(nodes) - 1} more" if nodes[1:] else ""
    return f"Except at {nodes[0]}{more}, where litejit agrees with its own reference, and {package} is known to {bug}."


def _first_that_runs(runs: Sequence[Run]) -> tuple[str, list[list[np.ndarray]]]:
    failures = []
    # LiteRT's reference lacks a few kernels, such as those for blockwise weights, that its plain ones have.
    for name, kernels in [
        *((name, "BUILTIN_REF") for name in _MODULES),
        (_MODULES[1], "BUILTIN_WITHOUT_DEFAULT_DELEGATES"),
    ]:
        package = name.partition(".")[0]
        try:
            return package, in_new_process(_run_all, name, kernels, runs)  # since it can abort
        except BrokenProcessPool:
            failures.append(f"{package}: it crashed")
        except (ImportError, ValueError, RuntimeError) as error:
            failures.append(f"{package}: {str(error).strip()}")
    raise RuntimeError("\n  ".join(["no installed TFLite runs this model:", *dict.fromkeys(failures)]))


def _run_all(name: str, kernels: str, runs: Sequence[Run]) -> list[list[np.ndarray]]:
    tflite, results = import_module(name), []
    if tflite.Interpreter.__module__.startswith("litejit"):
        raise RuntimeError("litejit stands in for it here")
    for source, arrays in runs:
        content = Path(source).read_bytes() if isinstance(source, str) else source
        resolver = tflite.OpResolverType[kernels]
        interpreter = tflite.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
        given = {entry["index"]: array for entry, array in zip(interpreter.get_input_details(), arrays, strict=True)}
        for index, array in given.items():
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        for index, array in given.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        outputs = (interpreter.get_tensor(entry["index"]) for entry in interpreter.get_output_details())
        results.append([np.asarray(y, STRING if isinstance(y, bytes) else None) for y in outputs])
    return results
