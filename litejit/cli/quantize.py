"""`litejit quantize`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from litejit.cli.common import FILE, device_option, model_source, photo_options, shortened, wrote
from litejit.cli.progress import progress_bar
from litejit.cli.terminal import console, table
from litejit.format.files import HTML, TFLITE, check_outputs, write_atomically
from litejit.media.text import printable
from litejit.quant import Report, page, quantize
from litejit.quant.quantizer import WIDER_TYPES
from litejit.quant.schemes import SCHEMES

_BAR = 10  # characters, for the noisiest layer
_LONGEST_CELL = 24  # characters; the page has the names whole


def _share(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a share, such as 0.95 or 95%") from None


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--calibration", multiple=True, metavar="[KEY=]DATA", help="A folder of photos, an .npy or an .npz.")
@click.option("-o", "--output", required=True, type=FILE, help="The .tflite file to write.")
@click.option("--scheme", type=click.Choice(list(SCHEMES), case_sensitive=False), default="qs8", show_default=True)
@click.option("--float-io", is_flag=True, help="Keep the inputs and outputs in float32.")
@photo_options
@click.option("--min-snr", type=float, metavar="DB", help="Widen the fewest layers that reach this signal to noise.")
@click.option("--min-agreement", callback=_share, metavar="SHARE", help="Or this top-1 agreement: 0.95 or 95%.")
@click.option("--widen-to", type=click.Choice(list(WIDER_TYPES)), default="float32", show_default=True)
@device_option
@click.option("--report", "report_file", type=FILE, help="Also write the report as an HTML page.")
@click.option("--top", type=click.IntRange(0), default=10, show_default=True, help="How many layers to print.")
def command(
    name: str, calibration: tuple[str, ...], output: Path, report_file: Path | None, top: int, **options: Any
) -> None:
    """Turn MODEL, a float32 or float16 .tflite file, into one with integer weights, and report on its accuracy.

    DATA are typical inputs: photos, or arrays stacked along the first axis, in an .npz one for each input by name.
    For a model with several signatures, give KEY=DATA for each. The schemes dynamic8 and int4 can do without data.
    """
    data = _data(calibration)
    paths = list(data.values()) if isinstance(data, dict) else calibration
    check_outputs((output, TFLITE), (report_file, HTML), inputs=[name, *paths])
    with progress_bar() as progress:
        result = quantize(model_source(name), data, progress=progress, **options)
    result.save(output)
    if report_file:
        write_atomically(report_file, page(result.report, f"Quantization of {Path(name).name}").encode())
    _print_report(result.report, top)
    click.echo(wrote(output, result.content))


def _data(given: tuple[str, ...]) -> str | dict[str, str] | None:
    """One path, or one for each signature."""
    if len(given) < 2 and all("=" not in text or os.path.exists(text) for text in given):
        return given[0] if given else None
    keyed = {key: path for key, _, path in (text.partition("=") for text in given) if path}
    if len(keyed) < len(given):
        raise ValueError("--calibration takes one DATA, or else KEY=DATA once for each signature")
    return keyed


def _print_report(report: Report, top: int) -> None:
    accuracy = report.accuracy_table()
    tables = [table(report.cost_table(), 2), *([table(accuracy, len(accuracy[0]) - 1)] if accuracy[1:] else [])]
    if top and report.accuracy:
        headings, *rows = report.layer_table()
        bars = ("#" * round(_BAR * layer.share / (report.layers[0].share or 1)) for layer in report.layers)
        cells = [[*(shortened(x, _LONGEST_CELL) for x in row), bar] for row, bar in zip(rows[:top], bars, strict=False)]
        tables.append(layers := table([[*headings, ""], *cells], figures=3))
        layers.columns[-1].justify = "left"
    spaced = [part for each in tables for part in (each, "")]
    console().print(*spaced, *map(printable, report.notes()), report.verdict(), sep="\n")
