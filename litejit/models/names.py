"""Names of the built-in models: `FAMILY[_WIDTH[_SIZE]]_TYPE`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from litejit.models.families import FAMILIES

TYPES = ("fp32", "fp16", "qs8", "qu8")
NAMES = tuple(f"{family}_{kind}" for family in FAMILIES for kind in TYPES)
WIDTHS = (0.1, 4.0)
SIZES = (32, 1024)

_NAME = re.compile(rf"({'|'.join(FAMILIES)})(?:_(\d+(?:\.\d+)?)(?:_(\d+))?)?_({'|'.join(TYPES)})")


@dataclass(frozen=True)
class Variant:
    """What a name says."""

    family: str
    width: float
    size: int
    type: str

    def __str__(self) -> str:
        return f"{self.family}_{self.width}_{self.size}_{self.type}"


def is_name(text: str) -> bool:
    """Whether `text` has the form of a built-in model's name."""
    return _NAME.fullmatch(text) is not None


def parse(name: str) -> Variant:
    match = _NAME.fullmatch(name)
    if match is None:
        raise ValueError(
            f"{name!r} is not a built-in model. Names are FAMILY[_WIDTH[_SIZE]]_TYPE, such as mobilenet_v2_qs8 or "
            f"mobilenet_v2_0.35_96_qs8; the families are {', '.join(FAMILIES)}, and the types {', '.join(TYPES)}"
        )
    variant = Variant(match[1], float(match[2] or 1), int(match[3] or 224), match[4])
    for what, value, (least, most) in ("width", variant.width, WIDTHS), ("size", variant.size, SIZES):
        if not least <= value <= most:
            raise ValueError(f"{name}: the {what} must be from {least} to {most}, not {value}")
    return variant
