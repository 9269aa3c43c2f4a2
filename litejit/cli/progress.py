"""Showing how far a long job has come."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from litejit.media.progress import Progress, no_progress

if TYPE_CHECKING:
    from rich.progress import Progress as Bar


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """One bar on standard error, for whichever stage is running. It goes when done, and shows on terminals only."""
    with ExitStack() as stack:
        started = cache(lambda: stack.enter_context(_new_bar()))

        def show(stage: str, done: int, total: int | None) -> None:
            bar = started()
            if [task.description for task in bar.tasks] != [stage]:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(stage, total=total)
            bar.update(bar.task_ids[0], completed=done, total=total)

        yield show if sys.stderr.isatty() else no_progress


def _new_bar() -> Bar:
    from rich import progress  # slow to import, and a short job shows no bar

    from litejit.cli.terminal import console

    columns = "{task.description}", progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    return progress.Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
