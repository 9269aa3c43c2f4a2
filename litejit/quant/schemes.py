"""The kinds of quantized file that can be asked for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit.ops.dtypes import FLOAT32, INT8, INT16, UINT8


@dataclass(frozen=True)
class Scheme:
    name: str
    activations: np.dtype  # float32 where only the weights are stored as integers
    fallback: str  # what to try if the result is poor
    weight_bits: int = 8
    mixed: bool = False  # only the matrix products are sure to have the type of `activations`

    @property
    def static(self) -> bool:
        """Whether activations have scales, which takes calibration data."""
        return self.activations != FLOAT32

    @property
    def plain(self) -> bool:
        """Whether all is to be 8-bit, in the forms that every runtime has."""
        return self.activations.itemsize == 1 and not self.mixed


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("qs8", INT8, "--scheme mixed or --scheme 16x8"),
        Scheme("qu8", UINT8, "--scheme qs8"),
        Scheme("mixed", INT8, "--scheme dynamic8", mixed=True),
        Scheme("16x8", INT16, "--scheme dynamic8"),
        Scheme("dynamic8", FLOAT32, "--min-snr, which keeps the noisiest layers in float"),
        Scheme("int4", FLOAT32, "--scheme dynamic8", weight_bits=4),
    )
}
