"""`litejit verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from litejit.api.model import load
from litejit.cli import inputs
from litejit.cli.checking.model import check
from litejit.cli.common import FILE, engine_options, model_source, shapes_option
from litejit.graph import Shape
from litejit.media.text import printable


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("files", nargs=-1, type=FILE)
@click.option("--tflite", is_flag=True, help="Judge the nodes by the reference kernels of an installed TFLite.")
@shapes_option
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the random inputs.")
@engine_options
def command(name: str, files: tuple[Path, ...], tflite: bool, shapes: list[Shape], seed: int, **options: Any) -> None:
    """Check each of MODEL's compiled nodes and steps against the reference, and a batch against its single rows.

    FILES are the inputs, as for `litejit run`; without them the inputs are random. The status is 1 at a mismatch.
    """
    source = model_source(name)
    model = load(source, **options)
    if tflite and model.graph_index:
        raise click.UsageError("TFLite shows the tensors of the main graph only, so --tflite takes no other signature")
    arrays = inputs.from_files(model, files) if files else inputs.at_random(model, shapes, seed)
    for sentence in check(model, arrays, source if tflite else None):
        click.echo(printable(sentence))
