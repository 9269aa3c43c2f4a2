"""A folder like one of timm's, for MobileNet v1 at width 0.25, and the same network in plain NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

NAME = "mobilenet_v1_0.25_32"
STAGES = [(1, 16, 1), (2, 32, 2), (2, 64, 2), (6, 128, 2), (2, 256, 2)]  # blocks, channels, first stride
CONFIG = {"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 0.875, "interpolation": "bicubic"}}


def _layers():
    yield "conv_stem", "bn1", (8, 3, 3, 3), 2
    depth = 8
    for stage, (blocks, channels, stride) in enumerate(STAGES):
        for block in range(blocks):
            name = f"blocks.{stage}.{block}"
            yield f"{name}.conv_dw", f"{name}.bn1", (depth, 1, 3, 3), 1 if block else stride
            yield f"{name}.conv_pw", f"{name}.bn2", (channels, depth, 1, 1), 1
            depth = channels


def save(folder):
    rng = np.random.default_rng(0)
    weights = {"classifier.weight": rng.normal(0, 0.1, (1000, 256)), "classifier.bias": rng.normal(0, 1, 1000)}
    for name, norm, shape, _ in _layers():
        weights[f"{name}.weight"] = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        weights |= {f"{norm}.{part}": rng.uniform(0.7, 1.3, shape[0]) for part in ("weight", "running_var")}
        weights |= {f"{norm}.{part}": rng.normal(0, 0.2, shape[0]) for part in ("bias", "running_mean")}
    save_file({name: np.float32(array) for name, array in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return weights


def logits(weights, x):
    """As PyTorch computes them, from one picture with its channels first."""
    for name, norm, shape, stride in _layers():
        padded = np.pad(x, [(0, 0)] + [(shape[2] // 2,) * 2] * 2)
        windows = np.lib.stride_tricks.sliding_window_view(padded, shape[2:], (1, 2))[:, ::stride, ::stride]
        x = np.einsum("chwij,cmij->chw" if shape[1] == 1 else "chwij,ocij->ohw", windows, weights[f"{name}.weight"])
        parts = "weight", "bias", "running_mean", "running_var"
        gain, shift, mean, variance = (weights[f"{norm}.{part}"][:, None, None] for part in parts)
        x = np.clip(gain * (x - mean) / np.sqrt(variance + 1e-5) + shift, 0, 6)
    return weights["classifier.weight"] @ x.mean(axis=(1, 2)) + weights["classifier.bias"]
