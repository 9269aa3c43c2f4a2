"""How a model is to be run."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

PRECISIONS = ("float32", "half")


@dataclass(frozen=True)
class Options:
    """What the user asked for, which holds on any machine that it is pickled to. `litejit.load` explains each."""

    threads: int = 1
    precision: str = "float32"
    isa: str | None = None
    reference: bool = False
    strict: bool = False
    cache: bool = True
    device: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.threads, Integral) or self.threads < -1:
            raise ValueError(f"threads must be a positive integer, or 0 or -1 for every core, not {self.threads!r}")
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {self.precision!r}")
        if self.reference and self.strict:
            raise ValueError("strict mode refuses the reference kernels, so it cannot go with `reference`")
