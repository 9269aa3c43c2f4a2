"""`litejit verify`."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import click
import numpy as np

from litejit.api.model import Model, load
from litejit.cli import inputs
from litejit.cli.common import engine_options, model_source, parse_shapes, printable
from litejit.cli.isolated import in_new_process
from litejit.format import write
from litejit.graph import Module, Shape, Tensor
from litejit.runtime.verify import Values, Verifier

# In the order of preference: litejit equals the first, from which the others have drifted in a few last bits.
_TFLITE_MODULES = ("tflite_runtime.interpreter", "ai_edge_litert.interpreter", "tensorflow.lite.python.interpreter")


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("files", nargs=-1, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--tflite", is_flag=True, help="Compare with the reference kernels of an installed TFLite instead.")
@click.option("--shapes", callback=parse_shapes, metavar="1,96,96,3[:...]", help="Of the random inputs.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the random inputs.")
@engine_options
def command(name: str, files: tuple[Path, ...], tflite: bool, shapes: list[Shape], seed: int, **options: Any) -> None:
    """Run MODEL compiled and on the reference, compare every tensor, and name the first node where they part.

    FILES are the inputs, as for `litejit run`; without them the inputs are random. The status is 1 if the runs part.
    """
    source = model_source(name)
    model = load(source, **options)
    if tflite and model.graph_index:
        raise click.UsageError("TFLite shows the tensors of the main graph only, so --tflite takes no other signature")
    arrays = inputs.from_files(model, files) if files else inputs.at_random(model, shapes, seed)
    click.echo(check(model, arrays, source if tflite else None))


def check(model: Model, arrays: Sequence[np.ndarray], for_tflite: str | bytes | None = None) -> str:
    """A sentence on what agreed, or a RuntimeError that says where the runs part."""
    verifier = Verifier(model.engine, model.graph_index, arrays)
    if for_tflite is None:
        other, expected = "the reference", verifier.reference()
    else:
        try:
            other, expected = in_new_process(_run_tflite, for_tflite, _exposed(model.module, verifier.tensors), arrays)
        except BrokenProcessPool:
            raise RuntimeError("TFLite crashed on this model") from None
    if parting := verifier.first_parting(expected):
        raise RuntimeError(printable(f"litejit and {other} part at {parting}"))
    loose = [tolerance for tensor in verifier.tensors if (tolerance := verifier.tolerances[tensor])]
    exact = len(verifier.tensors) - len(loose)
    counts = [f"{exact} tensors bit for bit"] if exact or not loose else []
    if loose:
        counts.append(f"{len(loose)} tensors within {max(loose):g} of their largest value")
    return f"litejit agrees with {other}: {', and '.join(counts)}"


def _exposed(module: Module, tensors: Sequence[Tensor]) -> bytes:
    """The model with these tensors as its outputs. Merely told to preserve them, TFLite still overwrites some."""
    main = replace(module.main, outputs=tuple(module.main.tensors[tensor.index] for tensor in tensors))
    return write(Module((main, *module.graphs[1:])))


def _run_tflite(source: str | bytes, exposed: bytes, arrays: Sequence[np.ndarray]) -> tuple[str, Values]:
    """With the first TFLite that takes the model. It can abort, so this runs in a process of its own."""
    # The outputs come from the user's own file, so that a mistake in reading it cannot reach both sides.
    original, failures = Path(source).read_bytes() if isinstance(source, str) else source, []
    for name in _TFLITE_MODULES:
        package = name.partition(".")[0]
        try:
            tflite = import_module(name)
            outputs = _outputs(tflite, original, arrays)
            return package, _outputs(tflite, exposed, arrays) | outputs
        except (ImportError, ValueError, RuntimeError) as error:
            failures.append(f"{package}: {str(error).strip()}")
    raise RuntimeError("\n  ".join(["no installed TFLite runs this model:", *failures]))


def _outputs(tflite: Any, content: bytes, arrays: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    resolver = tflite.OpResolverType.BUILTIN_REF
    interpreter = tflite.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    given = {entry["index"]: array for entry, array in zip(interpreter.get_input_details(), arrays, strict=True)}
    for index, array in given.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in given.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    indices = [entry["index"] for entry in interpreter.get_output_details()]
    return {index: np.asarray(interpreter.get_tensor(index)) for index in indices}
