"""`litejit inspect`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from litejit.api.model import Model, load
from litejit.cli.common import engine_options, model_source, shapes_option
from litejit.cli.inputs import shapes_of
from litejit.cli.terminal import console, table
from litejit.delegate.backend import fused, ranges
from litejit.graph import Shape, Tensor
from litejit.media import provenance
from litejit.media.text import printable
from litejit.runtime.plan import Plan, Request


@click.command()
@click.argument("name", metavar="MODEL")
@shapes_option
@click.option("--asm", is_flag=True, help="Print the assembly of every step instead.")
@click.option("--step", type=click.IntRange(0), metavar="N", help="Print the assembly of this step only.")
@engine_options
def command(name: str, shapes: list[Shape], asm: bool, step: int | None, **options: Any) -> None:
    """Show MODEL's inputs and outputs, the steps of each compiled partition, and why any node was left out of them."""
    model = load(model_source(name), **options)
    shapes = shapes_of(model, shapes)
    if asm or step is not None:
        plan, route = model.plan_for(shapes)
        _print_assembly(model, plan, route.request, step)
    else:
        print_plan(model, shapes)
        if isinstance(origin := provenance.read(model.module).get("weights"), dict):
            click.echo(printable("Weights: " + ", ".join(f"{key} {value}" for key, value in origin.items())))


def print_plan(model: Model, shapes: Sequence[Shape]) -> None:
    plan, route = model.plan_for(shapes)
    _print_inputs_and_outputs(model, plan)
    _print_steps(plan)
    _print_summary(model, plan, route.rows)


def _print_inputs_and_outputs(model: Model, plan: Plan) -> None:
    ends = [("", "index", "name", "type", "shape", "quantization")]
    outputs = plan.cut.rest.outputs if plan.cut else plan.outputs
    for end, names, tensors in ("input", model.input_names, plan.inputs), ("output", model.output_names, outputs):
        for name, tensor in zip(names, tensors, strict=True):
            is_open = tensor.signature and -1 in tensor.signature
            shape = f"{list(tensor.shape)}{f' of {list(tensor.signature or ())}' if is_open else ''}"
            if end == "output" and plan.cut and tensor.index not in plan.shapes:
                shape = "may depend on values"
            ends.append((end, str(tensor.index), name, tensor.type_name, shape, _quantization(tensor)))
    console().print(table(ends))


def _quantization(tensor: Tensor) -> str:
    quant = tensor.quantization
    if quant is None:
        return ""
    return (
        f"per index of axis {quant.axis}"
        if quant.per_channel
        else f"scale {quant.scale:.9g}, zero point {quant.zero_point}"
    )


def _print_steps(plan: Plan) -> None:
    places, partitions = [], 0
    for part in plan.partitions:
        places += [str(partitions) if part.compiled else "-"] * len(part.executable.steps)
        partitions += part.compiled
    places += ["-"] * len(plan.cut_steps)
    steps = [("step", "partition", "nodes", "operators", "kernel")]
    for number, (place, step) in enumerate(zip(places, plan.steps, strict=True)):
        steps.append((str(number), place, ranges(step.nodes), fused(step.operators), step.kernel))
    console().print("", table(steps), "")


def _print_summary(model: Model, plan: Plan, rows: int) -> None:
    compiled: list[Any] = [part.executable for part in plan.partitions if part.compiled]
    segments = {id(segment): segment.nbytes for executable in compiled for segment in executable.segments}
    targets = " and ".join(dict.fromkeys(executable.target for executable in compiled))
    counts = Counter(node.op.name for node in model.module.graphs[model.graph_index].nodes)
    facts = {
        "signatures": ", ".join(model.module.signatures) or "none",
        "operators": ", ".join(f"{count} {name}" for name, count in counts.most_common()),
        "partitions": f"{len(compiled)}{f', for {targets}' if compiled else ''}",
        "on the reference": f"{len(plan.uncompiled)} nodes",
        "multiply-adds": f"{sum(step.macs for step in plan.steps):,}",
        "packed weights": f"{sum(segments.values()):,} bytes",
        "arena": f"{sum(executable.arena_size for executable in compiled):,} bytes",
    }
    if rows != 1:
        facts["batch"] = f"the steps above run once for each of {rows} rows"
    for name, fact in facts.items():
        click.echo(f"{name:17}{printable(fact)}")


def _print_assembly(model: Model, plan: Plan, request: Request, chosen: int | None) -> None:
    steps = dict(enumerate(plan.steps))
    if chosen is not None and chosen not in steps:
        raise click.BadParameter(f"the steps go from 0 to {len(steps) - 1}", param_hint="--step")
    code = _assembly(model, request)
    for number, step in steps.items():
        if chosen in (None, number):
            click.echo(
                printable(f"# step {number}: {fused(step.operators)} (nodes {ranges(step.nodes)}): {step.kernel}")
            )
            for symbol in step.symbols:
                click.echo(code.pop(symbol, f"# {symbol}: as above"))


def _assembly(model: Model, request: Request) -> dict[str, str]:
    code: dict[str, str] = {}
    if backend := model.engine.backend:
        for part in backend.split(model.engine.graph(request)):
            code |= {} if backend.refusal(part.nodes[0]) else backend.assembly(part)
    return code
