"""Markdown tables, printed a row at a time so that a long run shows its progress."""

import platform
import re
import statistics
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from litejit.codegen import isa
from litejit.delegate.cpu.weights import WeightStore
from litejit.delegate.devices import open_backend
from litejit.media.text import printable

from .measure import OURS, Comparison, Setup, others

Columns = Mapping[str, Callable[[Comparison], str]]

_REASON_LENGTH = 200


def text(name: str) -> str:
    """A file name or a message as plain text in Markdown and on a terminal."""
    return re.sub(r"[\\|`*<\[]", r"\\\g<0>", printable(name))


def header(*titles: str) -> None:
    print()
    row(*titles)
    row("---", *["---:"] * (len(titles) - 1))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    )
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.2f} MB"


def conditions(setup: Setup) -> str:
    parts = [processor(), isa.select().name, f"{setup.threads} thread{'s' * (setup.threads > 1)}"]
    if setup.device != "cpu":
        parts[1:] = [open_backend(setup.device, None, 1, setup.precision, WeightStore()).isa]
    parts += [f"batch {setup.batch}"] * bool(setup.batch) + ["half precision"] * (setup.precision == "half")
    return ", ".join([*parts, f"through {setup.api}"])


def processor() -> str:
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def table(comparisons: Iterable[Comparison], setup: Setup, extra: Columns | None = None) -> list[Comparison]:
    """Print each comparison as it is made."""
    runtimes, extra, done = [OURS, *others(setup)], extra or {}, []
    header("model", *runtimes, "faster peer / litejit", *extra)
    for result in comparisons:
        cells = [duration(result.times.get(runtime)) for runtime in runtimes]
        row(text(result.name), *cells, times(result.ratio), *(cell(result) for cell in extra.values()))
        done.append(result)
    return done


def summary(results: Sequence[Comparison], setup: Setup) -> None:
    print(f"\n{conditions(setup)}.\n")
    compared("the faster peer", {result.name: result.ratio for result in results if result.ratio})
    for other in others(setup):
        both = [result for result in results if {OURS, other} <= result.times.keys()]
        compared(other, {result.name: result.times[other] / result.times[OURS] for result in both})
    for result in results:
        for runtime, reason in result.failures.items():
            print(f"- Skipped {runtime} on {text(result.name)}: {text(textwrap.shorten(reason, _REASON_LENGTH))}")


def compared(against: str, ratios: Mapping[str, float]) -> None:
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        print(
            f"- Against {against}: geometric mean {times(statistics.geometric_mean(ratios.values()))} "
            f"over {len(ratios)}, minimum {times(ratios[worst])} ({text(worst)})"
        )


def exit_status(results: Iterable[Comparison]) -> int:
    """A peer may fail on a model; litejit may not."""
    return int(any(OURS in result.failures for result in results))
