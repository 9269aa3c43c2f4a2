"""Time models on litejit, LiteRT and OpenVINO, and print a Markdown table.

MODELS are .tflite files or built-in names; the default is the eight quantized MobileNets. With LITEJIT_ISA=avx2,
OpenVINO is held to AVX2 too, and LiteRT, which cannot be, is left out.
"""

import sys
from pathlib import Path

import click
from harness import arguments, measure, report

from litejit.models import NAMES


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=arguments.Model())
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Also draw the times, as SVG or PNG.")
@arguments.setup
def main(models, chart, setup):
    models = models or [name for name in NAMES if name.endswith(("qs8", "qu8"))]
    comparisons = (measure.compare(arguments.title(model), arguments.content(model), setup) for model in models)
    results = report.table(comparisons, setup)
    report.summary(results, setup)
    if chart:
        from harness.chart import draw

        draw(results, report.conditions(setup), chart)
    sys.exit(report.exit_status(results))


if __name__ == "__main__":
    main()
