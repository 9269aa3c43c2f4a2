"""`litejit evaluate`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from litejit.cli import common
from litejit.cli.common import FILE, model_source, report_error
from litejit.cli.progress import progress_bar
from litejit.cli.terminal import console, table
from litejit.format.files import HTML, JSON, check_outputs, write_atomically
from litejit.media.text import printable
from litejit.tasks.evaluation import evaluate, short_names
from litejit.tasks.scores import Evaluation

_FORMATS = {".json": (JSON, Evaluation.json), ".html": (HTML, Evaluation.html)}


@click.command()
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@click.option("--data", required=True, type=Path, help="A folder of class folders, an .npz, or a CSV.")
@click.option("-o", "--output", "--report", "outputs", type=FILE, multiple=True, help="Also write .html or .json.")
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text", help="Of what is printed.")
@common.labels_option
@click.option("--truth", metavar="NAME", help="The array or the column that holds the true classes.")
@click.option("--ignore-truth", is_flag=True, help="Only compare the models.")
@click.option("--offset", type=int, default=0, help="Added to a true class that is a number.")
@common.photo_options
@common.rate_option
@click.option("--threads", type=int, default=-1, help="How many examples run at once; every core by default.")
@common.device_option
@common.precision_option
@common.signature_option
def command(names: tuple[str, ...], data: Path, outputs: tuple[Path, ...], form: str, **options: Any) -> None:
    """Give each MODEL's accuracy, size and latency, and compare the others with the first.

    A class's folder is named by its label, its number or its WordNet id. Data with no truth only compares the models.
    A file that cannot be read is reported and the others go on; the exit status is then 1.
    """
    if any(path.suffix.lower() not in _FORMATS for path in outputs):
        raise click.BadParameter("give an .html or a .json file", param_hint="--output")
    formats = [(path, *_FORMATS[path.suffix.lower()]) for path in outputs]
    check_outputs(*((path, kind) for path, kind, _ in formats), inputs=[*names, data, options["labels"]])
    models = dict(zip(short_names(names), map(model_source, names), strict=True))
    with progress_bar() as progress:
        evaluation = evaluate(models, data, progress=progress, on_unreadable=report_error, **options)
    if form == "json":
        click.echo(evaluation.json(), nl=False)
    else:
        _print(evaluation)
    for path, _, render in formats:
        write_atomically(path, render(evaluation).encode())
    if evaluation.unreadable:
        raise click.exceptions.Exit(1)


def _print(evaluation: Evaluation) -> None:
    for rows in evaluation.tables():
        console().print(table(rows, figures=len(rows[0]) - 1), "", sep="\n")
    for sentence in evaluation.summary():
        click.echo(printable(sentence))
