"""`litejit inspect`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from litejit.api.model import Model, load
from litejit.cli.common import console, engine_options, model_source, parse_shapes, printable, table
from litejit.cli.inputs import shapes_of
from litejit.delegate.cpu import compiler
from litejit.graph import Graph, Shape, Tensor
from litejit.runtime.plan import Compiled, Plan
from litejit.runtime.profile import fused, plan_steps, ranges


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--shapes", callback=parse_shapes, metavar="1,96,96,3[:...]", help="The inputs', if not the file's.")
@click.option("--asm", is_flag=True, help="Print the assembly of every step instead.")
@click.option("--step", type=click.IntRange(0), metavar="N", help="Print the assembly of this step only.")
@engine_options
def command(name: str, shapes: list[Shape], asm: bool, step: int | None, **options: Any) -> None:
    """Show MODEL's inputs and outputs, the steps of each compiled partition, and why any node was left out of them."""
    model = load(model_source(name), **options)
    shapes = shapes_of(model, shapes)
    plan, rows = model.engine.plan(model.graph_index, shapes)
    if asm or step is not None:
        _print_assembly(model, plan, shapes, step)
        return
    _print_ends(model, plan)
    _print_stages(plan)
    _print_summary(model, plan, rows)


def _print_ends(model: Model, plan: Plan) -> None:
    ends = table("", "index", "name", "type", "shape", "quantization")
    for end, names, tensors in ("input", model.input_names, plan.inputs), ("output", model.output_names, plan.outputs):
        for name, tensor in zip(names, tensors, strict=True):
            is_open = tensor.signature and -1 in tensor.signature
            shape = f"{list(tensor.shape)}{f' of {list(tensor.signature or ())}' if is_open else ''}"
            ends.add_row(end, str(tensor.index), printable(name), str(tensor.dtype), shape, _quantization(tensor))
    console().print(ends)


def _quantization(tensor: Tensor) -> str:
    quant = tensor.quantization
    if quant is None:
        return ""
    return (
        f"per index of axis {quant.axis}"
        if quant.per_channel
        else f"scale {quant.scale:.9g}, zero point {quant.zero_point}"
    )


def _print_stages(plan: Plan) -> None:
    places, partitions = [], 0
    for stage in plan.stages:
        places += [str(partitions)] * len(stage.program.steps) if isinstance(stage, Compiled) else ["-"]
        partitions += isinstance(stage, Compiled)
    steps = table("step", "partition", "nodes", "operators", "kernel")
    for number, (place, step) in enumerate(zip(places, plan_steps(plan), strict=True)):
        steps.add_row(str(number), place, ranges(step.nodes), printable(fused(step.operators)), printable(step.kernel))
    console().print("", steps, "")


def _print_summary(model: Model, plan: Plan, rows: int) -> None:
    programs = [stage.program for stage in plan.compiled]
    counts = Counter(node.op.name for node in model.module.graphs[model.graph_index].nodes)
    facts = {
        "signatures": ", ".join(model.module.signatures) or "none",
        "operators": ", ".join(f"{count} {name}" for name, count in counts.most_common()),
        "partitions": f"{len(programs)}{f', for {programs[0].isa}' if programs else ''}",
        "on the reference": f"{len(plan.stages) - len(programs)} nodes",
        "multiply-adds": f"{sum(step.macs for step in plan_steps(plan)):,}",
        "packed weights": f"{sum(program.weights.nbytes for program in programs):,} bytes",
        "arena": f"{sum(program.arena_size for program in programs):,} bytes",
    }
    if rows != 1:
        facts["batch"] = f"the steps above run once for each of {rows} rows"
    for name, fact in facts.items():
        click.echo(f"{name:17}{printable(fact)}")


def _print_assembly(model: Model, plan: Plan, shapes: Sequence[Shape], chosen: int | None) -> None:
    steps = dict(enumerate(plan_steps(plan)))
    if chosen is not None and chosen not in steps:
        raise click.BadParameter(f"the steps go from 0 to {len(steps) - 1}", param_hint="--step")
    code = _assembly(model, shapes)
    for number, step in steps.items():
        if chosen in (None, number):
            click.echo(
                printable(f"# step {number}: {fused(step.operators)} (nodes {ranges(step.nodes)}): {step.kernel}")
            )
            for symbol in step.symbols:
                click.echo(code.pop(symbol, f"# {symbol}: as above"))


def _assembly(model: Model, shapes: Sequence[Shape]) -> dict[str, str]:
    from litejit.codegen import isa

    engine, code = model.engine, {}
    request, _ = engine.request(model.graph_index, tuple(shapes), None)
    for part in compiler.split(engine.specialize(request)):
        if isinstance(part, Graph) and (target := engine.target):
            code.update(compiler.assembly(part, isa.select(target.isa), target.threads, target.precision))
    return code
