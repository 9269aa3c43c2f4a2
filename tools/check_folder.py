"""Check that litejit runs each .tflite file under FOLDERS that LiteRT runs, and that it agrees with the oracle.

The main graph and then each signature are called on seeded inputs, and the inputs of softmaxes are compared as well as
the outputs. The oracle and the tolerance are those of docs/exactness.md. Each runtime is in a child process, so a crash
or a hang costs one row. The exit status is 1 if any file fails.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # the oracle is that of the tests

from litejit import format, ops
from litejit.graph import Module, Node, Tensor
from litejit.media.samples import random_input
from tests import oracle
from tools.harness import report

# Shares of an output's largest value.
FLOAT = 1e-3
DRIFTED = 0.02  # only LiteRT runs the model, and it rounds some of its integer layers differently from 2.14
DYNAMIC_RANGE = 0.1

AGREES, DIFFERS, FAILS, SKIPPED = "agrees", "differs", "fails", "LiteRT does not run it"
_WORDS = np.array([b"a", b"good film", b"", b"the cat sat"], object)
_BOUNDS = None, (0, 1), (1, 1), (0, 0)  # inputs may be indices or sizes: the first of these that LiteRT takes is used


class Result(NamedTuple):
    verdict: str
    oracle: str = ""
    note: str = ""


def check(model: bytes, subject: oracle.Child, seed: int) -> Result:
    try:
        calls = _calls_that_litert_takes(model, seed)
    except (oracle.Refused, oracle.Died) as error:
        return Result(SKIPPED, note=str(error))
    try:
        module = format.read(model)
        logits = [node.input().index for node in module.main.nodes if isinstance(node.op, ops.Softmax)]
        model = oracle.with_outputs(model, [*dict.fromkeys([*(y.index for y in module.main.outputs), *logits])])
        found = subject.ask("litejit", "AUTO", model, calls)
    except (ValueError, oracle.Refused, oracle.Died) as error:
        return Result(FAILS, note=str(error))
    mended = _mended(model)
    try:
        judge, expected = oracle.consult(mended, calls)
    except (oracle.Refused, oracle.Died):
        judge, expected = oracle.DEFAULT, oracle.ask(oracle.DEFAULT, mended, calls)
    allowed = max(_allowance(module, judge, model), FLOAT * (mended is not model))
    errors = [
        (_error(ours[name], wanted), max(allowed, FLOAT * (wanted.dtype.kind in "fcV")), name)
        for ours, theirs in zip(map(_by_name, found), map(_by_name, expected), strict=True)
        for name, wanted in theirs.items()
    ]
    error, limit, name = max(errors, key=lambda row: (row[0] > row[1], row[0]), default=(0, 0, ""))
    note = f"output {name} is off by {error:.2g}, where {limit:g} is allowed" if error else ""
    return Result(DIFFERS if error > limit else AGREES, " ".join(judge), note)


def _calls_that_litert_takes(model: bytes, seed: int) -> list:
    """One of the main graph, and one of each signature but those that LiteRT fails on."""
    calls, failures = [], []
    for number, details in enumerate(oracle.ask(oracle.DEFAULT, model, []), seed):
        for bounds in _BOUNDS:
            call = _draw_call(details, bounds, number)
            try:
                oracle.ask(oracle.DEFAULT, model, [call])
            except (oracle.Refused, oracle.Died) as error:
                failures.append(error)
            else:
                calls.append(call)
                break
    if not calls:
        raise failures[0]
    return calls


def _draw_call(details: list | dict, bounds: tuple[int, int] | None, seed: int) -> list | dict:
    if isinstance(details, list):
        return [_draw(detail, bounds, seed) for detail in details]
    return {key: {name: _draw(one, bounds, seed) for name, one in named.items()} for key, named in details.items()}


def _draw(detail: dict[str, Any], bounds: tuple[int, int] | None, seed: int) -> np.ndarray:
    dtype, shape = np.dtype(detail["dtype"]), tuple(detail["shape"].tolist())
    if dtype.kind in "SO":
        return np.resize(np.roll(_WORDS, seed), shape)
    return np.asarray(random_input(Tensor(detail["name"], dtype, shape, index=detail["index"]), shape, bounds, seed))


def _mended(model: bytes) -> bytes:
    """LiteRT gives zeros for an integer BATCH_MATMUL with a scale for each channel, so it gets those in floats."""

    def is_broken(node: Node) -> bool:
        quantization = node.input(1).quantization if isinstance(node.op, ops.BatchMatmul) else None
        return bool(quantization and quantization.per_channel and node.output.quantization)

    def in_floats(node: Node) -> list[Node]:
        *operands, y = (Tensor(x.name, np.dtype(np.float32), x.shape) for x in (*node.inputs, node.output))
        return [
            *(Node(ops.Dequantize(), (x,), (real,)) for x, real in zip(node.inputs, operands, strict=True)),
            Node(node.op, tuple(operands), (y,)),
            Node(ops.Quantize(), (y,), node.outputs),
        ]

    module = format.read(model)
    if not any(is_broken(node) for graph in module.graphs for node in graph.nodes):
        return model
    graphs = (
        replace(graph, nodes=tuple(new for n in graph.nodes for new in (in_floats(n) if is_broken(n) else [n])))
        for graph in module.graphs
    )
    return format.write(replace(module, graphs=tuple(graphs)))


def _by_name(answer: list[np.ndarray] | dict[str, np.ndarray]) -> dict[Any, np.ndarray]:
    return answer if isinstance(answer, dict) else dict(enumerate(answer))


def _allowance(module: Module, judge: oracle.Oracle, model: bytes) -> float:
    """What any output may be off by, even one of integers."""
    if any(_is_dynamic_range(node) for graph in module.graphs for node in graph.nodes):
        return DYNAMIC_RANGE
    return DRIFTED if judge.package != "tflite_runtime" and oracle.drift(model) else 0


def _is_dynamic_range(node: Node) -> bool:
    given = list(filter(None, node.inputs))
    has_floats = any(x.dtype == np.float32 and not x.constant for x in given)
    return has_floats and any(x.dtype.itemsize == 1 and x.quantization for x in given)


def _error(found: np.ndarray, wanted: np.ndarray) -> float:
    """As a share of the largest finite value; infinite if the two cannot be compared."""
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return np.inf
    if wanted.dtype.kind in "SO" or np.array_equal(found, wanted):
        return 0 if np.array_equal(found, wanted) else np.inf
    found, wanted = found.astype(np.complex128), wanted.astype(np.complex128)
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
        return np.inf
    error, largest = (np.abs(values).max(initial=0) for values in (found[finite] - wanted[finite], wanted[finite]))
    return float(error and (error / largest if largest else np.inf))


def _files(paths: tuple[Path, ...]) -> Iterator[Path]:
    for path in paths:
        yield from sorted(path.rglob("*.tflite")) if path.is_dir() else [path]


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--seconds", default=120, show_default=True, help="The time that one runtime has for one file.")
@click.option("--seed", default=0, show_default=True, help="Of the inputs.")
def main(folders: tuple[Path, ...], seconds: int, seed: int) -> None:
    subject, counts = oracle.Child(seconds), Counter[str]()
    oracle.CHILD.seconds = seconds
    report.header("file", "verdict", "oracle", "note")
    for path in _files(folders):
        result = check(path.read_bytes(), subject, seed)
        counts[result.verdict] += 1
        report.row(report.text(str(path)), *result[:2], report.text(" ".join(result.note.split())))
    click.echo(f"\nOf {counts.total()} files: " + "; ".join(f"{verdict}: {n}" for verdict, n in counts.most_common()))
    sys.exit(bool(counts[DIFFERS] or counts[FAILS]))


if __name__ == "__main__":
    main()
