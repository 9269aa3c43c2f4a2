"""What the commands share: naming a model, common options, and one-line messages."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from litejit.graph import Shape
from litejit.media.text import file_size, printable
from litejit.runtime.options import PRECISIONS

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)

weights_option = click.option(
    "--weights", type=Path, metavar="FOLDER", help="Use timm's model.safetensors and config.json from here."
)
labels_option = click.option("--labels", type=FILE, help="The classes' names: one a row, or a map in JSON or CSV.")
rate_option = click.option("--rate", type=int, metavar="HZ", help="Of the sound that the model takes.")
signature_option = click.option("--signature", metavar="KEY", help="The entry point, where the model has several.")
device_option = click.option("--device", metavar="NAME", help="cpu (the default), cuda, or such as cuda:1.")
precision_option = click.option(
    "--precision", type=click.Choice(PRECISIONS), default="float32", help="Of float arithmetic."
)


def model_source(text: str) -> str | bytes:
    """A path as it is, or the file of the built-in model or of the bundle's model of that name."""
    if ".task" in text.lower():
        from litejit.media import bundles  # slow to import, as is the next

        return bundles.source(text)
    if os.path.exists(text) or not text.startswith("mobilenet") or text.endswith(".tflite"):
        return text
    from litejit import models

    return models.build(text)


def engine_options(function: Decorated) -> Decorated:
    """The options that a command hands on to `litejit.load`."""
    for option in (
        signature_option,
        device_option,
        click.option("--isa", metavar="NAME", help="The instruction set, in place of this CPU's best."),
        precision_option,
        click.option("--threads", "--num_threads", type=int, default=1, help="1 by default; -1 for every core."),
    ):
        function = option(function)
    return function


def parse_shapes(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[Shape]:
    """The callback of an option such as `1,224,224,3:1,10`."""
    try:
        return [tuple(map(int, shape.split(","))) if shape else () for shape in text.split(":")] if text else []
    except ValueError:
        raise click.BadParameter(f"{text!r} is not like 1,224,224,3 or, for two inputs, 1,8:1,4") from None


shapes_option = click.option(
    "--shapes", callback=parse_shapes, metavar="1,96,96,3[:...]", help="The inputs' shapes, if not the file's."
)


def _parse_numbers(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number, or one for each channel with commas between") from None


def photo_options(function: Decorated) -> Decorated:
    """The options that a command hands on to `preprocessing.for_input`."""
    for option in (
        click.option("--crop", type=float, metavar="SHARE", help="Keep this much of the shorter side, such as 0.875."),
        click.option("--resize", metavar="HOW", help="stretch, crop or letterbox; by default as the model says."),
        click.option("--std", callback=_parse_numbers, metavar="S[,S,S]", help="For pixels from 0 to 255."),
        click.option("--mean", callback=_parse_numbers, metavar="M[,M,M]", help="Inputs are (pixel - mean) / std."),
    ):
        function = option(function)
    return function


def report_error(message: str) -> None:
    """For a file that is passed over."""
    print(printable(f"Error: {message}"), file=sys.stderr)  # a progress bar replaces sys.stderr, to print above itself


def wrote(path: Path, content: bytes) -> str:
    return f"Wrote {printable(str(path))} ({file_size(len(content))})."


def shortened(name: str, length: int) -> str:
    """Converters join the names of all that they fuse, which can make hundreds of characters."""
    return name if len(name) <= length else f"{name[: length - 3]}..."
