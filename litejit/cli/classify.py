"""`litejit classify`."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from litejit.cli.common import FILE, console, printable, weights_option
from litejit.cli.progress import progress_bar
from litejit.format.files import CSV, JSON, check_outputs, write_atomically
from litejit.media.images import find_images
from litejit.models.classifier import DEFAULT_MODEL, Classifier, Guess
from litejit.models.pretrained import checkpoint_files

Outcomes = Sequence[tuple[Path, list[Guess] | ValueError]]


@click.command()
@click.argument("sources", metavar="PHOTOS...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--model", "name", default=DEFAULT_MODEL, show_default=True, help="A name as for `litejit build`.")
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="How many classes for each photo.")
@click.option("-o", "--output", type=FILE, help="Write the results to a .csv or .json file instead.")
@weights_option
@click.option("--labels", type=FILE, help="Class names, one a row, in place of the downloaded ones.")
@click.option("--threads", type=int, default=-1, help="Every core by default.")
def command(
    sources: tuple[Path, ...],
    name: str,
    top: int,
    output: Path | None,
    weights: Path | None,
    labels: Path | None,
    threads: int,
) -> None:
    """Name what is in PHOTOS, which are image files or folders of them, with a pretrained MobileNet.

    The first use of a model downloads its weights from the Hugging Face hub and quantizes it. A photo that cannot be
    read is reported and the others go on; the exit status is then 1.
    """
    paths = [path for source in sources for path in (find_images(source) if source.is_dir() else [source])]
    if output:
        if output.suffix.lower() not in _FORMATS:
            raise click.BadParameter("give a .csv or a .json file", param_hint="--output")
        kind, render = _FORMATS[output.suffix.lower()]
        check_outputs((output, kind), inputs=[*paths, labels, *(checkpoint_files(weights) if weights else ())])
    outcomes = []
    with progress_bar() as progress:
        classifier = Classifier(name, weights=weights, labels=labels, threads=threads, progress=progress)
        for pair in zip(paths, classifier.classify_files(paths, top), strict=True):
            outcomes.append(pair)
            progress("Classifying", len(outcomes), len(paths))
    if output:
        write_atomically(output, render(outcomes).encode())
    else:
        for line in _lines(outcomes, titled=paths != list(sources[:1])):
            click.echo(printable(line))
    if failures := [outcome for _, outcome in outcomes if isinstance(outcome, ValueError)]:
        console(stderr=True).print(*(printable(f"Error: {error}") for error in failures), sep="\n", soft_wrap=True)
        raise click.exceptions.Exit(1)


def _lines(outcomes: Outcomes, titled: bool) -> Iterator[str]:
    for path, guesses in outcomes:
        if not isinstance(guesses, ValueError):
            yield from [str(path)] if titled else []
            yield from (f"{guess.score:6.1%}  {guess.label}" for guess in guesses)


def _csv(outcomes: Outcomes) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["file", "rank", "class", "label", "score", "error"])
    for path, guesses in outcomes:
        if isinstance(guesses, ValueError):
            writer.writerow([_cell(str(path)), "", "", "", "", _cell(str(guesses))])
            continue
        for rank, guess in enumerate(guesses, 1):
            writer.writerow([_cell(str(path)), rank, guess.number, _cell(guess.label), f"{guess.score:.6f}", ""])
    return text.getvalue()


def _cell(text: str) -> str:
    """Text that a spreadsheet will not take for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _json(outcomes: Outcomes) -> str:
    def entry(guesses: list[Guess] | ValueError) -> dict[str, object]:
        if isinstance(guesses, ValueError):
            return {"error": str(guesses)}
        return {"classes": [{"class": x.number, "label": x.label, "score": round(x.score, 6)} for x in guesses]}

    return json.dumps([{"file": str(path), **entry(guesses)} for path, guesses in outcomes], indent=2) + "\n"


_FORMATS = {".csv": (CSV, _csv), ".json": (JSON, _json)}
