"""Showing how far a long job has come."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress

from litejit.cli.common import console
from litejit.media.progress import Progress, quietly


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """One bar on standard error, for whichever stage is running. It goes when done, and shows on terminals only."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        yield quietly
        return
    columns = "{task.description}", progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=errors, transient=True, redirect_stdout=False) as bar:

        def show(stage: str, done: int, total: int | None) -> None:
            if [task.description for task in bar.tasks] != [stage]:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(stage, total=total)
            bar.update(bar.task_ids[0], completed=done, total=total)

        yield show
