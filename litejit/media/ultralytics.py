"""What is known of the YOLO models that Ultralytics' exporter writes."""

from __future__ import annotations

import ast
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from litejit.format import attachments
from litejit.graph import Module, Tensor
from litejit.media.framing import Size

_LONGEST = 2**20  # bytes of metadata; 21,000 class names take half of it
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))


class ExportMetadata(NamedTuple):
    task: str  # "detect", "segment", "classify", "pose", "obb", or "" if it is not known
    names: list[str]


def export(module: Module) -> ExportMetadata | None:
    """The packed metadata: JSON in newer files, and in older ones a Python literal that passes for the label file."""
    for content in attachments.unpack(module.attachments).values():
        if content.startswith(b"{") and len(content) <= _LONGEST:
            for parse in json.loads, ast.literal_eval:
                try:
                    found = parse(content.decode())
                    names = dict(enumerate(found["names"])) if isinstance(found["names"], list) else found["names"]
                    names = {int(number): str(name) for number, name in names.items()}
                    # YOLOv5 states a stride but no task, and its classifiers are normalized otherwise.
                    detects = "stride" in found and any(len(y.shape) == 3 for y in module.main.outputs)
                    task = str(found.get("task", "detect" if detects else ""))
                    return ExportMetadata(task, [names[number] for number in range(len(names))])
                except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError, MemoryError):
                    continue
    return None


def find_head(outputs: Sequence[Tensor], size: Size) -> int | None:
    """Which output is [1, 4 + classes + ..., cells], with a column for each cell of YOLO's grids over this size."""
    heads = (at for at, y in enumerate(outputs) if len(y.shape) == 3 and y.shape[1] > 4 and y.shape[2] in cells(size))
    return next(heads, None)


def cells(size: Size) -> set[int]:
    """How many there are in all of a model's grids, for each kind of model."""
    return {sum(math.prod(-(-side // stride) for side in size) for stride in strides) for strides in _STRIDES}
