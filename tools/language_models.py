"""Time language models beside LiteRT, measure their start and memory, and compare their greedy tokens.

FILES are exported by litert-torch, with the signatures prefill_N and decode, and the inputs tokens, input_pos, the
cache and perhaps mask. Memory is read from /proc, so that part needs Linux.
"""

from functools import partial
from pathlib import Path

import click
import numpy as np
from harness import arguments, measure, process, report
from harness.decoders import RUNTIMES, at, open_decoder

import litejit

PROMPTS, STEPS = 4, 128


def sizes(path: Path) -> tuple[int, int, int]:
    """The tokens of a prefill, of the cache, and of the mask, which are 0 if it is no input."""
    interpreter = litejit.Interpreter(path)
    lengths = [int(key[8:]) for key in interpreter.get_signature_list() if key.startswith("prefill_")]
    if not lengths:
        raise click.ClickException(f"{report.text(path.name)} has no signature prefill_N")
    details = interpreter.get_signature_runner("decode").get_input_details()
    capacity = max(max(x["shape"]) for name, x in details.items() if "cache" in name)
    return min(lengths), capacity, capacity * ("mask" in details)


def speed(path: Path, setup: measure.Setup) -> None:
    """The last column is NumPy's pass over as many bytes as the file and the used part of the cache have."""
    length, capacity, mask = sizes(path)
    decoders = {runtime: open_decoder(runtime, str(path), length, setup.threads) for runtime in RUNTIMES}
    for decoder in decoders.values():
        for position in range(0, capacity - length + 1, length):
            decoder.prefill(**at(position, range(length), mask))
    steps = [("prefill", position, length) for position in (0, capacity - length)]
    steps += [("decode", position, 1) for position in (length, capacity // 2, capacity - 1)]
    weights, cache = path.stat().st_size, sum(x.nbytes for x in decoders["runners"].cache.values())
    words = np.ones((weights + cache) // 8, np.uint64)
    report.header(report.text(path.stem), "LiteRT", "runners", "ratio", "fed back", "ratio", "reading its bytes")
    for name, position, count in steps:
        calls = {key: partial(getattr(one, name), **at(position, range(count), mask)) for key, one in decoders.items()}
        calls["reading"] = words[: (weights + cache * (position + count) // capacity) // 8].max
        theirs, *ours, reading = measure.time_calls(
            calls, measure.Pace(setup.pace.rounds, 0.1, setup.pace.pause)
        ).values()
        cells = (cell for seconds in ours for cell in (report.duration(seconds), report.times(theirs / seconds)))
        report.row(f"{name} at position {position}", report.duration(theirs), *cells, report.duration(reading))


def start(path: Path, setup: measure.Setup) -> None:
    def run(runtime: str) -> process.Start:
        return process.run_script("decoders", copy, runtime, copy, length, mask, setup.threads)

    length, _, mask = sizes(path)
    with process.scratch_model(path.read_bytes()) as copy:
        found = {"runners, empty disk cache": run("runners")}
        found |= {name: process.median([run(name) for _ in range(1 if setup.quick else 3)]) for name in RUNTIMES}
    report.header(report.text(path.stem), "constructor to first token", "whole process", "peak memory")
    for name, result in found.items():
        report.row(name, report.duration(result.seconds), report.duration(result.wall), report.megabytes(result.peak))


def tokens(path: Path, setup: measure.Setup) -> None:
    """Each prompt is sampled from the model, so it is text. litejit is then given the tokens that LiteRT chooses."""
    length, capacity, mask = sizes(path)
    theirs, ours = (open_decoder(runtime, str(path), length, setup.threads) for runtime in ("LiteRT", "fed back"))
    gaps, rng = [], np.random.default_rng(0)
    for _ in range(1 if setup.quick else PROMPTS):
        prompt = [int(rng.integers(1000))]
        for position in range(length):
            logits = theirs.decode(**at(position, prompt[-1:], mask)).ravel()
            prompt.append((logits / 0.8 + rng.gumbel(size=logits.size)).argmax())
        token = prompt.pop()
        for decoder in theirs, ours:
            decoder.prefill(**at(0, prompt, mask))
        for position in range(length, min(length + STEPS, capacity)):
            logits, own = (decoder.decode(**at(position, [token], mask)).ravel() for decoder in (theirs, ours))
            token = logits.argmax()
            gaps.append((logits[token] - logits[own.argmax()], np.ptp(logits)))
    gap, spread = max(gaps)
    print(
        f"\n{report.text(path.stem)}: {sum(gap > 0 for gap, _ in gaps)} of {len(gaps)} greedy tokens differ. ", end=""
    )
    print(f"In LiteRT's logits, litejit's choice is behind by at most {gap:.2f}, of a range of {spread:.0f}.")


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@arguments.parts(speed, start, tokens)
@arguments.threads
@arguments.quick
def main(files, parts, threads, quick):
    setup = measure.Setup(threads, api="Interpreter and load", quick=quick)
    for part in parts:
        for path in files:
            part(path, setup)
    print(f"\n{report.conditions(setup)}.")


if __name__ == "__main__":
    main()
