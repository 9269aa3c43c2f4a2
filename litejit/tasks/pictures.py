"""The output of a picture-to-picture model as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from PIL import Image

from litejit import ops
from litejit.graph import Tensor
from litejit.media.preprocessing import Levels, layout
from litejit.tasks import postprocessing
from litejit.tasks.decoding import MOST_STRIDE, Decoded, Decoder, PhotoView, RunOutputs

_RANGES = {ops.Logistic: (0, 1), ops.Tanh: (-1, 1)}


def picture(run: RunOutputs) -> Decoder | None:
    """The first output that is grey or RGB and has the proportions of the input, which was a photo."""
    at = next((at for at, tensor in enumerate(run.outputs) if _is_picture(run, tensor)), None)
    if at is None:
        return None
    tensor = run.outputs[at]
    levels, reason = _levels(run, tensor)

    def decode(values: Sequence[np.ndarray], view: PhotoView) -> Decoded:
        return Decoded({}, make_picture=partial(_draw, values[at], tensor, levels, view))

    return Decoder("raw", decode, f"As a picture, the output goes from black to white {reason}.")


def _is_picture(run: RunOutputs, tensor: Tensor) -> bool:
    found = layout(tensor)
    if not (found and run.size and run.levels and tensor.size and tensor.shape[0] == 1 and tensor.dtype.kind in "fiu"):
        return False
    across, down = (side / own for side, own in zip(run.size, found.size, strict=True))
    return abs(across / down - 1) < 0.1 and across <= MOST_STRIDE


def _levels(run: RunOutputs, tensor: Tensor) -> tuple[Levels | None, str]:
    """With the reason for them. None for a map, such as of depths, whose range is its own."""
    found = layout(tensor)
    assert found and run.levels
    if run.choices.output_range:
        return Levels(*np.array(run.choices.output_range)[:, None]), "as the options say"
    for kind, ends in _RANGES.items():
        if postprocessing.ends_in(run.model, tensor, kind):
            return Levels(*np.array(ends)[:, None]), f"between {ends[0]} and {ends[1]}, as its {kind.name} does"
    if found.channels < len(run.levels.black):
        return None, "between its least and its greatest value"
    if tensor.dtype.kind != "f" and not tensor.quantization:
        low = -128 if tensor.dtype == np.int8 else 0
        return Levels(np.array([low]), np.array([low + 255])), f"between {low} and {low + 255}"
    return run.levels, "as the input does"


def _draw(values: np.ndarray, tensor: Tensor, levels: Levels | None, view: PhotoView) -> Image.Image:
    found = layout(tensor)
    assert found
    (width, height), real = found.size, postprocessing.real(values, tensor)[0]
    real = (real.transpose(1, 2, 0) if found.planar else real.reshape(height, width, -1))[view.inside(height, width)]
    if not np.isfinite(real).all():
        raise ValueError(f"output {tensor!r} makes no picture: it has NaN or infinite values")
    black, white = np.array(levels or (real.min(), real.max()), np.float32)
    shares = (real - black) / np.where(white == black, np.float32(1), white - black)
    if np.mean(abs(shares - 0.5) > 1) > 0.25:
        raise ValueError(
            f"output {tensor!r} has values from {real.min():.3g} to {real.max():.3g}, far beyond black and white; "
            "give theirs as --output-range BLACK WHITE (output_range= in Python)"
        )
    pixels = np.rint(255 * shares.clip(0, 1)).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if found.channels == 1 else pixels)
    left, top, right, bottom = view.place(np.array([0, 0, 1, 1]))
    scale = min(image.width / (right - left), image.height / (bottom - top))  # a stretch is undone
    size = max(1, round(scale * (right - left))), max(1, round(scale * (bottom - top)))
    return image.resize(size, Image.Resampling.LANCZOS)
