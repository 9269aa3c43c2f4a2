"""How close dynamic-range models are to their float models, on litejit and on LiteRT's default kernels.

    python tools/dynamic_range.py [MODEL...]

The float model is the file's sibling that ends in _fp32, if there is one, and otherwise the file with its weights
dequantized. The figure is the signal to noise of the last layers' outputs. Images are the photos of the corpus, and
other inputs are noise. LITEJIT_SHARED names the folder that holds the photos and the default models. The exit status is
1 if litejit is further away on any model.
"""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from ai_edge_litert import interpreter as litert
from harness import arguments, measure, report

import litejit
from litejit.format import read, write
from litejit.graph import Graph, Node, Tensor
from litejit.media.images import find_images, read_image
from litejit.media.preprocessing import Preprocessing
from litejit.models.pretrained import IMAGENET
from litejit.ops.hybrid import as_read
from litejit.ops.quantization import dequantize
from litejit.ops.weighted import Product
from litejit.quant.measure import compare

MODELS = (
    "modern/[!t]*_dynamic8.tflite",
    "modern/deit*_int4b32.tflite",
    "public/*_dynamic8.tflite",
    "*/*/*_hybrid.tflite",
)
# The mean and the deviation of the pixels, by the model's name.
PIXELS = {"deit|mobilenetv4": 255 * np.array([IMAGENET.mean, IMAGENET.std]), "": (0, 255)}
NOISE_INPUTS = 4
TIE = 0.5  # dB; where both use the same method, which values tip over a rounding boundary moves the figure this much


def dequantized(graph: Graph) -> Graph:
    def in_floats(node: Node) -> Node:
        if not (isinstance(node.op, Product) and node.op.hybrid(node)):
            return node
        weights = as_read(node.input(1))
        real = Tensor(weights.name, np.dtype(np.float32), weights.shape, data=dequantize(weights.value, weights))
        return replace(node, inputs=(node.inputs[0], real, *node.inputs[2:]))

    return replace(graph, nodes=tuple(map(in_floats, graph.nodes)))


def up_to_last_layers(content: bytes) -> Graph:
    """A softmax after them would hide errors, and a choice among detections would blow them up."""
    graph, needed, last = read(content).main, set(), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.operands)
        elif isinstance(node.op, Product):
            last.append(node.output)
            needed.update([node.output, *node.operands])
    nodes = tuple(node for node in graph.nodes if not needed.isdisjoint(node.outputs))
    return replace(graph, nodes=nodes, outputs=tuple(last))


def examples(path: Path, x: Tensor, shared: Path) -> list[np.ndarray]:
    if x.shape[-1] != 3:
        return list(np.random.default_rng(0).standard_normal((NOISE_INPUTS, *x.shape), np.float32))
    mean, std = next(pair for pattern, pair in PIXELS.items() if re.search(pattern, path.name))
    prepare = Preprocessing(x, tuple(np.ravel(mean)), tuple(np.ravel(std)))
    return [prepare(read_image(photo)) for photo in find_images(shared / "corpus/photos")]


def results(interpreter: litert.Interpreter, inputs: list[np.ndarray]) -> list[np.ndarray]:
    found = [measure.interpreter_call(interpreter, [x])() for x in inputs]
    return [np.stack(values) for values in zip(*found, strict=True)]


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path), metavar="[MODEL...]")
@arguments.shared
def main(paths: tuple[Path, ...], shared: Path) -> None:
    report.header("model", "float model", "litejit", "LiteRT")
    behind = False
    for path in paths or [path for pattern in MODELS for path in sorted(shared.glob(pattern))]:
        graph, sibling = up_to_last_layers(path.read_bytes()), path.with_stem(f"{path.stem.rpartition('_')[0]}_fp32")
        content, inputs = write(graph), examples(path, graph.inputs[0], shared)
        float_model = write(up_to_last_layers(sibling.read_bytes()) if sibling.exists() else dequantized(graph))
        exact = results(litert.Interpreter(model_content=float_model), inputs)
        ours, theirs = (
            compare(exact, results(runtime.Interpreter(model_content=content), inputs)).snr
            for runtime in (litejit, litert)
        )
        report.row(path.stem, sibling.stem if sibling.exists() else "dequantized", f"{ours:.1f} dB", f"{theirs:.1f} dB")
        behind |= ours < theirs - TIE
    sys.exit(behind)


if __name__ == "__main__":
    main()
