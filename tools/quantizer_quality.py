"""How good, how quick and how frugal the quantizer is on the pretrained MobileNets.

    python tools/quantizer_quality.py [--scheme qu8] [--memory] [FAMILY...]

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
from litejit import ops
from litejit.delegate import partition
from litejit.format import read
from litejit.models.pretrained import IMAGENET
from litejit.quant.measure import compare
from litejit.quant.running import stored
from litejit.runtime.images import find_images, read_image

JUDGED = {"astronaut", "chelsea", "coffee", "rocket"}
LEAST_SNR = {"v2": 20, "v3_large": 10, "v3_small": 6}


def pictures(shared: Path, judged: bool) -> list[np.ndarray]:
    paths = [path for path in find_images(shared / "corpus/photos") if (path.stem in JUDGED) == judged]
    crops = [IMAGENET.normalized(np.asarray(ImageOps.fit(read_image(path), (224, 224)))) for path in paths]
    return [x[None] for crop in crops for x in (crop, crop[:, ::-1])]


def logits(content: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    [softmax] = [node for node in read(content).main.nodes if isinstance(node.op, ops.Softmax)]
    model = litejit.load(content, outputs=[softmax.input().index])
    return [np.stack([ops.dequantize(model(stored(x, model.inputs[0])), model.outputs[0]) for x in inputs])]


def peak_memory(source: Path, shared: Path, count: int) -> int:
    litejit.quantize(source, itertools.islice(itertools.cycle(pictures(shared, judged=False)), count))
    return memory("VmHWM")


@click.command(help=__doc__)
@click.argument("families", nargs=-1, type=click.Choice(list(LEAST_SNR)))
@click.option("--shared", envvar="LITEJIT_SHARED", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--scheme", type=click.Choice(["qs8", "qu8"]), default="qs8")
@click.option("--memory", "with_memory", is_flag=True, help="Also the peak memory with 100 and 1,000 pictures.")
def main(families: tuple[str, ...], shared: Path, scheme: str, with_memory: bool) -> None:
    sources = {family: shared / f"mobilenets/mobilenet_{family}_fp16.tflite" for family in families or LEAST_SNR}
    calibration, judged, missed = pictures(shared, judged=False), pictures(shared, judged=True), False
    report.header(
        "model", "converter's QS8", "ours", "quantizing", "its CPU time", "partitions", "run time / converter's"
    )
    for family, source in sources.items():
        start, used = time.perf_counter(), time.process_time()
        ours = litejit.quantize(source, calibration, scheme=scheme).content
        seconds, used = time.perf_counter() - start, time.process_time() - used
        files = {"theirs": source.with_name(f"mobilenet_{family}_qs8.tflite").read_bytes(), "ours": ours}
        exact = logits(source.read_bytes(), judged)
        snr = {name: compare(exact, logits(content, judged)).snr for name, content in files.items()}
        calls = {name: measure.litejit_call(x, measure.random_inputs(x), measure.Setup()) for name, x in files.items()}
        times = measure.time_calls(calls, measure.Pace())
        parts = len(partition.split(ops.specialize(read(ours))))
        figures = *(f"{x:.1f} dB" for x in snr.values()), f"{seconds:.1f} s", f"{used:.1f} s"
        report.row(family, *figures, parts, report.times(times["ours"] / times["theirs"]))
        missed |= parts > 1 or (scheme == "qs8" and snr["ours"] < LEAST_SNR[family])
    if with_memory:
        report.header("model", "100 pictures", "1,000 pictures")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
            for family, source in sources.items():
                peaks = (fresh.submit(peak_memory, source, shared, count).result() for count in (100, 1000))
                report.row(family, *map(report.megabytes, peaks))
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
