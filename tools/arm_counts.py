"""Judge the Arm code without an Arm CPU: count the instructions of one inference under qemu, beside LiteRT's.

These are counts, not times. With --cycles, llvm-mca also estimates what they cost on a core whose caches never miss.
LiteRT's code is that for the emulated core, so its cycles on the Cortex-A53 and A55 are not those of its best kernels.
It needs Debian's qemu-user, gcc, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and llvm-19, and for LiteRT, micromamba.

    python tools/arm_counts.py mobilenet_v2_qs8 --core cortex-a72 --by step --cycles
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping

import click
from harness import arguments, report
from harness.arm_runs import CORES, Profile, run_litejit, run_litert
from harness.counting import Counts, instructions
from harness.pipelines import Pipeline, disassemble

MODELS = "mobilenet_v1_qs8", "mobilenet_v2_qs8", "mobilenet_v3_large_qs8", "mobilenet_v3_small_qs8"
LEAST_SHOWN = 0.002  # of a model's instructions


def millions(count: float) -> str:
    return f"{count / 1e6:.{2 if count < 1e7 else 1}f}"


def by_part(parts: Mapping[str, Counts], macs: Mapping[str, int], pipelines: Mapping[str, Pipeline]) -> None:
    total = sum(map(instructions, parts.values()))
    report.header("part", "instructions, M", "multiply-adds for each", *(f"{name} cycles, M" for name in pipelines))
    for name, counts in parts.items():
        if (count := instructions(counts)) >= LEAST_SHOWN * total:
            cycles = (millions(pipeline.cycles(counts)) for pipeline in pipelines.values())
            report.row(name, millions(count), f"{macs[name] / count:.1f}" if macs.get(name) else "", *cycles)


def by_step(profile: Profile, pipelines: Mapping[str, Pipeline], merged: bool) -> None:
    owners = {block: symbol for symbol, counts in profile.kernels.items() for block in counts}
    parts, macs = defaultdict(Counter), Counter()
    for number, (step, counts) in enumerate(profile.steps.items()):
        if counts:
            symbol = owners[max(counts, key=lambda block: counts[block] * len(block.code))]
            shape = "x".join(map(str, step.nodes[-1].output.shape)) if step.nodes else ""
            name = step.label.split(",")[0] if merged else f"{number}: {step.label}, to {shape}, {symbol}"
            parts[name].update(counts)
            macs[name] += step.macs
    by_part(parts, macs, pipelines)


def by_instruction(counts: Counts) -> None:
    texts, found = disassemble({block.code for block in counts}), Counter()
    for block, runs in counts.items():
        for line in texts[block.code]:
            found[line.split()[0] + " (stack)" * ("[sp" in line)] += runs
    report.header("instruction", "M")
    for name, count in found.most_common():
        if count >= LEAST_SHOWN * found.total():
            report.row(name, millions(count))


def listing(counts: Counts) -> None:
    """A kernel's instructions, each with how often it ran. qemu's blocks overlap where a loop is entered."""
    texts, lines, runs = disassemble({block.code for block in counts}), {}, Counter()
    for block, count in counts.items():
        for place, line in enumerate(texts[block.code]):
            lines[block.address + 4 * place] = line
            runs[block.address + 4 * place] += count
    for address in sorted(lines):
        click.echo(f"{runs[address]:9} {lines[address].expandtabs()}")


@click.command(help=__doc__)
@click.argument("models", type=arguments.Model(), nargs=-1)
@click.option("--core", "cores", type=click.Choice(list(CORES)), multiple=True, default=("cortex-a76", "cortex-a72"))
@click.option("--by", "views", type=click.Choice(["step", "kind", "kernel", "instruction"]), multiple=True)
@click.option("--show", multiple=True, help="List the kernels whose symbols contain this, with each line's count.")
@click.option("--cycles", is_flag=True, help="Estimate cycles too.")
@click.option("--alone", is_flag=True, help="Leave LiteRT out.")
def main(models, cores, views, show, cycles, alone):
    for core in cores:
        pipelines, rows = {name: Pipeline(name) for name in CORES[core].models if cycles}, {}
        measures = {"instructions": instructions} | {f"{name} cycles": p.cycles for name, p in pipelines.items()}
        for model in models or MODELS:
            content, title = arguments.content(model), report.text(arguments.title(model))
            try:
                profile = run_litejit(content, core)
                sides = [profile.whole] if alone else [profile.whole, run_litert(content, core)]
                rows[title] = [[measure(side) for side in sides] for measure in measures.values()]
            except (OSError, RuntimeError, ValueError) as error:
                raise click.ClickException(f"{title}: {error}") from error
            for view in views:
                click.echo(f"\n{title} on {core}, by {view}:")
                if view == "instruction":
                    by_instruction(profile.whole)
                elif view == "kernel":
                    by_part(profile.kernels, {}, pipelines)
                else:
                    by_step(profile, pipelines, merged=view == "kind")
            for symbol in (symbol for symbol in profile.kernels if any(part in symbol for part in show)):
                click.echo(f"\n{symbol}:")
                listing(profile.kernels[symbol])
        summary(core, list(measures), rows, alone)


def summary(core: str, measures: list[str], rows: Mapping[str, list[list[float]]], alone: bool) -> None:
    report.header(core, *(title for name in measures for title in (f"{name}, M", "LiteRT", "ratio")[: 3 - 2 * alone]))
    ratios = {title: [sides[-1] / sides[0] for sides in row] for title, row in rows.items()}
    for title, row in rows.items():
        cells = ([*map(millions, sides), report.times(ratio)] for sides, ratio in zip(row, ratios[title], strict=True))
        report.row(title, *(cell for some in cells for cell in some[: 3 - 2 * alone]))
    if not alone:
        means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
        report.row("geometric mean", *(cell for mean in means for cell in ("", "", report.times(mean))))


if __name__ == "__main__":
    main()
