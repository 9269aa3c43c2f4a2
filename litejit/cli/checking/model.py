"""Checking a whole model: its nodes alone, its fused steps, the call as it really runs, and the rows of a batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from litejit.api.model import Model
from litejit.cli.checking import tflite
from litejit.cli.checking.nodes import Disagreement, Mismatch, Subject, Values
from litejit.delegate.backend import ranges
from litejit.graph import Module, Node
from litejit.graph.sizes import rows_of
from litejit.ops.sampling import Sampling
from litejit.ops.tolerances import EXACT, ROUNDED, is_real
from litejit.passes.composites import inline_composites
from litejit.runtime.engine import open_engine
from litejit.runtime.file import open_file


def check(model: Model, arrays: Sequence[np.ndarray], for_tflite: str | bytes | None = None) -> list[str]:
    """A sentence on what agreed and any remarks, or else a `Disagreement`. `for_tflite` is the model's file."""
    engine, index = model.engine, model.graph_index
    if (module := _seeded(model.module)) is not model.module:
        engine = open_engine(open_file(module), engine.options)
    original = for_tflite if engine is model.engine else None
    module = inline_composites(module)

    def call(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return Model(engine, index).run(inputs)

    subject, results, remarks = Subject(module, index, arrays, engine.options), call(arrays), []
    if (rows := rows_of(subject.graph, [x.shape for x in arrays])) > 1:
        singles = ([x[row : row + 1] for x in arrays] for row in range(rows))
        whole = _is_taken_whole(subject, results, rows)
        try:
            _compare_rows(subject, results, map(call, singles))
            remarks.append(f"Each of the {rows} rows equals its single run.")
        except (ValueError, RuntimeError):
            if not whole:
                raise
            remarks.append("The rows do not equal their single runs: the model takes them as a whole, as in TFLite.")
        if not whole:  # so the first row stands for all
            first = [x[:1] for x in arrays]
            subject, results = Subject(module, index, first, engine.options), call(first)

    alone = subject.compiled(subject.tensors)
    other, excused = "the reference", list[str]()
    if for_tflite is None:
        subject.require_agreement(alone)
    else:
        other, excused = tflite.compare(subject, alone, original)
    steps = [step.nodes for step in Model(engine, index).profile(*subject.inputs.values(), runs=1).steps]
    fused = _check_steps(subject, steps, alone)
    _compare_outputs(subject, results, {**alone, **fused}, "the model's outputs differ from those of its steps")
    return [f"litejit agrees with {other}: {_summary(subject, alone)}", *excused, *remarks]


def _seeded(module: Module) -> Module:
    """Random operators without a seed get one, so that two runs can agree."""

    def seeded(node: Node) -> Node:
        return (
            replace(node, op=replace(node.op, seed=1)) if isinstance(node.op, Sampling) and not node.op.seeded else node
        )

    graphs = tuple(replace(graph, nodes=tuple(map(seeded, graph.nodes))) for graph in module.graphs)
    return module if [x.nodes for x in graphs] == [x.nodes for x in module.graphs] else replace(module, graphs=graphs)


def _is_taken_whole(subject: Subject, results: Sequence[np.ndarray], rows: int) -> bool:
    """Whether the file's own answer for the whole batch, which is TFLite's, is the one to hold `results` to."""
    try:
        whole = subject.compiled(subject.graph.outputs)
    except (ValueError, RuntimeError):
        return False
    shapes = [whole[y].shape for y in subject.graph.outputs]
    return all(shape[:1] == (rows,) for shape in shapes) or shapes == [result.shape for result in results]


def _compare_rows(subject: Subject, results: Sequence[np.ndarray], singles: Iterator[list[np.ndarray]]) -> None:
    for row, single in enumerate(singles):
        wanted = dict(zip(subject.graph.outputs, single, strict=True))
        found = [np.atleast_1d(y)[row : row + 1] for y in results]
        _compare_outputs(subject, found, wanted, f"row {row} of the batch differs from its single run")


def _check_steps(subject: Subject, steps: Sequence[Sequence[int]], alone: Values) -> Values:
    fused = subject.compiled(subject.step_outputs(steps))
    if any(Mismatch.of(tensor, value, alone[tensor], EXACT) for tensor, value in fused.items()):
        for node, mismatch in subject.mismatches(fused, subject.reference(fused)):
            together = ranges([index for step in steps if node.index in step for index in step] or [node.index])
            raise Disagreement(f"{node} is right alone, but not in the step of nodes {together}: {mismatch}")
    return fused


def _compare_outputs(subject: Subject, results: Sequence[np.ndarray], wanted: Values, problem: str) -> None:
    """Both are whole compiled runs. Past a rounding, a last bit can grow without bound, so there most values decide."""
    allowed = subject.tolerances()
    for tensor, result in zip(subject.graph.outputs, results, strict=True):
        tolerance = allowed.get(tensor, EXACT)
        mismatch = tensor in wanted and Mismatch.of(tensor, result, wanted[tensor], tolerance)
        if mismatch and (tolerance < ROUNDED or mismatch.wrong.mean() > 0.5):
            raise Disagreement(f"{problem}: {mismatch}")


def _summary(subject: Subject, values: Values) -> str:
    allowed = subject.tolerances(values)
    loose = [allowed[tensor] for tensor in values if allowed[tensor] and is_real(tensor)]
    exact = len(values) - len(loose)
    counts = [f"{exact} tensors bit for bit"] if exact or not loose else []
    counts += [f"{loose.count(x)} tensors within {x:g} of their largest value" for x in sorted(set(loose))]
    return ", ".join(counts)
