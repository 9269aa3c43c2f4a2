"""Synthetic pictures with the statistics of photos, to calibrate on when the user brings none."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_LEAVES = 600


def dead_leaves(size: int, count: int) -> Iterator[Image.Image]:
    """Shapes of all sizes dropped on one another, which gives the edges and the spectrum of natural scenes."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        # Drawn large and then reduced, for smooth edges.
        canvas = _heap(rng, 2 * size).filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.5))).reduce(2)
        shading = sum(
            _blotches(rng, size, cells) * max(0, rng.uniform(-0.5, 1)) * strength
            for cells, strength in ((3, 30), (16, 15), (size, 6))
        )
        yield Image.fromarray(np.clip(np.asarray(canvas) + shading, 0, 255).astype(np.uint8))


def _heap(rng: np.random.Generator, size: int) -> Image.Image:
    canvas = Image.new("RGB", (size, size), str(rng.choice(["black", "white", "grey", "skyblue"])))
    draw = ImageDraw.Draw(canvas)
    palette = rng.normal(rng.normal(115, 25), rng.uniform(40, 80), (8, 1)) + rng.normal(0, rng.uniform(5, 40), (8, 3))
    leaves = int(_LEAVES ** rng.uniform(0.6, 1))
    for radius in np.sort(np.minimum(size * 0.02 / rng.uniform(0, 1, leaves) ** 0.8, size))[::-1]:
        colour = np.clip(palette[rng.integers(len(palette))] + rng.normal(0, 15), 0, 255)
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.choice([3, 4, 6, 40])))
        outline = (
            np.exp(1j * rng.uniform(0, np.pi)) * radius * (np.cos(angles) + 1j * rng.uniform(0.1, 1) * np.sin(angles))
        )
        outline += complex(*rng.uniform(0, size, 2))
        draw.polygon([(point.real, point.imag) for point in outline], tuple(map(int, colour)))
    return canvas


def _blotches(rng: np.random.Generator, size: int, cells: int) -> np.ndarray:
    """Smooth grey noise with about this many bumps a side."""
    coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))[..., None]
