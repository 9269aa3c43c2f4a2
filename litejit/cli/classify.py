"""`litejit classify`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from litejit.cli import results
from litejit.cli.common import FILE, device_option, labels_option, weights_option
from litejit.cli.progress import progress_bar
from litejit.models.classifier import DEFAULT_MODEL, Classifier
from litejit.models.pretrained import checkpoint_files
from litejit.tasks.results import Result


@click.command()
@click.argument("sources", metavar="PHOTOS...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--model", "name", default=DEFAULT_MODEL, show_default=True, help="A name as for `litejit build`.")
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="How many classes for each photo.")
@click.option("-o", "--output", type=FILE, help="Write the results as .csv or .json, or draw them as .png or .jpg.")
@results.format_option
@weights_option
@labels_option
@device_option
@click.option("--threads", type=int, default=-1, help="Every core by default.")
def command(sources: tuple[Path, ...], top: int, output: Path | None, form: str, **options: Any) -> None:
    """Name what is in PHOTOS, which are image files or folders of them, with a pretrained MobileNet.

    The first use of a model downloads its weights from the Hugging Face hub and quantizes it. A photo that cannot be
    read is reported and the others go on; the exit status is then 1.
    """
    if options["name"].endswith(".tflite"):
        raise click.BadParameter(
            "give a built-in name; for a file, use `litejit run MODEL PHOTOS`", param_hint="--model"
        )
    weights = checkpoint_files(options["weights"]) if options["weights"] else []
    results.check_suffix(output, [".csv", ".json", *results.PICTURES])
    results.check_output(output, [*sources, options["labels"], *weights])
    with progress_bar() as progress:
        classifier = Classifier(progress=progress, **options)
    results.run_files(classifier.predictor(top), sources, output, form, _lines, explain=False)


def _lines(result: Result) -> Iterator[str]:
    return (f"{guess.score:6.1%}  {guess.label}" for guess in result.classes)
