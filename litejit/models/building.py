"""The .tflite file for a name."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from litejit.delegate.devices import default_device
from litejit.format import read, write
from litejit.graph import Graph, Module
from litejit.media import provenance
from litejit.media.preprocessing import Preprocessing
from litejit.media.progress import Progress, no_progress
from litejit.models.names import Variant, parse
from litejit.models.pictures import dead_leaves
from litejit.models.pretrained import Checkpoint, Folder, TimmPreprocessing, class_names
from litejit.models.seeded import seeded
from litejit.quant.calibrate import calibrate
from litejit.quant.convert import Recipe, convert
from litejit.quant.data import CalibrationData
from litejit.quant.half import halve_weights
from litejit.quant.quantizer import quantize_graphs
from litejit.quant.schemes import SCHEMES
from litejit.runtime import cache

_PICTURES, _RESCALING_PICTURES = 24, 8


def build(name: str) -> bytes:
    """A model such as `mobilenet_v2_qs8` or `mobilenet_v2_0.35_96_fp16`, with seeded weights. It compiles nothing."""
    variant = parse(name)
    graph, ranges = seeded(variant)
    if variant.type in SCHEMES:
        graph = convert(graph, Recipe(SCHEMES[variant.type].activations, ranges)).graph
    return write(Preprocessing(graph.inputs[0], (127.5,), (127.5,)).recorded_in(_module(variant, graph, "seeded")))


def build_pretrained(
    name: str, weights: Folder | None = None, progress: Progress = no_progress
) -> tuple[bytes, TimmPreprocessing]:
    """A model with timm's weights, from the hub or a folder, and what it expects of a photo.

    The file records that, and where the weights are from. With the hub's weights it also names the classes.
    """
    checkpoint = Checkpoint(parse(name), weights)
    content = build_from(checkpoint, progress)
    with suppress(RuntimeError):  # the weights may be on this machine while the names and the network are not
        content = content if weights else write(provenance.add(read(content), labels=class_names()))
    return content, checkpoint.preprocessing


def build_from(checkpoint: Checkpoint, progress: Progress) -> bytes:
    """Quantizing takes seconds, so its result is kept in the disk cache."""
    variant = checkpoint.variant
    if variant.type not in SCHEMES:
        return _annotated(_module(variant, checkpoint.graph(), "ImageNet"), checkpoint)
    key = f"{variant} {checkpoint.preprocessing} {checkpoint.origin}"
    if not (content := cache.load(key)):
        cache.store(key, content := _annotated(_quantized(checkpoint, progress), checkpoint))
    return content


def _annotated(module: Module, checkpoint: Checkpoint) -> bytes:
    module = checkpoint.preprocessing.for_input(module.main.inputs[0]).recorded_in(module)
    return write(provenance.add(module, weights=checkpoint.origin))


def _module(variant: Variant, graph: Graph, weights: str) -> Module:
    graph = halve_weights(graph) if variant.type == "fp16" else graph
    return Module((graph,), description=f"{variant} with {weights} weights")


@default_device("cpu")  # so that a name stands for the same file with any LITEJIT_DEVICE
def _quantized(checkpoint: Checkpoint, progress: Progress) -> Module:
    variant, preprocessing = checkpoint.variant, checkpoint.preprocessing
    pictures = [preprocessing.normalized(np.asarray(picture)) for picture in dead_leaves(variant.size, _PICTURES)]
    module = read(write(_module(variant, checkpoint.graph(), "ImageNet")))
    # Synthetic pictures show no objects, so the late layers' activations are smaller than on photos. The ranges
    # therefore also cover a copy of the network that is rescaled to give ImageNet's statistics on these pictures.
    rescaled = read(write(checkpoint.rescaled(np.stack(pictures[:_RESCALING_PICTURES]))))
    scheme = SCHEMES[variant.type]
    calibration = calibrate(module, CalibrationData(module, pictures), scheme, progress, rescaled)
    return quantize_graphs(module, {0: calibration}, scheme, progress)[0]
