"""What is known of the YOLO models that Ultralytics' exporter writes."""

from __future__ import annotations

import ast
import json
from collections.abc import Sequence
from typing import NamedTuple

from litejit.format import attachments
from litejit.graph import Module, Tensor

_LONGEST = 2**20  # bytes of metadata; 21,000 class names take half of it
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))


class Export(NamedTuple):
    task: str  # "detect", "segment", "classify", "pose" or "obb"
    names: list[str]


def export(module: Module) -> Export | None:
    """The packed metadata: JSON in newer files, and in older ones a Python literal that passes for the label file."""
    for content in attachments.unpack(module.attachments).values():
        if content.startswith(b"{") and len(content) <= _LONGEST:
            for parse in json.loads, ast.literal_eval:
                try:
                    found = parse(content.decode())
                    names = {int(number): str(name) for number, name in found["names"].items()}
                    return Export(str(found["task"]), [names[number] for number in range(len(names))])
                except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError, MemoryError):
                    continue
    return None


def find_head(outputs: Sequence[Tensor], size: tuple[int, int]) -> int | None:
    """Which output is [1, 4 + classes + ..., cells], with a column for each cell of YOLO's grids over this size."""
    width, height = size
    cells = {sum(-(-width // stride) * -(-height // stride) for stride in strides) for strides in _STRIDES}
    heads = (at for at, y in enumerate(outputs) if len(y.shape) == 3 and y.shape[1] > 4 and y.shape[2] in cells)
    return next(heads, None)
