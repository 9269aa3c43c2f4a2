"""`litejit run`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from litejit.api.model import Model
from litejit.cli import results
from litejit.cli.common import FILE, engine_options, labels_option, model_source, photo_options, rate_option
from litejit.media import bundles
from litejit.media.text import file_size, printable
from litejit.tasks.decoding import TASKS, Choices
from litejit.tasks.predictor import Predictor
from litejit.tasks.results import Box, Finding, Result, Segment


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("files", nargs=-1, type=Path)
@click.option("-o", "--output", type=FILE, help="Results as .csv or .json, a .png or .jpg, or outputs as .npy or .npz.")
@results.format_option
@labels_option
@click.option("--task", type=click.Choice(TASKS), help="How to read the outputs, where they do not show it.")
@click.option("--top", type=click.IntRange(1), help="At most so many results: by default 5 classes, or every box.")
@click.option("--min-score", type=float, help="By default 0.4 for SSD's boxes and 0.25 for YOLO's.")
@click.option("--iou", type=float, default=Choices.iou, show_default=True, help="The overlap that drops a YOLO box.")
@click.option("--output-range", type=(float, float), metavar="BLACK WHITE", help="Of an output that is a picture.")
@photo_options
@rate_option
@click.option("--reference", is_flag=True, help="Run the NumPy reference instead of compiled code.")
@engine_options
def command(name: str, files: tuple[Path, ...], output: Path | None, form: str, **options: Any) -> None:
    """Run MODEL on FILES, and give its top classes, its boxes, its segments, its picture or its outputs.

    MODEL is a .tflite file, a built-in name, or BUNDLE.task:NAME; a MediaPipe bundle alone lists its models.

    FILES are photos, sounds, .npy files, or folders of them. A model with several inputs takes a file for each, in
    order, or .npz files that have the inputs by name. One that cannot be read is reported and the others go on; the
    exit status is then 1.
    """
    if not files:
        if not bundles.is_bundle(name):
            raise click.UsageError("Missing argument 'FILES...'.")
        for member, size in bundles.sizes(name).items():
            click.echo(printable(f"{file_size(size):>10}  {name}:{member}"))
        return
    results.check_suffix(output)
    results.check_output(output, [name, options["labels"]])
    predictor = Predictor(model_source(name), **options)
    if output and output.suffix.lower() == ".npy" and len(predictor.model.outputs) != 1:
        raise click.BadParameter("give an .npz file, or for a model with one output an .npy", param_hint="--output")
    results.run_files(predictor, files, output, form, partial(_lines, predictor.model))


def _lines(model: Model, result: Result) -> Iterator[str]:
    if result.parts and result.task != "raw":
        for number, part in enumerate(result.parts):
            yield f"{part.seconds[0]:.3f} to {part.seconds[1]:.3f} s" if part.seconds else f"row {number}"
            yield from _findings(part)
        if result.found and len(result.parts) > 1:
            yield from ("mean of all windows", *_findings(result))
    elif result.task in ("detect", "segment"):
        yield from _findings(result)
    else:
        for tensor, (name, values) in zip(model.outputs, result.outputs.items(), strict=True):
            yield f"{name}: {tensor.type_name}{list(values.shape)}"
            if name in result.found:
                yield from map(_line, result.found[name])
            else:
                yield from np.array2string(values, max_line_width=120, threshold=200).split("\n")


def _findings(result: Result) -> Iterator[str]:
    if result.task == "detect":
        yield "    score   left    top  right bottom  class" if result.boxes else "Nothing was found."
    elif result.task == "segment":
        yield "     area  class"
    for found in result.found.values():
        yield from map(_line, found)


def _line(finding: Finding) -> str:
    figures = f"{finding.area:9.1%}" if isinstance(finding, Segment) else f"{finding.score:9.4f}"
    if isinstance(finding, Box):
        figures += "".join(f"{edge:7.0f}" for edge in finding[3:])
    return f"{figures}  {finding.number:5}  {finding.label}".rstrip()
