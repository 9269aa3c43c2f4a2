"""Check that litejit runs each .tflite file under FOLDERS that LiteRT runs, and that it agrees with the oracle.

The main graph and then each signature are called on seeded inputs, and the inputs of softmaxes are compared as well as
the outputs. The oracle and the tolerance are those of docs/exactness.md. Each runtime is in a child process, so a crash
or a hang costs one row. The exit status is 1 if any file fails.
"""

import sys
from collections import Counter
from collections.abc import Iterator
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
_INDEX_BOUNDS = (0, 9), (0, 1), (1, 1)  # for wide integers, which may be indices or sizes: the first that LiteRT takes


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
    try:
        judge, expected = oracle.consult(model, calls)
    except (oracle.Refused, oracle.Died):
        judge, expected = oracle.DEFAULT, oracle.ask(oracle.DEFAULT, model, calls)
    allowed = _allowance(module, judge, model)
    errors = [
        (_error(ours[name], wanted), max(allowed, FLOAT * (wanted.dtype.kind in "fcV")), name)
        for ours, theirs in zip(map(_by_name, found), map(_by_name, expected), strict=True)
        for name, wanted in theirs.items()
    ]
    error, limit, name = max(errors, key=lambda row: (row[0] > row[1], row[0]), default=(0, 0, ""))
    note = f"output {name} is off by {error:.2g}, where {limit:g} is allowed" if error else ""
    return Result(DIFFERS if error > limit else AGREES, " ".join(judge), note)


def _calls_that_litert_takes(model: bytes, seed: int) -> list:
    main, *signatures = oracle.ask(oracle.DEFAULT, model, [])
    for bounds in _INDEX_BOUNDS:
        calls: list = [[_draw(detail, bounds, seed) for detail in main]]
        for number, signature in enumerate(signatures, seed + 1):
            ((key, details),) = signature.items()
            calls.append({key: {name: _draw(detail, bounds, number) for name, detail in details.items()}})
        try:
            oracle.ask(oracle.DEFAULT, model, calls)
            return calls
        except (oracle.Refused, oracle.Died) as error:
            failure = error
    raise failure


def _draw(detail: dict[str, Any], index_bounds: tuple[int, int], seed: int) -> np.ndarray:
    dtype, shape = np.dtype(detail["dtype"]), tuple(detail["shape"].tolist())
    if dtype.kind in "SO":
        return np.resize(np.roll(_WORDS, seed), shape)
    bounds = index_bounds if dtype.kind in "iu" and dtype.itemsize > 2 else None
    return np.asarray(random_input(Tensor(detail["name"], dtype, shape, index=detail["index"]), shape, bounds, seed))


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
