"""Quantizing a file: each of its graphs, with the data that there is for it."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from litejit import ops
from litejit.delegate.devices import default_device
from litejit.format import write
from litejit.format.files import write_atomically
from litejit.graph import Graph, Module
from litejit.media.progress import Progress, no_progress
from litejit.ops.dtypes import FLOAT16, FLOAT32, INT8, INT16
from litejit.passes.composites import inline_composites
from litejit.quant.calibrate import Calibration, calibrate
from litejit.quant.convert import Recipe, convert
from litejit.quant.costs import cost
from litejit.quant.data import CalibrationData, Data, by_graph
from litejit.quant.half import halve_weights
from litejit.quant.layers import Layer, digest, embedding_table
from litejit.quant.prepare import check_float, prepare, widen_constants
from litejit.quant.report import GraphReport, Report, rank_layers
from litejit.quant.rules import hybrid_weights
from litejit.quant.schemes import SCHEMES, Scheme
from litejit.quant.tuning import Targets, Tuner
from litejit.runtime.file import ModelLike, open_file

WIDER_TYPES: dict[str, np.dtype] = {"float32": FLOAT32, "int16": INT16}


@dataclass(frozen=True)
class Quantized:
    """A quantized .tflite file, and how good it is."""

    content: bytes
    report: Report

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.content)


def quantize(
    model: ModelLike,
    calibration: Data | None = None,
    *,
    scheme: str = "qs8",
    float_io: bool = False,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    resize: str | None = None,
    crop: float | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    widen_to: str = "float32",
    device: str | None = None,
    progress: Progress = no_progress,
) -> Quantized:
    """Turn a float32 or float16 model into one with integer weights.

    Args:
        calibration: typical inputs: a folder or list of photos, an .npy or .npz of stacked inputs, any iterable, or a
            dict with one of these for each signature. "dynamic8" and "int4" can do without.
        scheme: "qs8", "qu8", "mixed", "16x8", "dynamic8" or "int4".
        float_io: keep the inputs and outputs in float32.
        mean, std: a photo becomes (pixel - mean) / std, for pixels from 0 to 255.
        resize, crop: how a photo gets the input's size: "stretch", "crop" or "letterbox", and the share that is kept.
        min_snr: keep as few layers out of 8 bits as reach this signal to noise, in dB.
        min_agreement: the same for the share of inputs, from 0 to 1, on which a classifier keeps its top class.
        widen_to: "float32" or "int16", for those layers.
        device: where the models run meanwhile, as for `load`. The report's times are always the CPU's.
        progress: called with the stage, how much of it is done, and its total or None.
    """
    chosen, targets = _options(scheme, min_snr, min_agreement, widen_to, calibration is not None)
    source = model.read() if hasattr(model, "read") else model
    check_float(module := open_file(source).module)
    module = inline_composites(module) if chosen.static else module
    data, photo_options = by_graph(module, calibration), {"mean": mean, "std": std, "resize": resize, "crop": crop}
    streams = {at: CalibrationData(_as_main(module, at), each, **photo_options) for at, each in sorted(data.items())}
    preprocessing = next((each.preprocessing for each in streams.values() if each.preprocessing), None)
    if any(value is not None for value in photo_options.values()) and not preprocessing:
        raise ValueError("mean, std, resize and crop apply to photos; arrays are the model's own inputs")
    with default_device(device):
        calibrations = {at: calibrate(_as_main(module, at), each, chosen, progress) for at, each in streams.items()}
        quantized, reports = quantize_graphs(module, calibrations, chosen, progress, float_io, targets)

    first = next(iter(reports))
    if 0 in streams and streams[0].preprocessing:
        quantized = streams[0].preprocessing.recorded_in(quantized)
    content = write(quantized)
    progress("Timing", 0, None)
    keys = {signature.graph: key for key, signature in reversed(list(module.signatures.items()))}
    inputs = calibrations[first].sample[0].inputs if first in calibrations else None
    report = Report(
        **vars(reports.pop(first)),
        scheme=chosen,
        before=cost(source, keys[first] if first else None, inputs),
        after=cost(content, keys[first] if first else None, inputs),
        preprocessing=str(preprocessing) if preprocessing else None,
        signature=keys.get(first, "main"),
        others={keys.get(at, "main"): each for at, each in reports.items()},
        float_graphs=len(_called(quantized)) if chosen.static else 0,
    )
    return Quantized(content, report)


def quantize_graphs(
    module: Module,
    calibrations: Mapping[int, Calibration],
    scheme: Scheme,
    progress: Progress,
    float_io: bool = False,
    targets: Targets | None = None,
) -> tuple[Module, dict[int, GraphReport]]:
    """The quantized module, and a report for each graph that a program can call, first those that have data."""
    entries = sorted({0, *(signature.graph for signature in module.signatures.values())})
    sources = {at: each.observed.graph for at, each in calibrations.items()}
    sources |= {at: _without_data(module, at, scheme) for at in entries if at not in calibrations}
    if not scheme.static:
        sources |= {at: widen_constants(graph) for at, graph in enumerate(module.graphs) if at not in sources}
        if not any(hybrid_weights(node) for graph in sources.values() for node in graph.nodes):
            raise ValueError(f"the model has no dense, convolution or embedding weights for {scheme.name} to quantize")
    uses = Counter(Layer.of(node).digest for graph in sources.values() for node in graph.nodes if Layer.fits(node))
    tables = (embedding_table(node) for graph in sources.values() for node in graph.nodes)
    tied = {digest(table.value) for table in tables if table} & uses.keys()
    pinned = {weights for weights, count in uses.items() if count > 1} | tied
    recipe = Recipe(scheme.activations, {}, float_io or scheme.mixed, {}, scheme.weight_bits, scheme.plain, tied=tied)
    graphs, reports = list(module.graphs), {}
    for at, source in sources.items():
        if at in calibrations:
            tuner = Tuner(_as_main(module, at), calibrations[at], scheme, targets or Targets(), progress)
            converted, reports[at] = tuner.run(recipe, pinned)
        else:
            progress("Rounding weights", at, len(graphs))
            converted = convert(source, replace(recipe, dtype=FLOAT32))
            reports |= {at: GraphReport(0, None, None, None, rank_layers(converted, {}, True))} if at in entries else {}
        graphs[at], recipe = converted.graph, replace(recipe, shared=converted.shared)
        if any(x.dtype == FLOAT16 for x in module.graphs[at].tensors):  # what stays float must not double in size
            graphs[at] = halve_weights(converted.graph, only_exact=True)
            if at in reports:
                reports[at] = reports[at].shifted(len(graphs[at].nodes) - len(converted.graph.nodes))
    return replace(module, graphs=tuple(graphs)), reports


def _options(
    name: str, min_snr: float | None, min_agreement: float | None, widen_to: str, has_data: bool
) -> tuple[Scheme, Targets]:
    for option, value, choices in ("scheme", name, SCHEMES), ("widen_to", widen_to, WIDER_TYPES):
        if value not in choices:
            raise ValueError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    scheme = SCHEMES[name]
    if widen_to == "int16" and scheme.activations != INT8:
        raise ValueError("TFLite mixes int16 layers with int8 only; use qs8 or mixed, or widen to float32")
    if min_snr is not None and not math.isfinite(min_snr):
        raise ValueError(f"the least signal to noise must be a number of dB, not {min_snr}")
    if min_agreement is not None and not 0 <= min_agreement <= 1:
        raise ValueError(f"the least agreement is a share from 0 to 1, such as 0.95, not {min_agreement:g}")
    if not has_data and scheme.static:
        raise ValueError(f"the scheme {name} needs calibration data; dynamic8 and int4 need none")
    if not has_data and (min_snr, min_agreement) != (None, None):
        raise ValueError("a least signal to noise or agreement needs calibration data to be measured on")
    return scheme, Targets(min_snr, min_agreement, WIDER_TYPES[widen_to])


def _as_main(module: Module, at: int) -> Module:
    """The module with this graph as its main one. Graphs that others call keep their numbers."""
    if not at:
        return module
    signatures = {key: replace(each, graph=0) for key, each in module.signatures.items() if each.graph == at}
    # Metadata is about the main graph, and is kept only if it can be about this one.
    named_alike = [x.name for x in module.graphs[at].inputs] == [x.name for x in module.main.inputs]
    graphs = module.graphs[at], *module.graphs[1:]
    return replace(module, graphs=graphs, signatures=signatures) if named_alike else Module(graphs, signatures)


def _without_data(module: Module, at: int, scheme: Scheme) -> Graph:
    """The float graph whose weights are to be rounded. An open length is stored as 1, where it may make no sense."""
    graph = module.graphs[at]
    try:
        return prepare(_as_main(module, at), [x.shape for x in graph.inputs], replace(scheme, activations=FLOAT32))
    except ValueError:
        if not any(-1 in (x.signature or ()) for x in graph.inputs):
            raise
        return widen_constants(graph)


def _called(module: Module) -> set[int]:
    """The branches and loop bodies."""
    nodes = (node for graph in module.graphs for node in graph.nodes if isinstance(node.op, ops.ControlFlow))
    return {at for node in nodes for at in node.op.subgraphs()}
