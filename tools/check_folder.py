"""Check that litejit runs each .tflite file under FOLDERS that LiteRT runs, and that it agrees with the oracle.

The main graph and then each signature are called on seeded inputs, and logits and scores are compared as well as the
outputs. The oracle and the tolerance are those of docs/exactness.md. Each runtime is in a child process, so a crash
or a hang costs one row. The exit status is 1 if any file fails.

Whole results say little if the model amplifies a last bit, or meets a known bug of TFLite. Then each node of the main
graph is judged alone, on equal operands.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # the oracle is that of the tests

from litejit import format
from litejit.graph import STRING, Tensor
from litejit.media.samples import random_input
from litejit.ops.tolerances import DYNAMIC_RANGE
from tests import agreement, oracle
from tools.harness import report

AGREES, DIFFERS, FAILS, SKIPPED = "agrees", "differs", "fails", "LiteRT does not run it"
AGREES_BY_NODE = "agrees node by node"
_BOUNDS = None, (0, 1), (1, 1), (0, 0)  # inputs may be indices or sizes: the first of these that LiteRT takes is used


class Result(NamedTuple):
    verdict: str
    oracle: str = ""
    note: str = ""


def check(model: bytes, subject: oracle.Child, seed: int) -> Result:
    run = partial(subject.ask, "litejit", "AUTO")
    try:
        calls = _calls_that_litert_takes(model, seed)
    except (oracle.Refused, oracle.Died) as error:
        return Result(SKIPPED, note=str(error))
    try:
        model = oracle.with_outputs(model, agreement.telling_tensors(format.read(model).main))
        found = run(model, calls)
    except (ValueError, oracle.Refused, oracle.Died) as error:
        return Result(FAILS, note=str(error))
    expected = agreement.expect(model, calls)
    error, limit, name = expected.worst(found)
    note = f"output {name} is off by {error:.2g}, where {limit:g} is allowed" if error else ""
    result = Result(DIFFERS if error > limit else AGREES, " ".join(expected.judge), note)
    if error <= min(limit, DYNAMIC_RANGE) or not isinstance(calls[0], list):
        return result
    try:
        outputs, fault, bugs = agreement.judge_nodes(model, run, calls[0])
    except (ValueError, oracle.Refused, oracle.Died) as failure:
        fault = f"its nodes cannot be judged alone: {failure}"
    if fault:
        return result._replace(verdict=DIFFERS, note=f"{note}; {fault}")
    # Right nodes do not excuse a wrong whole, unless TFLite is at fault and fusing the nodes has changed nothing.
    unfused_error, unfused_limit, _ = agreement.Expected(expected.judge, [outputs], expected.allowance).worst(found[:1])
    if error > limit and not (bugs and unfused_error <= unfused_limit):
        return result
    return result._replace(verdict=AGREES_BY_NODE, note="; TFLite is known to ".join([note, *sorted(bugs)]))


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
    dtype = STRING if dtype.kind == "S" else dtype
    return np.asarray(random_input(Tensor(detail["name"], dtype, shape, index=detail["index"]), shape, bounds, seed))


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
