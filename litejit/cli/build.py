"""`litejit build`."""

from __future__ import annotations

from pathlib import Path

import click

from litejit import models
from litejit.cli.common import FILE, weights_option, wrote
from litejit.cli.progress import progress_bar
from litejit.format.files import TFLITE, check_outputs, write_atomically


@click.command()
@click.argument("name")
@click.option("-o", "--output", type=FILE, help="The file to write; NAME.tflite by default.")
@click.option("--pretrained", is_flag=True, help="Use timm's ImageNet weights, from the Hugging Face hub.")
@weights_option
def command(name: str, output: Path | None, pretrained: bool, weights: Path | None) -> None:
    """Write the MobileNet called NAME as a .tflite file, with seeded random weights unless told otherwise.

    \b
    NAME is FAMILY[_WIDTH[_SIZE]]_TYPE, such as mobilenet_v2_qs8 or mobilenet_v1_0.5_160_fp16.
      FAMILY  mobilenet_v1, mobilenet_v2, mobilenet_v3_large, mobilenet_v3_small or mobilenet_v4_small
      TYPE    fp32, fp16, qs8 or qu8
    """
    path = output or Path(f"{name}.tflite")
    check_outputs((path, TFLITE))
    if pretrained or weights:
        with progress_bar() as progress:
            content, preprocessing = models.build_pretrained(name, weights, progress)
        mean, std = (", ".join(map(str, values)) for values in (preprocessing.mean, preprocessing.std))
        note = f"It takes RGB as (pixel / 255 - mean) / std, with mean {mean} and std {std}."
    else:
        content = models.build(name)
        note = "Its weights are random, for timing and tests; --pretrained gives trained ones."
    write_atomically(path, content)
    click.echo(f"{wrote(path, content)} {note}")
