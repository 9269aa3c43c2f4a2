"""How good, how quick and how frugal the quantizer is. Every file is scored on LiteRT with its default settings.

    python tools/quantizer_quality.py [--scheme NAME]... [--no-data] [--shuffle] [--memory] [--no-photos] [MODEL...]
    python tools/quantizer_quality.py [--scheme NAME]... --data inputs.npz FILE

It calibrates on nine photos and judges on four others, each cropped to 224x224 and also mirrored. LITEJIT_SHARED
names the folder that holds mobilenets/, modern/ and corpus/photos. Of a FILE's own inputs, the last quarter judge.
The status is 1 if a figure misses its target.
"""

from __future__ import annotations

import itertools
import random
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from harness import arguments, measure, process, report
from harness.first_result import memory
from PIL import ImageOps

import litejit
from litejit import models, ops
from litejit.format import read, write
from litejit.graph import Module
from litejit.media.images import find_images, read_image
from litejit.models.pretrained import IMAGENET
from litejit.ops.dtypes import FLOAT32, INT8
from litejit.quant.data import CalibrationData, Inputs
from litejit.quant.editing import substitute
from litejit.quant.measure import compare
from litejit.quant.running import real, stored
from litejit.quant.schemes import SCHEMES

JUDGED = {"astronaut", "chelsea", "coffee", "rocket"}
NAMED = "parrot.jpg", "cat_720p.jpg", "hot_dog.jpg", "dragonfly.bmp"
MOBILENETS = "v2", "v3_large", "v3_small"
MODELS = *MOBILENETS, "v4", "efficientnet", "deit"
LEAST_SNR = {
    "v2": {"qs8": 20},
    "v3_large": {"qs8": 15},
    "v3_small": {"qs8": 15},
    "deit": {"qs8": 9, "mixed": 18, "dynamic8": 25, "int4": 10},
}
MOST_SECONDS = 60


def pictures(shared: Path, judged: bool) -> list[Inputs]:
    paths = [path for path in find_images(shared / "corpus/photos") if (path.stem in JUDGED) == judged]
    crops = [IMAGENET.normalized(np.asarray(ImageOps.fit(read_image(path), (224, 224)))) for path in paths]
    return [[x[None]] for crop in crops for x in (crop, crop[:, ::-1])]


def float_file(name: str, shared: Path) -> bytes:
    if name in MOBILENETS:
        return (shared / f"mobilenets/mobilenet_{name}_fp16.tflite").read_bytes()
    if name == "v4":
        return models.build_pretrained("mobilenet_v4_small_fp32")[0]
    if name == "efficientnet":
        return float_again(shared / "modern/efficientnet_b0_qs8.tflite")
    return (shared / "modern/deit_tiny_fp32.tflite" if name == "deit" else Path(name)).read_bytes()


def float_again(path: Path) -> bytes:
    """A QS8 file in float. Each weight moves at random within its step, or rounding it again would cost nothing."""
    graph, rng, floats = read(path.read_bytes()).main, np.random.default_rng(0), {}
    for x in (x for x in graph.tensors if x.quantization):
        data = ops.dequantize(x.value, x) if x.constant else None
        if x.constant and x.dtype == INT8:
            data += ops.dequantize(np.ones_like(x.value), x) * rng.uniform(-0.5, 0.5, x.shape)
        floats[x] = replace(x, dtype=FLOAT32, quantization=None, data=data)
    return write(substitute(graph, floats))


def scores(content: bytes, inputs: list[Inputs]) -> list[np.ndarray]:
    """The first output on LiteRT, or the logits if that is a softmax."""
    module = read(content)
    graph, y = module.main, module.main.outputs[0]
    last = graph.producers[y]
    last = graph.producers[last.input()] if isinstance(last.op, ops.Dequantize) else last
    if isinstance(last.op, ops.Softmax):
        content = write(Module((replace(graph, outputs=(y := last.input(),)), *module.graphs[1:])))
    interpreter = measure.litert(content, 1)
    rows = np.stack([measure.interpreter_call(interpreter, list(map(stored, x, graph.inputs)))()[0] for x in inputs])
    return [real(rows, y)]


def peak_memory(name: str, shared: Path, count: int) -> int:
    photos = itertools.cycle(pictures(shared, judged=False))
    litejit.quantize(float_file(name, shared), (next(photos)[0] + np.float32(1e-4 * at) for at in range(count)))
    return memory("VmHWM")


def quality(name: str, source: bytes, scheme: str, data: list[Inputs] | None, judged: list[Inputs]) -> bool:
    """Print one row, and say whether it meets the targets."""
    start = time.process_time()
    result = litejit.quantize(source, data, scheme=scheme)
    seconds, size = time.process_time() - start, len(result.content) / len(source)
    snr = compare(scores(source, judged), scores(result.content, judged)).snr
    least = LEAST_SNR.get(name, {}).get(scheme) if data else None
    target = "-" if least is None else f"{least} dB"
    report.row(name, scheme, f"{snr:.1f} dB", target, report.megabytes(len(result.content)), f"{seconds:.0f} s")
    return least is None or (snr >= least and seconds < MOST_SECONDS and (name != "deit" or size < 1 / 3))


def without_photos(family: str, shared: Path, scheme: str) -> None:
    """Print how the model that `litejit classify` uses does on all the photos, none of which it has seen."""
    (source, preprocessing), (ours, _) = (models.build_pretrained(f"mobilenet_{family}_{x}") for x in ("fp32", scheme))
    inputs = [[preprocessing(read_image(path), 224)[None]] for path in find_images(shared / "corpus/photos")]
    accuracy = compare(scores(source, inputs), scores(ours, inputs), classifier=True)
    named = models.Classifier(f"mobilenet_{family}_{scheme}").classify_files(
        [shared / "corpus/photos" / x for x in NAMED]
    )
    report.row(family, f"{accuracy.snr:.1f} dB", f"{accuracy.agreement:.0%}", *(guesses[0].label for guesses in named))


@click.command(help=__doc__)
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@arguments.shared
@click.option("--scheme", "schemes", type=click.Choice(list(SCHEMES)), multiple=True, help="Else those with targets.")
@click.option("--data", type=click.Path(exists=True), help="An .npy or .npz with the inputs of a FILE.")
@click.option("--no-data", is_flag=True, help="Give the quantizer no calibration data.")
@click.option("--shuffle", is_flag=True, help="Give it the data in a random order.")
@click.option("--memory", "with_memory", is_flag=True, help="Instead, the peak memory with 100 and 1,000 pictures.")
@click.option("--no-photos", is_flag=True, help="Instead, the models that are calibrated on made-up pictures.")
def main(names, shared, schemes, data, no_data, shuffle, with_memory, no_photos) -> None:
    if with_memory:
        report.header("model", "100 pictures", "1,000 pictures")
        for name in names or MOBILENETS:
            peaks = (process.call_fresh(peak_memory, name, shared, count) for count in (100, 1000))
            report.row(name, *map(report.megabytes, peaks))
    elif no_photos:
        report.header("model", "signal to noise", "top-1 agreement", *NAMED)
        for name, scheme in itertools.product(names or MOBILENETS, schemes or ["qs8"]):
            without_photos(name, shared, scheme)
    else:
        report.header("model", "scheme", "signal to noise", "target", "size", "CPU time")
        met = []
        for name in names or MODELS:
            source, calibration, judged = float_file(name, shared), pictures(shared, False), pictures(shared, True)
            if data:
                inputs = list(CalibrationData(read(source), data))
                calibration, judged = inputs[: 3 * len(inputs) // 4], inputs[3 * len(inputs) // 4 :]
            if shuffle:
                random.shuffle(calibration)
            for scheme in schemes or LEAST_SNR.get(name, ["qs8"]):
                met.append(quality(name, source, scheme, None if no_data else calibration, judged))
        raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
