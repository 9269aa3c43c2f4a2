"""Time wasm32 exports beside LiteRT.js in headless Chromium, on one thread, and print a Markdown table.

MODELS are .tflite files or built-in names; the default is six quantized MobileNets. LiteRT.js takes neither int8 inputs
nor open dimensions, so both sides get the model with uint8 ends and fixed shapes.

First run `npm install @litertjs/core`.
"""

import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import click
import numpy as np
from harness import arguments, browser, measure, report

import litejit
from litejit import ops
from litejit.format import read, write
from litejit.graph import Graph, Node, Quantization
from litejit.quant.editing import substitute

IMPORTS = {f"@litertjs/{name}": f"/@litertjs/{name}/dist/index.js" for name in ("core", "wasm-utils")}

# As `measure.time_calls`. A call is timed from having the inputs as typed arrays to having the outputs so.
SCRIPT = """
const { count, isa, pace } = SETTINGS, results = [];
const litert = await import("@litertjs/core");
await litert.loadLiteRt("/@litertjs/core/wasm/", { threads: false });
const median = (times) => times.sort((a, b) => a - b)[times.length >> 1];
const bytes = async (name) => (await fetch(name)).arrayBuffer();
async function burst(call, seconds) {
  const times = [];
  for (const end = performance.now() + 1000 * seconds; times.length < 2 || performance.now() < end; ) {
    const start = performance.now();
    await call();
    times.push((performance.now() - start) / 1000);
  }
  return median(times.slice(1));
}
for (let number = 0; number < count; number++) {
  const start = performance.now(), model = await (await import(`/${number}.mjs`)).load(undefined, { isa });
  const types = { uint8: Uint8Array, int32: Int32Array, float32: Float32Array };
  const read = async ({ type }, input) => new types[type](await bytes(`/${number}.${input}.bin`));
  const inputs = await Promise.all(model.inputs.map(read));
  const outputs = model.run(inputs).map((array) => Array.from(array)), first = (performance.now() - start) / 1000;
  const peer = await litert.loadAndCompile(`/${number}.tflite`, { accelerator: "wasm", cpuOptions: { numThreads: 1 } });
  async function runPeer() {
    const given = inputs.map((array, input) => new litert.Tensor(array, model.inputs[input].shape));
    const made = await peer.run(given);
    made.forEach((tensor) => tensor.toTypedArray());
    [...given, ...made].forEach((tensor) => tensor.delete());
  }
  const calls = [() => model.run(inputs), runPeer], bursts = [[], []];
  for (const call of calls) await burst(call, 15 * pace.burst); // until the engine has optimized both
  for (let round = 0; round < pace.rounds; round++) {
    for (const [side, call] of calls.entries()) {
      await new Promise((wake) => setTimeout(wake, 1000 * pace.pause));
      bursts[side].push(await burst(call, pace.burst));
    }
  }
  peer.delete();
  results.push({ isa: model.isa, times: bursts.map(median), first, outputs });
}
return { results, version: navigator.userAgent.match(/Chrome.(\\d+)/)[1] };
"""


def with_uint8_ends(content: bytes) -> bytes:
    graph = read(content).main
    graph = substitute(graph, {x: replace(x, signature=None, index=-1) for x in graph.tensors})

    def unsigned(x):
        return replace(
            x, dtype=np.dtype(np.uint8), quantization=Quantization.of(x.quant.scale, x.quant.zero_point + 128)
        )

    inputs, outputs = graph.inputs, graph.outputs
    ends = {x: unsigned(x) for x in (*inputs, *outputs) if x.dtype == np.int8}
    nodes = [
        *(Node(ops.Quantize(), (ends[x],), (x,)) for x in inputs if x in ends),
        *graph.nodes,
        *(Node(ops.Quantize(), (x,), (ends[x],)) for x in outputs if x in ends),
    ]
    return write(Graph(tuple(nodes), *(tuple(ends.get(x, x) for x in side) for side in (inputs, outputs))))


def prepare(content: bytes, stem: Path, isa: str | None) -> list[np.ndarray]:
    """Write all that the page reads for one model, unless it is there. Gives the outputs that it must compute."""
    model = with_uint8_ends(content)
    inputs = measure.random_inputs(model)
    if not stem.with_suffix(".wasm").exists():
        litejit.export(model, stem, target="wasm32", isa=isa)
        stem.with_suffix(".tflite").write_bytes(model)
        for number, array in enumerate(inputs):
            array.tofile(f"{stem}.{number}.bin")
    return litejit.load(model).run(inputs)


@click.command(help=__doc__)
@click.argument("models", type=arguments.Model(), nargs=-1)
@click.option("--modules", type=click.Path(exists=True, path_type=Path), default="node_modules", show_default=True)
@click.option("--isa", help="Export only this code.")
@click.option("--js-flags", default="", help="For V8, such as --no-enable-avx-vnni.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder for the exports, which a second run reuses.")
@arguments.quick
def main(models, modules, isa, js_flags, keep, quick):
    models = models or arguments.MOBILENETS
    contents = list(map(arguments.content, models))
    with tempfile.TemporaryDirectory() as name:
        folder = keep or Path(name)
        folder.mkdir(exist_ok=True)
        if not (folder / "@litertjs").exists():
            (folder / "@litertjs").symlink_to(modules.resolve() / "@litertjs")
        expected = [prepare(content, folder / str(number), isa) for number, content in enumerate(contents)]
        settings = {"count": len(models), "isa": isa, "pace": asdict(measure.Setup(quick=quick).pace)}
        script = SCRIPT.replace("SETTINGS", json.dumps(settings))
        answer = browser.evaluate(folder, script, IMPORTS, [f"--js-flags={js_flags}"], timeout=60 * len(models))
        sizes = [sum((folder / f"{n}{end}").stat().st_size for end in (".wasm", ".mjs")) for n in range(len(models))]

    report.header("model", "litejit", "LiteRT.js", "ratio", "first result", "download / .tflite")
    ratios = {}
    for model, content, size, wanted, result in zip(models, contents, sizes, expected, answer["results"], strict=True):
        for actual, array in zip(result["outputs"], wanted, strict=True):
            margin = 1e-3 * np.abs(array).max() if array.dtype.kind == "f" else 0
            np.testing.assert_allclose(actual, array.ravel(), rtol=0, atol=margin)
        (ours, theirs), title = result["times"], arguments.title(model)
        ratios[title] = theirs / ours
        cells = *map(report.duration, (ours, theirs)), report.times(theirs / ours), report.duration(result["first"])
        report.row(report.text(title), *cells, report.times(size / len(content)))
    print(f"\n{report.processor()}, Chromium {answer['version']}, {answer['results'][0]['isa']}.\n")
    report.compared("LiteRT.js", ratios)


if __name__ == "__main__":
    main()
