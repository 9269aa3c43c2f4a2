"""How a long job tells its caller how far it has come."""

from __future__ import annotations

from collections.abc import Callable

# Told the stage, how much of it is done, and how much there is, if that is known.
Progress = Callable[[str, int, int | None], None]


def no_progress(_stage: str, _done: int, _total: int | None) -> None:
    """The `Progress` that shows nothing."""
