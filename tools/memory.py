"""Peak and steady memory of a large int8 dense model beside LiteRT's, each in a new process, on Linux."""

import click
import numpy as np
from harness import process, report

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import Quantization

DEPTH = 16384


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
    with process.scratch_model(dense(megabytes)) as path:
        report.header(f"{megabytes} MiB of weights", "batch sizes", "peak", "at the end")
        for title, module, sizes in [
            ("LiteRT", process.LITERT, 1),
            ("litejit, empty cache", process.LITEJIT, 1),
            ("litejit, warm cache", process.LITEJIT, 1),
            ("litejit, warm for the first size", process.LITEJIT, batches),
        ]:
            start = process.first_result(module, path, batches=sizes)
            report.row(title, sizes, report.megabytes(start.peak), report.megabytes(start.resident))


if __name__ == "__main__":
    main()
