"""Running a predictor over files, and printing or saving its results, for `run` and `classify`."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from litejit.cli.common import report_error
from litejit.cli.progress import progress_bar
from litejit.format.files import CSV, JSON, NPY, NPZ, File, FileType, check_outputs, write_atomically
from litejit.graph import STRING
from litejit.media.progress import Progress, no_progress
from litejit.media.text import printable
from litejit.tasks import records
from litejit.tasks.predictor import Predictor
from litejit.tasks.results import Result

PICTURES = {
    ".png": FileType("a PNG picture", rb"\x89PNG", ".png"),
    **{suffix: FileType("a JPEG picture", rb"\xff\xd8", suffix) for suffix in (".jpg", ".jpeg")},
}
_PICTURE_OPTIONS: dict[str, Any] = {"quality": 90, "compress_level": 1}  # for JPEG, and for a quick PNG

_TYPES = {".csv": CSV, ".json": JSON, ".npy": NPY, ".npz": NPZ, **PICTURES}

format_option = click.option(
    "--format", "form", type=click.Choice(["text", "csv", "json"]), default="text", help="Of what is printed."
)


def check_suffix(output: Path | None, suffixes: Sequence[str] = tuple(_TYPES)) -> None:
    if output and output.suffix.lower() not in suffixes:
        raise click.BadParameter(f"give a {', '.join(suffixes[:-1])} or {suffixes[-1]} file", param_hint="--output")


def check_output(output: Path | None, inputs: Iterable[File | None]) -> None:
    if output:
        check_outputs((output, _TYPES[output.suffix.lower()]), inputs=inputs)


def run_files(
    predictor: Predictor,
    sources: Sequence[Path],
    output: Path | None,
    form: str,
    lines: Callable[[Result], Iterable[str]],
    explain: bool = True,
) -> None:
    """Print each result as it comes, by `lines` or in another form, or save them. The status is 1 if a file failed."""
    runs, suffix = predictor.runs(sources), output.suffix.lower() if output else ""
    check_output(output, (file for files in runs for file in files))
    if suffix in PICTURES and len(runs) > 1:
        raise click.BadParameter(f"a picture is drawn for one photo, and there are {len(runs)}", param_hint="--output")
    tables: dict[str, Callable[[list[records.Record]], str]]
    tables = {".csv": partial(records.as_csv, task=predictor.choices.task), ".json": records.as_json}
    table = tables.get(suffix or f".{form}")
    titled = len(runs) > 1 or any(source.is_dir() for source in sources)
    printing = not table and not (output and titled)
    kept: list[Any] = []
    failed = False
    with progress_bar() as bar:
        for result in _explained(predictor, runs, no_progress if printing else bar, explain):
            if result.error is not None:
                if output and not table:  # the arrays would no longer line up with the files
                    raise ValueError(result.error)
                report_error(result.error)
                failed = True
            elif printing:
                for line in [*([result.file] if titled else []), *lines(result)]:
                    click.echo(printable(line))
            if table or output:
                kept.append(records.record(result) if table else result)
    if output:
        write_atomically(output, table(kept).encode() if table else _content(kept, suffix))
    elif table:
        click.echo(table(kept).replace("\r\n", "\n"), nl=False)
    if failed:
        raise click.exceptions.Exit(1)


def _explained(predictor: Predictor, runs: Sequence[Any], progress: Progress, explain: bool) -> Iterator[Result]:
    said: list[str] = []
    for done, result in enumerate(predictor.stream(runs), 1):
        for note in predictor.notes if explain and result.error is None else []:
            if note not in said:
                said.append(note)
                click.echo(printable(note), err=True)
        progress("Running", done, len(runs))
        yield result


def _content(results: Sequence[Result], suffix: str) -> bytes:
    file = io.BytesIO()
    if suffix in PICTURES:
        results[0].draw().save(file, Image.registered_extensions()[suffix], **_PICTURE_OPTIONS)
        return file.getvalue()
    arrays = [_stacked([result.outputs[name] for result in results]) for name in results[0].outputs]
    if suffix == ".npy":
        np.save(file, arrays[0])
    else:
        named: dict[str, Any] = dict(zip(_keys(list(results[0].outputs)), arrays, strict=True))
        np.savez(file, **named)
    return file.getvalue()


def _stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len({array.shape for array in arrays}) > 1:
        raise ValueError("the files' outputs differ in shape, so they make no one array; write a .json file")
    array = np.stack(arrays) if len(arrays) > 1 else arrays[0]
    return array.astype(np.bytes_) if array.dtype == STRING else array  # objects would be pickled


def _keys(names: Sequence[str]) -> Sequence[str]:
    """A key names a file in the archive and is a keyword of `savez`, so only plain, distinct words will do."""
    usable = {name for name in names if name.isidentifier()} - {"file", "allow_pickle"}
    return names if len(usable) == len(names) else [f"output_{position}" for position in range(len(names))]
