"""What an evaluation found, as data, as tables and as JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from litejit.media import page
from litejit.media.text import Table, duration, file_size
from litejit.tasks.gallery import STYLE, GalleryItem, gallery
from litejit.tasks.measures import Estimate

_LISTED = 20


class ClassScore(NamedTuple):
    number: int
    label: str
    examples: int
    right: int
    mistaken_for: str | None  # most often

    def rank(self) -> tuple[float, int, int]:
        return self.right / self.examples, -self.examples, self.number


class Score(NamedTuple):
    """One model's figures. Those that need the truth, a classifier or a model before it are None without."""

    name: str
    size: int  # in bytes
    latency: float  # in seconds, for one input on one thread
    preprocessing: str
    top1: Estimate | None
    top5: Estimate | None
    top1_change: Estimate | None  # from the first model's
    agreement: Estimate | None  # of its top class with the first model's
    snr: float | None  # in dB, with the first model's outputs as the signal
    classes: list[ClassScore]  # the worst first


@dataclass(frozen=True)
class Evaluation:
    data: str
    count: int  # of the examples that were read
    labelled: int  # of those, the ones with a truth
    models: list[Score]
    disagreements: list[GalleryItem]  # the clearest first
    mistakes: list[GalleryItem]  # of the first model, the most confident first
    unreadable: list[str]  # a message for each
    notes: list[str]

    def tables(self) -> list[Table]:
        """Each model's own figures, and then those against the first. Columns with no figure are left out."""
        own = [["model", "size", "latency", "top-1", "top-5"]]
        against = [[f"against {self.models[0].name}", "top-1 change", "agreement", "signal to noise"]]
        for x in self.models:
            own.append([x.name, file_size(x.size), duration(x.latency), _share(x.top1), _share(x.top5)])
        for x in self.models[1:]:
            snr = "" if x.snr is None else f"{x.snr:.1f} dB"
            against.append([x.name, _share(x.top1_change, "+"), _share(x.agreement), snr])
        tables = (
            [*map(list, zip(*(x for x in zip(*rows, strict=True) if any(x[1:])), strict=True))]
            for rows in (own, against)
        )
        return [table for table in tables if table and len(table[0]) > 1]

    def summary(self) -> list[str]:
        """The sentences that go with the tables."""
        counted = f"{self.count:,} example{'s' * (self.count != 1)}"
        if 0 < self.labelled < self.count:
            counted += f", {self.labelled:,} of them with a truth"
        if self.unreadable:
            counted += f"; {len(self.unreadable):,} more could not be read"
        intervals = " Brackets hold 95% confidence intervals." * any(x.top1 or x.agreement for x in self.models)
        ways: dict[str, list[str]] = {}
        for x in self.models:
            ways.setdefault(x.preprocessing, []).append(x.name)
        preprocessing = (f"{', '.join(names)}: " * (len(ways) > 1) + way for way, names in ways.items() if way)
        return [f"{counted}.{intervals} Latency is for one input on one thread.", *preprocessing, *self.notes]

    def json(self) -> str:
        return json.dumps(_plain(vars(self)), indent=2) + "\n"

    def html(self) -> str:
        """A page that needs no other file, with the worst classes and the pictures on which the models disagree."""
        parts = [page.table(rows, figures=len(rows[0]) - 1) for rows in self.tables()]
        parts += [page.element("p", sentence) for sentence in self.summary()]
        names = [model.name for model in self.models]
        if self.disagreements:
            parts += [page.element("h2", "Where the models disagree most"), gallery(self.disagreements, names)]
        if len(worst := self._worst_classes()) > 1:
            parts += [page.element("h2", "The worst classes"), page.table(worst, figures=len(names) + 1)]
        if self.mistakes:
            parts += [page.element("h2", f"The most confident mistakes of {names[0]}"), gallery(self.mistakes, names)]
        if self.unreadable:
            items = "".join(page.element("li", message) for message in self.unreadable[:_LISTED])
            more = f"<li>and {len(self.unreadable) - _LISTED:,} more</li>" * (len(self.unreadable) > _LISTED)
            parts += [page.element("h2", "Files that could not be read"), f"<ul>{items}{more}</ul>"]
        return page.document(f"Evaluation on {self.data}", parts, STYLE)

    def _worst_classes(self) -> Table:
        """Each by the model that does worst on it."""
        columns = [{x.number: x for x in model.classes} for model in self.models]
        worst = (min((column[number] for column in columns), key=lambda x: x.right) for number in columns[0])
        rows = [["class", "most often taken for", "examples", *(model.name for model in self.models)]]
        for x in sorted((x for x in worst if x.mistaken_for), key=ClassScore.rank)[:_LISTED]:
            shares = (f"{column[x.number].right / x.examples:.0%}" for column in columns)
            rows.append([x.label, x.mistaken_for or "", f"{x.examples:,}", *shares])
        return rows


def _share(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return ""
    low, high = (f"{100 * x:{sign}.1f}" for x in estimate[1:])
    return f"{estimate.value:{sign}.1%} ({low} to {high})"


def _plain(value: Any) -> Any:
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {"class" if key == "number" else key: _plain(item) for key, item in value.items() if key != "picture"}
    if isinstance(value, float):
        return float(f"{value:.6g}") if abs(value) < float("inf") else None
    return list(map(_plain, value)) if isinstance(value, list) else value
