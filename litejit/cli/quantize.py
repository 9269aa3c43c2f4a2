"""`litejit quantize`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from litejit.cli.common import FILE, console, model_source, parse_numbers, printable, shortened, table, wrote
from litejit.cli.progress import progress_bar
from litejit.format.files import HTML, TFLITE, check_outputs, write_atomically
from litejit.quant import Report, page, quantize
from litejit.quant.quantizer import WIDER_TYPES
from litejit.quant.scales import SCHEMES

_BAR = 10  # characters, for the noisiest layer
_LONGEST_CELL = 24  # characters; the page has the names whole


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--calibration", required=True, metavar="DATA", help="A folder of photos, an .npy or an .npz.")
@click.option("-o", "--output", required=True, type=FILE, help="The .tflite file to write.")
@click.option("--scheme", type=click.Choice(list(SCHEMES), case_sensitive=False), default="qs8", show_default=True)
@click.option("--float-io", is_flag=True, help="Keep the inputs and outputs in float32.")
@click.option("--mean", callback=parse_numbers, metavar="M[,M,M]", help="A photo becomes (pixel - mean) / std.")
@click.option("--std", callback=parse_numbers, metavar="S[,S,S]", help="For pixels from 0 to 255, as is the mean.")
@click.option("--min-snr", type=float, metavar="DB", help="Widen the fewest layers that reach this signal to noise.")
@click.option("--widen-to", type=click.Choice(list(WIDER_TYPES)), default="float32", show_default=True)
@click.option("--report", "report_file", type=FILE, help="Also write the report as an HTML page.")
@click.option("--top", type=click.IntRange(0), default=10, show_default=True, help="How many layers to print.")
def command(name: str, calibration: str, output: Path, report_file: Path | None, top: int, **options: Any) -> None:
    """Turn MODEL, a float32 or float16 .tflite file, into an 8-bit one, and report on its accuracy.

    DATA are typical inputs: photos, or arrays stacked along the first axis, in an .npz one for each input by name.
    """
    check_outputs((output, TFLITE), (report_file, HTML), inputs=[name, calibration])
    with progress_bar() as progress:
        result = quantize(model_source(name), calibration, progress=progress, **options)
    result.save(output)
    if report_file:
        write_atomically(report_file, page(result.report, f"Quantization of {printable(Path(name).name)}").encode())
    _print_report(result.report, top)
    click.echo(wrote(output, result.content))


def _print_report(report: Report, top: int) -> None:
    headings, *rows = report.accuracy_table()
    accuracy = table(*headings, figures=3)
    for row in rows:
        accuracy.add_row(*row)
    headings, *rows = report.layer_table()
    layers = table(*headings, figures=2)
    layers.add_column()
    for row, layer in zip(rows[:top], report.layers, strict=False):
        length = round(_BAR * layer.share / (report.layers[0].share or 1))
        layers.add_row(*(shortened(printable(cell), _LONGEST_CELL) for cell in row), "#" * length)
    console().print(accuracy, "", *([layers, ""] if top else []), *map(printable, report.notes()), sep="\n")
