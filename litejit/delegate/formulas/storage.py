"""How a tensor's values lie in memory.

An 8-bit tensor may be held in the other signedness than its own, with 128 added to or taken from every value.
"""

from __future__ import annotations

from litejit.codegen.dsl import Type, Vec, type_of
from litejit.graph import Tensor, is_8_bit


def restore(value: Vec, type: Type) -> Vec:
    """Stored values as another storage type of the same tensor holds them: u8 and i8 differ by 128."""
    return value if value.type is type else (value ^ 0x80).view(type)


def shift(tensor: Tensor, type: Type) -> int:
    """What is added to a tensor's values, and so to its zero point and bounds, when they are held as `type`."""
    if not is_8_bit(tensor) or type is type_of(tensor.dtype):
        return 0
    return -128 if type.signed else 128


def zero_point(tensor: Tensor, type: Type) -> int:
    """The tensor's zero point when it is held as `type`."""
    return tensor.quant.zero_point + shift(tensor, type)
