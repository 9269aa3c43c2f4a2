"""Peak and steady memory of a large int8 dense model beside LiteRT's, each in a new process, on Linux."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from harness import report

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import Quantization

DEPTH = 16384

RUN = """
import importlib, re, sys, numpy as np
interpreter = importlib.import_module(sys.argv[1]).Interpreter(model_path=sys.argv[2])
index = interpreter.get_input_details()[0]["index"]
for rows in range(1, int(sys.argv[3]) + 1):
    interpreter.resize_tensor_input(index, [rows, int(sys.argv[4])])
    interpreter.allocate_tensors()
    interpreter.invoke()
print(*re.findall(r"Vm(?:HWM|RSS):\\s*(\\d+)", open("/proc/self/status").read()))
"""


def dense(megabytes: int) -> bytes:
    builder = Builder()
    x = builder.input((1, DEPTH), np.int8, Quantization.of(0.05))
    weights = np.random.default_rng(0).integers(-127, 128, (megabytes * 2**20 // DEPTH, DEPTH), np.int8)
    return write(
        builder.graph(builder.apply(ops.FullyConnected(), x, builder.constant(weights, Quantization.of(1e-4))))
    )


@click.command(help=__doc__)
@click.option("--megabytes", type=click.IntRange(min=1), default=256, show_default=True)
@click.option("--batches", type=click.IntRange(min=1), default=16, show_default=True, help="How many sizes to run.")
def main(megabytes, batches):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "dense.tflite")).write_bytes(dense(megabytes))
        environment = os.environ | {"LITEJIT_CACHE_DIR": str(Path(folder, "cache"))}
        report.header(f"{megabytes} MiB of weights", "batch sizes", "peak", "at the end")
        for title, module, sizes in [
            ("LiteRT", "ai_edge_litert.interpreter", 1),
            ("litejit, empty cache", "litejit", 1),
            ("litejit, warm cache", "litejit", 1),
            ("litejit, warm for the first size", "litejit", batches),
        ]:
            line = [sys.executable, "-c", RUN, module, path, str(sizes), str(DEPTH)]
            printed = subprocess.check_output(line, env=environment, stderr=subprocess.DEVNULL)
            report.row(title, str(sizes), *(report.megabytes(1024 * int(size)) for size in printed.split()))


if __name__ == "__main__":
    main()
