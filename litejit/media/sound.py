"""Sound files as a model's inputs: at its rate, with its channels, in windows of its length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.format import metadata
from litejit.format.files import File, reason
from litejit.graph import Module, Tensor
from litejit.ops.tolerances import is_float

SUFFIXES = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"})
UNSUPPORTED_FORMATS = {".m4a": "AAC", ".aac": "AAC", ".wma": "WMA", ".amr": "AMR"}

_RATES = (100, 768_000)
_BLOCK = 2**16  # frames read at a time


class SoundWindow(NamedTuple):
    start: float  # in seconds
    end: float
    samples: np.ndarray


@dataclass(frozen=True)
class Windowing:
    """Cuts a sound into windows that do not overlap. The last is filled with silence."""

    tensor: Tensor
    rate: int
    channels: int = 1

    def __call__(self, file: File) -> Iterator[SoundWindow]:
        done = 0
        for frames in self._windows(_blocks(file, self.rate, self.channels)):
            yield SoundWindow(done / self.rate, (done + len(frames)) / self.rate, self._stored(frames))
            done += len(frames)
        if not done:
            raise ValueError(f"cannot read {file}: it has no sound")

    def __str__(self) -> str:
        channels = "one channel" if self.channels == 1 else f"{self.channels} channels"
        windows = f"in windows of {self._length / self.rate:g} s" if self._length else "whole"
        return f"Sounds are taken at {self.rate:,} Hz in {channels}, {windows}."

    @property
    def _length(self) -> int | None:
        """Of a window in frames, or None if the input takes any."""
        return None if _open_axis(self.tensor) is not None else self.tensor.size // self.channels

    def _windows(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        waiting = [np.empty((0, self.channels), np.float32)]
        for block in blocks:
            waiting.append(block)
            if self._length and (whole := sum(map(len, waiting)) // self._length * self._length):
                frames = np.concatenate(waiting)
                yield from frames[:whole].reshape(-1, self._length, self.channels)
                waiting = [frames[whole:]]
        if len(rest := np.concatenate(waiting)):
            yield rest

    def _stored(self, frames: np.ndarray) -> np.ndarray:
        tensor = self.tensor
        samples = np.pad(frames, ((0, (self._length or len(frames)) - len(frames)), (0, 0)))
        if tensor.quantization:
            samples = np.asarray(ops.quantize(samples, tensor))
        elif not is_float(tensor.dtype):  # 16-bit PCM
            samples = np.clip(np.round(samples * 2**15), *tensor.limits)
        shape = [-1 if axis == _open_axis(tensor) else size for axis, size in enumerate(tensor.shape)]
        planar = self.channels > 1 and shape[-2:-1] == [self.channels]
        return (samples.T if planar else samples).reshape(shape).astype(tensor.dtype)


def for_input(module: Module, tensor: Tensor, rate: int | None = None) -> Windowing:
    """The windows for one of the main graph's inputs, at the rate given or else at that of its metadata."""
    position = metadata.input_position(module, tensor)
    stated, channels = (position is not None and metadata.audio(module, position)) or (None, 1)
    lengths = [size for size in tensor.shape if size not in (1, channels)]
    numeric = is_float(tensor.dtype) or tensor.quantization or tensor.dtype == np.int16
    if not numeric or len(lengths) != (_open_axis(tensor) is None) or tensor.size % channels:
        raise ValueError(
            f"input {tensor!r} is not a run of samples; give it an .npy file of the features that it takes"
        )
    if not (rate := rate or stated):
        raise ValueError(
            f"the model does not say at what rate input {tensor!r} takes sound. "
            "Add the one that it was trained with, such as --rate 16000 (rate= in Python). "
            "If it takes a spectrogram, give it an .npy file of that instead"
        )
    if not _RATES[0] <= rate <= _RATES[1]:
        raise ValueError(f"the rate must be from {_RATES[0]} to {_RATES[1]:,} Hz, not {rate}")
    return Windowing(tensor, rate, channels)


def _open_axis(tensor: Tensor) -> int | None:
    """That of time, if its length is open. The first of several axes is the batch."""
    sizes = tensor.signature or ()
    return next((axis for axis, size in enumerate(sizes) if size == -1 and (axis or len(sizes) == 1)), None)


def _blocks(file: File, rate: int, channels: int) -> Iterator[np.ndarray]:
    """Frames from -1 to 1. Where the file has other channels than are asked for, each is the mean of all."""
    import soundfile  # slow to import
    import soxr

    try:
        with open(file, "rb") as stream, soundfile.SoundFile(stream) as sound:
            resampler = soxr.ResampleStream(sound.samplerate, rate, channels) if sound.samplerate != rate else None
            step = max(1, min(_BLOCK, _BLOCK * sound.samplerate // rate))
            last = False
            while not last:
                block = sound.read(step, "float32", always_2d=True)
                last = len(block) < step
                if sound.channels != channels:
                    block = block.mean(axis=1, keepdims=True).repeat(channels, axis=1)
                yield resampler.resample_chunk(block, last) if resampler else block
    except OSError as error:
        raise ValueError(f"cannot read {file}: {reason(error)}") from error
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"cannot read {file}: it is damaged, or in an encoding that libsndfile does not read "
            f"({error.error_string.rstrip('.')}); save it as PCM WAV or FLAC"
        ) from error
