"""The README's chart: a group of bars for each model."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .measure import OURS, Comparison
from .report import duration, times

_COLOURS = {OURS: "#0b6bcb", "LiteRT": "#8a939c", "OpenVINO": "#c5cbd1", "OpenVINO bf16": "#e0b15e"}
_STYLE = {"font.size": 9, "svg.hashsalt": "litejit", "text.parse_math": False}


def draw(results: Sequence[Comparison], subtitle: str, path: Path) -> None:
    runtimes = [runtime for runtime in _COLOURS if any(runtime in result.times for result in results)]
    thickness = 0.8 / max(len(runtimes), 1)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8, 1 + 0.2 * len(runtimes) * len(results)), layout="constrained")
        axes = figure.subplots()
        for place, runtime in enumerate(runtimes):
            shown = {at: result for at, result in enumerate(results) if runtime in result.times}
            bars = axes.barh(
                [at + (place + 0.5) * thickness - 0.4 for at in shown],
                [result.times[runtime] for result in shown.values()],
                thickness * 0.92,
                color=_COLOURS[runtime],
                label=runtime,
            )
            emphasis = {"color": _COLOURS[OURS], "weight": "bold"} if runtime == OURS else {"color": "#57606a"}
            axes.bar_label(bars, [_label(result, runtime) for result in shown.values()], padding=3, **emphasis)
        axes.set_yticks(range(len(results)), [result.name for result in results])
        axes.set_xticks([])
        axes.margins(x=0.1, y=0.01)
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.set_title(f"Time for one call, shorter is better\n{subtitle}", loc="left", fontsize=10)
        figure.legend(loc="outside lower center", ncols=len(runtimes), frameon=False)
        figure.savefig(path, metadata={"Date": None})


def _label(result: Comparison, runtime: str) -> str:
    gain = f"  ({times(result.ratio)})" if runtime == OURS and result.ratio else ""
    return duration(result.times[runtime]) + gain
