"""`litejit benchmark`."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import click
import numpy as np

from litejit.api.model import load
from litejit.cli import benchmark_flags, timing
from litejit.cli.benchmark_flags import switch
from litejit.cli.checking.model import check
from litejit.cli.common import FILE, engine_options, model_source, parse_shapes
from litejit.cli.inspect import print_plan
from litejit.cli.terminal import console
from litejit.cli.timing import RunLimits, Timing
from litejit.codegen import isa
from litejit.delegate.profile import Profile
from litejit.format.files import CSV, JSON, RAW, FileType, check_outputs, write_atomically
from litejit.graph import STRING
from litejit.media.text import printable
from litejit.runtime.file import open_file
from litejit.tasks.measures import latency

# The forms of a profile; and the flags that write one, each with its form unless --op_profiling_output_mode gives it.
_FORMS: dict[str, tuple[FileType, Callable[[Profile], str]]] = {
    "stdout": (FileType("a table of steps", rb"step +nodes "), str),
    "csv": (CSV, Profile.to_csv),
    "json": (JSON, Profile.to_json),
    "trace": (JSON, Profile.to_trace),
}
_PROFILE_FILES = {
    "op_profiling_output_file": None,
    "profiling_output_csv_file": "csv",
    "profiling_output_json_file": "json",
    "profiling_output_trace_file": "trace",
}


@dataclass(frozen=True)
class _Result:
    name: str
    timing: Timing
    profile: Profile | None
    reference: float | None  # its median, in microseconds
    verdict: str | None


@click.command(cls=benchmark_flags.Command)
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@click.option("--graph", "--model", metavar="MODEL", help="Another way to name the model.")
@engine_options
@click.option("--signature_to_run_for", metavar="KEY", help="The same as --signature.")
@switch("--list_signatures", help="Only print the model's signatures.")
@click.option("--benchmark_name", metavar="NAME", help="A name for the result, in place of the model's.")
@click.option("--num_runs", type=int, default=50, show_default=True, help="The fewest runs to time.")
@click.option("--min_secs", type=float, default=1.0, show_default=True, help="Go on for at least this long.")
@click.option("--max_secs", type=float, default=150.0, show_default=True, help="Start no run after this long.")
@click.option("--warmup_runs", type=int, default=1, show_default=True, help="The fewest runs before those timed.")
@click.option("--warmup_min_secs", type=float, default=0.1, show_default=True, help="Warm up for at least this long.")
@click.option("--run_delay", type=float, default=0.0, help="Seconds to sleep after each run.")
@click.option("--run_frequency", type=float, default=0.0, help="Runs a second, in place of a delay.")
@click.option("--input_layer", default="", metavar="NAME,...", help="The inputs that the shapes are for.")
@click.option("--input_layer_shape", callback=parse_shapes, metavar="1,96,96,3[:...]", help="If not the file's.")
@click.option("--input_layer_value_range", default="", metavar="NAME,LOW,HIGH[:...]", help="Of random inputs.")
@click.option("--input_layer_value_files", default="", metavar="NAME:FILE[,...]", help="Raw bytes, or .npy.")
@switch("--enable_op_profiling", help="Print the time of each step.")
@click.option("--op_profiling_output_mode", type=click.Choice(["stdout", "csv"]), default="stdout", help="Their form.")
@click.option("--op_profiling_output_file", type=FILE, help="Write the steps in that form.")
@click.option("--profiling_output_csv_file", type=FILE, help="Write the steps as CSV.")
@click.option("--profiling_output_json_file", type=FILE, help="Write the steps as JSON.")
@click.option("--profiling_output_trace_file", type=FILE, help="Write the steps as a trace for Perfetto.")
@click.option("--result_json", type=FILE, help="Write the results as JSON.")
@click.option("--output_filepath", type=FILE, help="Write the outputs' raw bytes, one after another.")
@switch("--print_preinvoke_state", help="Print what `litejit inspect` does, before the runs.")
@switch("--print_postinvoke_state", help="The same, after them.")
@switch("--report_peak_memory_footprint", help="Print the peak memory of a warm process.")
@switch("--reference", help="Time the NumPy reference as well.")
@switch("--verify", help="Check the compiled model against the reference first.")
@switch("--require_full_delegation", help="Fail if any node would run on the reference.")
@switch("--xnnpack_force_fp16", help="The same as --precision half.")
@switch("--allow_fp16", help="The same where the CPU has 16-bit float arithmetic.")
@switch("--dry_run", help="Load and compile, but do not run.")
@switch("--verbose", help="Print the value of every flag.")
@benchmark_flags.other_flags
def command(names: tuple[str, ...], graph: str | None, **flags: Any) -> None:
    """Time each MODEL, a .tflite file or a built-in name such as mobilenet_v2_qs8. With none, time all built-in ones.

    The flags are those of TFLite's benchmark_model and of litert-benchmark. A switch may stand alone or take =true
    or =false. Flags that only tune TFLite itself, such as --use_xnnpack, are taken and have no effect.
    """
    chosen = (*names, graph) if graph else names or _built_in_names()
    if len(chosen) > 1 and any(flags[name] for name in (*_PROFILE_FILES, "output_filepath")):
        raise click.UsageError("a file of steps or outputs holds one model; name one")
    if flags["verbose"]:
        click.echo("".join(f"--{name}={value}\n" for name, value in flags.items()))
    results = []
    for name in chosen:
        if result := _benchmark(name, flags, chosen):
            results.append(result)
            if len(chosen) == 1:
                _print_details(result, flags)
            else:
                _print_row(result, flags, max(map(len, chosen)), heading=len(results) == 1)
            _report_profile(result.profile, flags)
    if flags["result_json"]:
        write_atomically(flags["result_json"], json.dumps(list(map(_as_json, results)), indent=1).encode())


def _built_in_names() -> Sequence[str]:
    from litejit import models

    return models.NAMES


def _benchmark(name: str, flags: dict[str, Any], names: Sequence[str]) -> _Result | None:
    source, options = model_source(name), _load_options(flags)
    if flags["list_signatures"]:
        click.echo("\n".join(map(printable, open_file(source).module.signatures)) or "The model has no signatures.")
        return None
    reference = load(source, signature=options["signature"], reference=True)  # it describes the inputs with no compile
    value_files = benchmark_flags.value_files(reference, flags["input_layer_value_files"])
    check_outputs(*_outputs(flags), inputs=[*names, *value_files.values()])
    layer_flags = (flags[f"input_layer{suffix}"] for suffix in ("", "_shape", "_value_range", "_value_files"))
    inputs = benchmark_flags.make_inputs(reference, *layer_flags)
    if flags["print_preinvoke_state"]:
        print_plan(load(source, **options), [array.shape for array in inputs])
    if flags["dry_run"]:
        load(source, **options).plan_for([array.shape for array in inputs])
        click.echo(f"{printable(name)}: compiled, and not run")
        return None
    verdict = " ".join(check(load(source, **options), inputs)) if flags["verify"] else None
    limits = RunLimits(**{field.name: flags[field.name] for field in fields(RunLimits)})
    profiled = any(flags[flag] for flag in ("enable_op_profiling", *_PROFILE_FILES))
    measured, profile = timing.measure(source, options, inputs, limits, profiled)
    slow = 1e6 * latency(reference, inputs) if flags["reference"] else None
    if flags["output_filepath"]:
        write_atomically(flags["output_filepath"], b"".join(map(_raw, load(source, **options).run(inputs))))
    if flags["print_postinvoke_state"]:
        print_plan(load(source, **options), [array.shape for array in inputs])
    return _Result(flags["benchmark_name"] or name, measured, profile, slow, verdict)


def _load_options(flags: dict[str, Any]) -> dict[str, Any]:
    half = flags["xnnpack_force_fp16"] or (flags["allow_fp16"] and isa.select(flags["isa"]).half_dot)
    return {
        "threads": flags["threads"],
        "device": flags["device"],
        "isa": flags["isa"],
        "precision": "half" if half else flags["precision"],
        "signature": flags["signature_to_run_for"] or flags["signature"] or None,
        "strict": flags["require_full_delegation"],
    }


def _outputs(flags: dict[str, Any]) -> list[tuple[Path | None, FileType]]:
    profiles = (
        (flags[flag], _FORMS[form or flags["op_profiling_output_mode"]][0]) for flag, form in _PROFILE_FILES.items()
    )
    return [(flags["result_json"], JSON), (flags["output_filepath"], RAW), *profiles]


def _raw(array: np.ndarray) -> bytes:
    return b"".join(item + b"\0" for item in array.flat) if array.dtype == STRING else array.tobytes()


def _print_details(result: _Result, flags: dict[str, Any]) -> None:
    times = result.timing
    facts = {
        "model": f"{printable(result.name)} on {times.isa}, threads: {times.threads}",
        "check": result.verdict and printable(result.verdict),
        "cold start": f"{times.cold_start / 1e3:,.1f} ms to compile and give a first result",
        "warm start": f"{times.warm_start / 1e3:,.1f} ms from the cache "
        f"(init {times.init:,.0f} µs, first inference {times.first_inference:,.0f} µs)",
        "warm-up": f"mean {times.warmup_mean:,.1f} µs",
        "latency": f"median {times.median:,.1f} µs, p5 {times.p5:,.1f}, p95 {times.p95:,.1f}, "
        f"mean {times.mean:,.1f} ± {times.deviation:,.1f}, over {times.runs:,} runs",
        "CPU time": f"{times.cpu:,.1f} µs a run",
        "speed": times.macs and f"{times.macs / times.median / 1e3:,.1f} GMAC/s",
        "reference": result.reference
        and f"{result.reference:,.1f} µs, {result.reference / times.median:,.1f}x as long",
        "peak memory": flags["report_peak_memory_footprint"] and f"{_mebibytes(times.peak_memory)} MiB",
    }
    for name, fact in facts.items():
        if fact:
            click.echo(f"{name:13}{fact}")


def _print_row(result: _Result, flags: dict[str, Any], width: int, heading: bool) -> None:
    times = result.timing
    cells = {
        "median µs": f"{times.median:,.1f}",
        "p5 µs": f"{times.p5:,.1f}",
        "p95 µs": f"{times.p95:,.1f}",
        "CPU µs": f"{times.cpu:,.1f}",
        "GMAC/s": f"{times.macs / times.median / 1e3:,.1f}",
        "cold ms": f"{times.cold_start / 1e3:,.0f}",
        "warm ms": f"{times.warm_start / 1e3:,.1f}",
        "ref. µs": result.reference and f"{result.reference:,.0f}",
        "peak MiB": flags["report_peak_memory_footprint"] and _mebibytes(times.peak_memory),
        "check": result.verdict and "agrees",
    }
    shown = {name: cell for name, cell in cells.items() if cell}
    if heading:
        click.echo(
            f"{times.isa}, threads: {times.threads}\n{'model':{width}}" + "".join(f"{name:>11}" for name in shown)
        )
    click.echo(f"{printable(result.name):{width}}" + "".join(f"{cell:>11}" for cell in shown.values()))


def _report_profile(profile: Profile | None, flags: dict[str, Any]) -> None:
    if profile is None:
        return
    mode = flags["op_profiling_output_mode"]
    if flags["enable_op_profiling"] and not flags["op_profiling_output_file"]:
        if mode == "csv":
            click.echo("\n".join(map(printable, profile.to_csv().splitlines())))
        else:
            console().print("", profile)
    for flag, form in _PROFILE_FILES.items():
        if flags[flag]:
            _, render = _FORMS[form or mode]
            write_atomically(flags[flag], render(profile).encode())


def _as_json(result: _Result) -> dict[str, Any]:
    figures = asdict(result.timing) | {"warm_start": result.timing.warm_start, "reference": result.reference}
    return {"model": result.name, "unit": "microseconds", **figures}


def _mebibytes(size: int | None) -> str:
    return "unknown" if size is None else f"{size / 2**20:,.1f}"
