"""`litejit export`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from litejit.api.export import export
from litejit.cli.common import model_source, precision_option, shapes_option, signature_option
from litejit.delegate.export.targets import SYSTEMS
from litejit.graph import Shape
from litejit.media.text import printable


@click.command()
@click.argument("model")
@click.option("-o", "--output", metavar="PATH", help="The files' name, less its suffix; by default the model's, here.")
@click.option("--target", metavar="TRIPLE", help=f"{', '.join(SYSTEMS)}; by default this machine.")
@click.option("--isa", metavar="NAME", help="The instruction set; by default this CPU's, or a target's most common.")
@click.option("--threads", type=int, default=1, help="How many threads to divide the work for; 1 by default.")
@precision_option
@shapes_option
@signature_option
@click.option("--name", help="The start of each C name; by default the output's.")
def command(model: str, output: str | None, shapes: list[Shape], **options: Any) -> None:
    """Compile MODEL into an object file and a C header, which need neither Python nor LLVM to run.

    With --target wasm32 it writes WebAssembly and a JavaScript module, for browsers and Node.
    """
    output = output or Path(model).name.removesuffix(".tflite")
    done = export(model_source(model), output, shapes=shapes or None, **options)
    click.echo(printable(f"wrote {done.object} ({done.object.stat().st_size:,} bytes) and {done.header}"))
    if done.object.suffix == ".wasm":
        click.echo(f"its load() chooses among {done.isa}" if "," in done.isa else f"it needs {done.isa}")
        return
    click.echo(
        f"{done.name}_run is for {done.target} with {done.isa}, "
        f"on up to {done.threads} thread{'s' * (done.threads > 1)}, in an arena of {done.arena_size:,} bytes"
    )
