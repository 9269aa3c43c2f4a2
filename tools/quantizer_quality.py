"""How good, how quick and how frugal the quantizer is on the pretrained MobileNets.

    python tools/quantizer_quality.py [--scheme qu8] [--memory] [--no-photos] [FAMILY...]

It calibrates on nine photos and judges on four others, each cropped to 224x224 and also mirrored. LITEJIT_SHARED
names the folder that holds mobilenets/ and corpus/photos.
"""

from __future__ import annotations

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
from harness import measure, report
from harness.first_result import memory
from PIL import ImageOps

import litejit
from litejit import models, ops
from litejit.delegate.cpu import compiler
from litejit.format import read
from litejit.media.images import find_images, read_image
from litejit.models.pretrained import IMAGENET
from litejit.passes.specialize import specialize
from litejit.quant.measure import compare
from litejit.quant.running import stored

JUDGED = {"astronaut", "chelsea", "coffee", "rocket"}
NAMED = "parrot.jpg", "cat_720p.jpg", "hot_dog.jpg", "dragonfly.bmp"
LEAST_SNR = {"v2": 20, "v3_large": 10, "v3_small": 6}


def pictures(shared: Path, judged: bool) -> list[np.ndarray]:
    paths = [path for path in find_images(shared / "corpus/photos") if (path.stem in JUDGED) == judged]
    crops = [IMAGENET.normalized(np.asarray(ImageOps.fit(read_image(path), (224, 224)))) for path in paths]
    return [x[None] for crop in crops for x in (crop, crop[:, ::-1])]


def logits(content: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    [softmax] = [node for node in read(content).main.nodes if isinstance(node.op, ops.Softmax)]
    model = litejit.load(content, outputs=[softmax.input().index])
    return [np.stack([ops.dequantize(model(stored(x, model.inputs[0])), model.outputs[0]) for x in inputs])]


def float_file(family: str, shared: Path) -> Path:
    return shared / f"mobilenets/mobilenet_{family}_fp16.tflite"


def peak_memory(family: str, shared: Path, count: int) -> int:
    litejit.quantize(
        float_file(family, shared), itertools.islice(itertools.cycle(pictures(shared, judged=False)), count)
    )
    return memory("VmHWM")


def quality(family: str, shared: Path, scheme: str) -> bool:
    """Print one row, and say whether it meets the targets."""
    source, calibration, judged = float_file(family, shared), pictures(shared, False), pictures(shared, True)
    start, used = time.perf_counter(), time.process_time()
    ours = litejit.quantize(source, calibration, scheme=scheme).content
    seconds, used = time.perf_counter() - start, time.process_time() - used
    files = {"theirs": source.with_name(f"mobilenet_{family}_qs8.tflite").read_bytes(), "ours": ours}
    exact = logits(source.read_bytes(), judged)
    snr = {name: compare(exact, logits(content, judged)).snr for name, content in files.items()}
    calls = {name: measure.litejit_call(x, measure.random_inputs(x), measure.Setup()) for name, x in files.items()}
    times = measure.time_calls(calls, measure.Pace())
    parts = len(compiler.split(specialize(read(ours))))
    figures = *(f"{x:.1f} dB" for x in snr.values()), f"{seconds:.1f} s", f"{used:.1f} s"
    report.row(family, *figures, parts, report.times(times["ours"] / times["theirs"]))
    return parts == 1 and (scheme != "qs8" or snr["ours"] >= LEAST_SNR[family])


def without_photos(family: str, shared: Path, scheme: str) -> None:
    """Print how the model that `litejit classify` uses does on all the photos, none of which it has seen."""
    (source, preprocessing), (ours, _) = (models.build_pretrained(f"mobilenet_{family}_{x}") for x in ("fp32", scheme))
    inputs = [preprocessing(read_image(path), 224)[None] for path in find_images(shared / "corpus/photos")]
    accuracy = compare(logits(source, inputs), logits(ours, inputs))
    named = models.Classifier(f"mobilenet_{family}_{scheme}").classify_files(
        [shared / "corpus/photos" / x for x in NAMED]
    )
    report.row(family, f"{accuracy.snr:.1f} dB", f"{accuracy.agreement:.0%}", *(guesses[0].label for guesses in named))


@click.command(help=__doc__)
@click.argument("families", nargs=-1, type=click.Choice(list(LEAST_SNR)))
@click.option("--shared", envvar="LITEJIT_SHARED", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--scheme", type=click.Choice(["qs8", "qu8"]), default="qs8")
@click.option("--memory", "with_memory", is_flag=True, help="Instead, the peak memory with 100 and 1,000 pictures.")
@click.option("--no-photos", is_flag=True, help="Instead, the models that are calibrated on made-up pictures.")
def main(families: tuple[str, ...], shared: Path, scheme: str, with_memory: bool, no_photos: bool) -> None:
    families = families or tuple(LEAST_SNR)
    if with_memory:
        report.header("model", "100 pictures", "1,000 pictures")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
            for family in families:
                peaks = (fresh.submit(peak_memory, family, shared, count).result() for count in (100, 1000))
                report.row(family, *map(report.megabytes, peaks))
    elif no_photos:
        report.header("model", "signal to noise", "top-1 agreement", *NAMED)
        for family in families:
            without_photos(family, shared, scheme)
    else:
        report.header(
            "model", "converter's QS8", "ours", "quantizing", "its CPU time", "partitions", "run time / theirs"
        )
        met = [quality(family, shared, scheme) for family in families]
        raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
