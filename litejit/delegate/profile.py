"""Where a call's time goes, step by step."""

from __future__ import annotations

import csv
import io
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from itertools import accumulate

import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from litejit.delegate.backend import Backend, StepInfo, fused, ranges
from litejit.delegate.frames import Timings

_BAR_WIDTH = 12


@dataclass(frozen=True)
class Step:
    """One kernel call, with the nodes that were fused into it, or one node on the reference."""

    nodes: tuple[int, ...]  # indices in the file
    operators: tuple[str, ...]
    kernel: str
    seconds: float
    macs: int
    gmacs_per_second: float
    gigabytes_per_second: float
    share_of_ceiling: float  # of the multiply-adds a second that the threads reach in a loop of nothing else


@dataclass(frozen=True)
class Profile:
    """Print it for a table."""

    steps: tuple[Step, ...]
    isa: str
    threads: int

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def to_json(self) -> str:
        return json.dumps({"seconds": self.seconds, **asdict(self)}, indent=1)

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, [field.name for field in fields(Step)], lineterminator="\n")
        writer.writeheader()
        for step in self.steps:
            writer.writerow(
                asdict(step) | {"nodes": " ".join(map(str, step.nodes)), "operators": " ".join(step.operators)}
            )
        return text.getvalue()

    def to_trace(self) -> str:
        """The steps end to end, in the Trace Event format that Perfetto opens."""
        ends = list(accumulate((step.seconds * 1e6 for step in self.steps), initial=0.0))
        events = [
            {
                "name": fused(step.operators),
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "ts": start,
                "dur": end - start,
                "args": asdict(step),
            }
            for step, start, end in zip(self.steps, ends, ends[1:], strict=False)
        ]
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})

    def __rich__(self) -> Table:
        figures = [Column(name, justify="right", no_wrap=True) for name in ("µs", "GMAC/s", "ceiling", "share")]
        words = [Column(name, overflow="fold") for name in ("nodes", "operators", "kernel")]
        caption = f"{self.seconds * 1e6:,.1f} µs in all; {self.isa}, threads: {self.threads}"
        table = Table(
            Column("step", justify="right", no_wrap=True),
            *words,
            *figures,
            Column(width=_BAR_WIDTH),
            box=None,
            padding=(0, 1, 0, 0),
            caption=caption,
            caption_justify="left",
        )
        longest, total = max((step.seconds for step in self.steps), default=0) or 1, self.seconds or 1
        for number, step in enumerate(self.steps):
            rates = (f"{step.gmacs_per_second:.1f}", f"{step.share_of_ceiling:.0%}") if step.macs else ("", "")
            cells = (str(number), ranges(step.nodes), fused(step.operators), step.kernel, f"{step.seconds * 1e6:,.1f}")
            bar = "#" * round(_BAR_WIDTH * step.seconds / longest)
            table.add_row(*map(Text, (*cells, *rates, f"{step.seconds / total:.1%}", bar)))
        return table

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=160, force_jupyter=False).print(self)
        return text.getvalue().rstrip()


def measure(run: Callable[[Timings], None], backend: Backend | None, runs: int) -> Profile:
    """The median time of each step over `runs` runs, after one that warms up."""
    if runs < 1:
        raise ValueError(f"a profile takes at least one run, not {runs}")
    run([])
    infos: dict[int, StepInfo] = {}
    totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((runs, 2)))  # the seconds and the rows of each run
    for number in range(runs):
        timings: Timings = []
        run(timings)
        for info, *figures in timings:
            infos[id(info)] = info
            totals[id(info)][number] += figures
    steps = []
    for key, info in infos.items():
        seconds, rows = np.median(totals[key], axis=0).tolist()
        macs = round(info.macs * rows)
        gmacs, gigabytes = (macs / seconds / 1e9, info.traffic * rows / seconds / 1e9) if seconds else (0.0, 0.0)
        share = gmacs / backend.ceiling(info.integer) if backend and macs else 0.0
        steps.append(Step(info.nodes, info.operators, info.kernel, seconds, macs, gmacs, gigabytes, share))
    return Profile(tuple(steps), *((backend.isa, backend.threads) if backend else ("reference", 1)))
