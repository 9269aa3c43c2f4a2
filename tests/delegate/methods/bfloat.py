"""This CPU's best instruction set, with the bfloat16 dot product spelled out in plain vectors."""

from dataclasses import replace

from litejit.codegen.dsl import bf16, f32, fma, u32
from litejit.codegen.isa import Dot
from tests.delegate.targets import BEST


def _emulated(accumulator, x, w):
    """As vdpbf16ps does it: the odd product first, then the even one, each with one rounding."""
    x, w = x.view(u32), w.view(u32)
    accumulator = fma((x & 0xFFFF0000).view(f32), (w & 0xFFFF0000).view(f32), accumulator)
    return fma((x << 16).view(f32), (w << 16).view(f32), accumulator)


EMULATED = replace(BEST, half_dot=Dot(bf16, bf16, f32, 2, _emulated))
