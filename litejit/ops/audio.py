"""AudioSpectrogram and Mfcc, TensorFlow's front end for speech. Both compute in float64."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from litejit.graph import Node, Shape, limits
from litejit.graph.memo import remember
from litejit.ops.base import Arrays, AxisMap, Operator, operator, same_axes
from litejit.ops.checks import check_rank, check_same_type, check_scalar, check_type, require
from litejit.ops.dtypes import FLOAT32, FLOAT64, INT32

ENERGY_FLOOR = 1e-12


@operator("AudioSpectrogram")
class AudioSpectrogram(Operator):
    """From [samples, channels] to [channels, frames, bins]. Each frame has a periodic Hann window."""

    types = (FLOAT32,)
    window_size: int = 0
    stride: int = 0
    magnitude_squared: bool = False

    @property
    def fft_length(self) -> int:
        return 1 << (self.window_size - 1).bit_length()

    @property
    def window(self) -> np.ndarray:
        return np.hanning(self.window_size + 1)[:-1]

    def shapes(self, node: Node) -> list[Shape]:
        check_rank(node.input(), 2)
        check_same_type(node.input(), node.output)
        require(self.window_size >= 2, f"its window_size is {self.window_size}, but must be at least 2")
        require(self.stride >= 1, f"its stride is {self.stride}, but must be positive")
        samples, channels = node.input().shape
        return [(channels, max(0, (samples - self.window_size) // self.stride + 1), self.fft_length // 2 + 1)]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        frames = sliding_window_view(arrays[0].T, self.window_size, 1)[:, :: self.stride]
        magnitudes = np.abs(np.fft.rfft(frames * self.window, self.fft_length))
        return magnitudes**2 if self.magnitude_squared else magnitudes

    def axis_map(self, node: Node) -> AxisMap:
        return {(0, 1): 0}

    def work(self, node: Node) -> int:
        return 4 * node.output.size * self.fft_length.bit_length()


def _mel(hertz: ArrayLike) -> np.ndarray:
    return 1127 * np.log1p(np.divide(hertz, 700))


def _bin_width(node: Node, rate: int) -> float:
    return 0.5 * rate / (node.input().shape[2] - 1)


@operator("Mfcc")
class Mfcc(Operator):
    """From a squared spectrogram and its sample rate to [channels, frames, cepstral coefficients]."""

    types = (FLOAT32,)
    arity = (2, 2)
    upper_frequency_limit: int = 0  # in hertz; TFLite drops any fraction
    lower_frequency_limit: int = 0
    filterbank_channel_count: int = 0
    dct_coefficient_count: int = 0

    def shapes(self, node: Node) -> list[Shape]:
        x, rate, bands = node.input(0), node.input(1), self.filterbank_channel_count
        check_rank(x, 3)
        check_same_type(x, node.output)
        check_type(rate, [INT32])
        check_scalar(rate)
        require(x.shape[2] >= 2, f"{x!r} must have at least 2 frequency bins")
        low, high = self.lower_frequency_limit, self.upper_frequency_limit
        require(0 <= low < high < 2**31, f"its frequencies, {low} to {high}, are not a range of positive int32 values")
        require(0 < self.dct_coefficient_count <= bands, f"its dct_coefficient_count must be from 1 to {bands}")
        limits.check_shape((self._rows(node), bands), FLOAT64, "its filter bank, with its energies and cosines,")
        return [(*x.shape[:2], self.dct_coefficient_count)]

    def _rows(self, node: Node) -> int:
        """Of the three matrices that have a column for each band."""
        channels, frames, bins = node.input().shape
        return channels * frames + bins + self.dct_coefficient_count

    def bins(self, node: Node, rate: int) -> range | None:
        """Those between its frequency limits. None if the upper one is past half the rate, for which TFLite gives 0."""
        width = _bin_width(node, rate)
        first, last = int(1.5 + self.lower_frequency_limit / width), int(self.upper_frequency_limit / width)
        return range(first, last + 1) if last < node.input().shape[2] else None

    def filter_bank(self, node: Node, rate: int, bins: range) -> np.ndarray:
        """[bins, bands]. Each band is a triangle on the mel scale, which falls to 0 at its neighbours' centres."""
        low, high = _mel(self.lower_frequency_limit), _mel(self.upper_frequency_limit)
        corners, spacing = np.linspace(low, high, self.filterbank_channel_count + 2, retstep=True)
        distances = np.abs(_mel(np.arange(bins.start, bins.stop) * _bin_width(node, rate))[:, None] - corners[1:-1])
        return np.maximum(0, 1 - distances / spacing)

    @property
    def cosines(self) -> np.ndarray:
        """[bands, coefficients], of the discrete cosine transform."""
        bands = self.filterbank_channel_count
        angles = np.outer(np.arange(bands) + 0.5, np.arange(self.dct_coefficient_count)) * (math.pi / bands)
        return math.sqrt(2 / bands) * np.cos(angles)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, rate = arrays[0], arrays[1].item()
        require(rate > 0, f"its sample rate is {rate}, but must be positive")
        if (bins := self.bins(node, rate)) is None:
            return np.zeros(node.output.shape, FLOAT32)
        bank, cosines = remember(node, rate, lambda: (self.filter_bank(node, rate, bins), self.cosines))
        energies = np.sqrt(x[..., bins.start : bins.stop], dtype=FLOAT64) @ bank
        return np.log(np.maximum(energies, ENERGY_FLOOR)) @ cosines

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes([0, 1])

    def work(self, node: Node) -> int:
        return self.filterbank_channel_count * (node.input().size + node.output.size + 16 * self._rows(node))
