"""Asking the operating system which optional instructions a 64-bit Arm CPU has."""

from __future__ import annotations

import ctypes
import sys
from typing import NamedTuple

from litejit.codegen.isa.caches import sysctl


class ArmFeature(NamedTuple):
    """How each system is asked about it."""

    linux_word: int  # for getauxval
    linux_bit: int
    apple: str  # for sysctlbyname
    windows: int  # for IsProcessorFeaturePresent


AT_HWCAP, AT_HWCAP2 = 16, 26
ARM_FEATURES = {
    "fullfp16": ArmFeature(AT_HWCAP, 10, "hw.optional.arm.FEAT_FP16", 67),
    "dotprod": ArmFeature(AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": ArmFeature(AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM", 66),
}


def arm_features() -> frozenset[str]:
    """What this 64-bit Arm CPU has, by LLVM's names."""
    return frozenset({"neon", *(name for name, feature in ARM_FEATURES.items() if _has(feature))})


def _has(feature: ArmFeature) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(feature.windows))
    if sys.platform == "darwin":
        return bool(sysctl(feature.apple))
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return bool(getauxval(feature.linux_word) >> feature.linux_bit & 1)
