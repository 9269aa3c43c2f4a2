"""The options of LiteRT's `CompiledModel`. Those that are not described here have no effect in litejit."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from types import SimpleNamespace
from typing import Any

__all__ = ["CpuKernelMode", "CpuOptions", "Environment", "EnvironmentOptions", "HardwareAccelerator", "Options"]
__all__ += ["AppleCoreAiOptions", "GpuOptions", "IntelOpenVinoOptions", "QualcommOptions"]

HardwareAccelerator = IntFlag("HardwareAccelerator", ["CPU", "GPU", "NPU"])
CpuKernelMode = IntEnum("CpuKernelMode", {"DELEGATE": 0, "XNNPACK": 0, "REFERENCE": 1, "BUILTIN": 2})
EnvironmentOptions = AppleCoreAiOptions = GpuOptions = IntelOpenVinoOptions = QualcommOptions = SimpleNamespace


@dataclass
class CpuOptions:
    num_threads: int = 0  # 0 for one, -1 for every core
    kernel_mode: CpuKernelMode | None = None  # REFERENCE runs the NumPy reference
    enable_ynnpack: bool = False
    xnnpack_flags: int | None = None
    xnnpack_weight_cache_path: str = ""


class Options:
    def __init__(self, hardware_accelerators: int = HardwareAccelerator.CPU, cpu_options: Any = None, **others: Any):
        self.hardware_accelerators = hardware_accelerators  # which must include the CPU
        self.cpu_options = cpu_options or CpuOptions()
        for name in "gpu_options", "qualcomm_options", "intel_openvino_options", "apple_coreai_options":
            setattr(self, name, others.get(name) or SimpleNamespace())

    @classmethod
    def create(cls) -> Options:
        return cls()


class Environment(SimpleNamespace, AbstractContextManager):
    @classmethod
    def create(cls, options: Any = None, **paths: str) -> Environment:
        return cls(options=options or EnvironmentOptions(**paths))

    def close(self, *_error: object) -> None:
        """It holds nothing."""

    __exit__ = close
