"""Time `litejit evaluate` on a folder of JPEGs beside a plain loop of Pillow and LiteRT, and compare its peak memory
with that on a tenth of the photos. Each run is a process of its own, timed whole, with a warm cache. It needs Linux.

With N threads LiteRT shares one photo among them, while litejit runs N photos at once and decodes others meanwhile.
So each is also timed when held to N cores.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
from harness import arguments, measure, report

from litejit.models.pictures import dead_leaves

SIZE, PICTURES, CLASSES = (500, 375), 25, 10  # ImageNet's usual size
PLAIN_LOOP = """
import pathlib, sys
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

interpreter = Interpreter(sys.argv[1], num_threads=int(sys.argv[3]))
interpreter.allocate_tensors()
[x], [y] = interpreter.get_input_details(), interpreter.get_output_details()
(scale, zero_point), right = x["quantization"], 0
for path in sorted(pathlib.Path(sys.argv[2]).glob("*/*.jpg")):
    image = Image.open(path).convert("RGB").resize(tuple(x["shape"][2:0:-1]), Image.Resampling.BILINEAR)
    values = (np.asarray(image, np.float32) - 127.5) / 127.5
    if scale:
        limits = np.iinfo(x["dtype"])
        values = np.clip(np.round(values / scale) + zero_point, limits.min, limits.max)
    interpreter.set_tensor(x["index"], values.astype(x["dtype"])[None])
    interpreter.invoke()
    right += int(path.parent.name) == interpreter.get_tensor(y["index"]).argmax()
print(right)
"""


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: bytes


def make_photos(folder: Path, count: int) -> Path:
    pictures = folder.with_name("pictures")
    if not pictures.exists():
        pictures.mkdir()
        for number, picture in enumerate(dead_leaves(SIZE[0], PICTURES)):
            picture.crop((0, 0, *SIZE)).save(pictures / f"{number}.jpg", quality=95)
    for number in range(count):
        (inner := folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        shutil.copy(pictures / f"{number % PICTURES}.jpg", inner / f"{number}.jpg")
    return folder


def run(command: list[object], cores: int | None = None) -> Run:
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"this failed: python {' '.join(map(str, command))}")
    return Run(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output)


@click.command(help=__doc__)
@click.argument("models", type=arguments.Model(), nargs=-1)
@click.option("--photos", type=click.IntRange(10), default=5000, show_default=True)
@arguments.threads
def main(models, photos, threads):
    with tempfile.TemporaryDirectory() as scratch:
        many, few = make_photos(Path(scratch, "many"), photos), make_photos(Path(scratch, "few"), photos // 10)
        model = Path(scratch, "model.tflite")
        report.header("model", "cores", "plain loop", "evaluate", "ratio", "in CPU time", "memory", "on a tenth")
        for name in models or ["mobilenet_v2_qs8"]:
            model.write_bytes(arguments.content(name))
            ours = ["-m", "litejit", "evaluate", model, "--threads", threads, "--format", "json"]
            ours += ["--mean", 127.5, "--std", 127.5, "--resize", "stretch", "--data"]
            run([*ours, few])
            for cores in sorted({len(os.sched_getaffinity(0)), threads}, reverse=True):
                plain = run(["-c", PLAIN_LOOP, model, many, threads], cores)
                whole, tenth = run([*ours, many], cores), run([*ours, few], cores)
                if json.loads(whole.output)["labelled"] != photos:
                    raise click.ClickException("evaluate did not score every photo")
                report.row(
                    report.text(arguments.title(name)),
                    cores,
                    *(f"{x.seconds:.1f} s" for x in (plain, whole)),
                    report.times(plain.seconds / whole.seconds),
                    report.times(plain.cpu_seconds / whole.cpu_seconds),
                    *(report.megabytes(x.peak_bytes) for x in (whole, tenth)),
                )
    print(f"\n{photos:,} JPEGs of {SIZE[0]}x{SIZE[1]}. {report.conditions(measure.Setup(threads=threads))}.")


if __name__ == "__main__":
    main()
