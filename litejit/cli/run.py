"""`litejit run`."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from litejit import ops
from litejit.api.model import Model, load
from litejit.cli import inputs
from litejit.cli.common import FILE, engine_options, model_source, parse_numbers, printable
from litejit.format.files import NPY, NPZ, check_outputs, write_atomically
from litejit.graph import STRING, Tensor
from litejit.media import labels


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("files", nargs=-1, required=True, type=FILE)
@click.option("-o", "--output", type=FILE, help="Save the outputs: one as .npy, or any number as .npz.")
@click.option("--labels", "label_file", type=FILE, help="Class names, one a row, in place of the model's own.")
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="How many results to print.")
@click.option("--mean", callback=parse_numbers, metavar="M[,M,M]", help="A photo becomes (pixel - mean) / std.")
@click.option("--std", callback=parse_numbers, metavar="S[,S,S]", help="For pixels from 0 to 255, as is the mean.")
@click.option("--reference", is_flag=True, help="Run the NumPy reference instead of compiled code.")
@engine_options
def command(
    name: str,
    files: tuple[Path, ...],
    output: Path | None,
    label_file: Path | None,
    top: int,
    mean: list[float] | None,
    std: list[float] | None,
    **options: Any,
) -> None:
    """Run MODEL, a .tflite file or a built-in name, and print its top classes, its detections or its outputs.

    FILES are an .npy or a photo for each input, in order, or an .npz that has the inputs by name.
    """
    model = load(model_source(name), **options)
    if output and output.suffix not in (inputs.ARRAY_SUFFIXES if len(model.outputs) == 1 else [".npz"]):
        raise click.BadParameter("give an .npz file, or for a model with one output an .npy", param_hint="--output")
    if output:
        check_outputs((output, NPY if output.suffix == ".npy" else NPZ), inputs=[name, *files, label_file])
    results = model.run(inputs.from_files(model, files, mean, std))
    if output:
        _save(output, model.output_names, results)

    if positions := _detector_outputs(model):
        names = labels.read(label_file) if label_file else labels.packed(model.module, positions[1])
        _print_detections(*(results[position][0] for position in positions), names=names or [], top=top)
        return
    photo = any(path.suffix.lower() not in inputs.ARRAY_SUFFIXES for path in files)
    for position, (tensor, result) in enumerate(zip(model.outputs, results, strict=True)):
        click.echo(f"{printable(model.output_names[position])}: {tensor.type_name}{list(result.shape)}")
        names = None
        if _holds_scores(tensor, result):
            names = labels.read(label_file, result.shape[-1]) if label_file else labels.packed(model.module, position)
        if not (names or (photo and len(results) == 1 and _holds_scores(tensor, result))):
            click.echo(np.array2string(result, max_line_width=120, threshold=200))
        elif _has_random_weights(model):
            click.echo(
                "This model's weights are random, so it has no top classes. `litejit classify` has trained ones."
            )
        else:
            _print_classes(ops.dequantize(result, tensor), names or [], top)


def _has_random_weights(model: Model) -> bool:
    from litejit.models.building import is_seeded  # slow to import

    return is_seeded(model.module)


def _save(path: Path, names: Sequence[str], results: Sequence[np.ndarray]) -> None:
    file = io.BytesIO()
    results = [y.astype(np.bytes_) if y.dtype == STRING else y for y in results]  # objects would be pickled
    if path.suffix == ".npy":
        np.save(file, results[0])
    else:
        arrays: dict[str, Any] = dict(zip(_keys(names), results, strict=True))
        np.savez(file, **arrays)
    write_atomically(path, file.getvalue())


def _keys(names: Sequence[str]) -> Sequence[str]:
    """A key names a file in the archive and is a keyword of `savez`, so only plain, distinct words will do."""
    usable = {name for name in names if name.isidentifier()} - {"file", "allow_pickle"}
    return names if len(usable) == len(names) else [f"output_{position}" for position in range(len(names))]


def _holds_scores(tensor: Tensor, result: np.ndarray) -> bool:
    real = result.dtype.kind == "f" or tensor.quantization is not None
    return real and result.ndim > 0 and result.size > 0 and set(result.shape[1:-1]) <= {1}


def _print_classes(scores: np.ndarray, names: Sequence[str], top: int) -> None:
    classes = scores.shape[-1]
    if names and len(names) != classes:
        raise ValueError(f"there are {len(names)} labels, but the model has {classes} classes")
    rows = scores.reshape(-1, classes)
    for number, row in enumerate(rows):
        if len(rows) > 1:
            click.echo(f"row {number}")
        for index in np.argsort(-row, kind="stable")[:top]:
            click.echo(f"{row[index]:9.4f}  {_label(names, index)}")


def _detector_outputs(model: Model) -> list[int] | None:
    """Where the boxes, classes, scores and count are among the outputs, if the model ends in TFLite's detector."""
    indices = [tensor.index for tensor in model.outputs]
    for node in model.module.graphs[model.graph_index].nodes:
        if node.op.name == "TFLite_Detection_PostProcess" and all(tensor.index in indices for tensor in node.outputs):
            return [indices.index(tensor.index) for tensor in node.outputs]
    return None


def _print_detections(*outputs: np.ndarray, names: Sequence[str], top: int) -> None:
    boxes, classes, scores, count = outputs
    click.echo("    score  top, left, bottom, right")
    for at in range(min(int(count), top)):
        corners = " ".join(f"{edge:6.3f}" for edge in boxes[at])
        click.echo(f"{scores[at]:9.4f}  {corners}  {_label(names, int(classes[at]))}")


def _label(names: Sequence[str], index: int) -> str:
    return f"{index:5}  {printable(names[index]) if index < len(names) else ''}".rstrip()
