"""Exports for wasm32, through their JavaScript module."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import litejit
from litejit import ops
from litejit.cli import main
from litejit.codegen.isa import ISAS
from litejit.format import Builder, write
from litejit.graph import Module, Quantization
from tests import oracle
from tests.cases import CASES
from tests.cases.case import assert_matches
from tests.delegate import harness, node
from tests.delegate.networks import Network
from tests.reference import Reference
from tools.harness import browser

DOCS_PAGE = re.search(r"```html\n(.*?)```", (Path(__file__).parents[2] / "docs/web.md").read_text(), re.DOTALL)[1]

needs_node = pytest.mark.skipif(not node.AVAILABLE, reason=node.MISSING)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_node(script, module="./model.mjs"):
    """What the body of an async function returns. It may use `load`, and `failure`, which gives a call's error."""
    source = f"""
    import v8 from "node:v8";
    import {{ load }} from {json.dumps(module)};
    const failure = (call) => Promise.resolve().then(call).then(() => "nothing", String);
    console.log(JSON.stringify(await (async () => {{ {script} }})()));
    """
    command = ["node", "--input-type=module"]
    return json.loads(subprocess.run(command, input=source.encode(), stdout=subprocess.PIPE, check=True).stdout)


def bottleneck():
    """Gives the graph, its input as JavaScript, and its output."""
    net = Network((1, 10, 10, 16), "int8")
    residual = net.x
    net.conv(32, activation="RELU6").depthwise().apply(ops.HardSwish())
    graph = net.conv(16).apply(ops.Add(), residual).graph()
    [x] = harness.random_inputs(graph)
    return graph, f"Int8Array.from({x.ravel().tolist()})", Reference(Module((graph,)))(x)[0].ravel().tolist()


def gather(name="indices"):
    builder = Builder()
    return builder.graph(builder.apply(ops.Gather(), np.float32([1, 2]), builder.input((1, 3), np.int32, name=name)))


@needs_node
def test_the_command_writes_a_module_that_is_exact_with_and_without_relaxed_simd():
    graph, x, expected = bottleneck()
    Path("net.tflite").write_bytes(write(graph))
    result = CliRunner().invoke(main, ["export", "net.tflite", "--target", "wasm32", "-o", "model"])
    assert result.exit_code == 0, result.output
    assert "run(inputs: readonly [Int8Array]): [Int8Array];" in Path("model.d.mts").read_text()
    script = f"const model = await load(), [y] = model.run([{x}]); model.run([new Int8Array(1600)]); return [...y];"
    assert in_node(script) == in_node(node.RELAX + script) == expected


@needs_node
def test_the_probe_accepts_an_engine_with_a_signed_dot(monkeypatch):
    monkeypatch.setitem(ISAS, "wasm-sdot", node.ISAS["wasm-sdot"])
    graph, x, expected = bottleneck()
    litejit.export(graph, "model", target="wasm32", isa="wasm-sdot")
    assert in_node(node.RELAX + f"return [...(await load()).run([{x}])[0]];") == expected


@needs_node
def test_names_stay_text_and_mistakes_are_named():
    name, stem = "a\"'`${x}\\ */ </script>\n\u2028é", "my #1 100% 'é'"
    litejit.export(gather(name), stem, target="wasm32", isa="wasm-simd")
    module = Path(f"{stem}.mjs").resolve()
    assert "</script" not in module.read_text()
    script = """
    const model = await load(), good = Int32Array.of(1, 0, 1);
    const bad = [good, [], [[1, 0, 1]], [new Float32Array(3)], [new Int32Array(4)], [Int32Array.of(0, 2, 0)]];
    const errors = await Promise.all(bad.map((inputs) => failure(() => model.run(inputs))));
    const missing = await failure(() => load(undefined, { isa: "wasm-vnni" }));
    return [model.inputs, errors, missing, [...model.run([good])[0]]];
    """
    inputs, errors, missing, result = in_node(script, module.as_uri())
    assert inputs == [{"name": name, "type": "int32", "shape": [1, 3], "scale": 0, "zeroPoint": 0}]
    assert errors == [
        "TypeError: run takes an array, as in run([x]), not Int32Array",
        "RangeError: the model has 1 input(s), but 0 were given",
        f"TypeError: input 0 ({name}) must be Int32Array, not Array",
        f"TypeError: input 0 ({name}) must be Int32Array, not Float32Array",
        f"RangeError: input 0 ({name}) must have 3 values, for [1,3], not 4",
        "RangeError: an index was out of range, or a loop passed its limit of iterations",
    ]
    assert missing == "Error: this engine cannot run wasm-vnni; the export has code for wasm-simd"
    assert result == [2, 1, 2]


@needs_node
def test_state_belongs_to_each_load_and_another_export_is_refused():
    case = next(case for name, case in CASES.items() if name.startswith("lstm/float32"))
    litejit.export(case.model, "model", target="wasm32", isa="wasm-simd")
    litejit.export(gather(), "other", target="wasm32", isa="wasm-simd")
    script = f"""
    const inputs = {[x.ravel().tolist() for x in case.inputs]}.map((values) => Float32Array.from(values));
    const first = await load("model.wasm"), second = await load((await import("node:fs")).readFileSync("model.wasm"));
    const results = [first.run(inputs), first.run(inputs), second.run(inputs), (first.reset(), first.run(inputs))];
    return [results.map(([y]) => [...y]), await failure(() => load("other.wasm"))];
    """
    results, error = in_node(script)
    once, twice = (outputs[0].ravel() for outputs in oracle.run_calls(case.model, [case.inputs] * 2))
    assert_matches(list(np.float32(results)), [once, twice, once, once])
    assert "different exports" in error


def test_the_programs_share_their_weights():
    graph = Network((1, 6, 6, 256), "int8").conv(256, (3, 3)).graph()
    assert litejit.export(graph, "model", target="wasm32").object.stat().st_size < len(write(graph))


@pytest.mark.parametrize("suffix", [".wasm", ".mjs", ".d.mts"])
def test_only_its_own_files_are_replaced(suffix):
    for _ in range(2):
        litejit.export(gather(), "model.wasm", target="wasm32", isa="wasm-simd")
    Path(f"model{suffix}").write_bytes(b"\0asm\1\0\0\0")
    with pytest.raises(ValueError, match="that litejit wrote"):
        litejit.export(gather(), "model", target="wasm32")
    assert Path(f"model{suffix}").read_bytes() == b"\0asm\1\0\0\0"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"threads": 2}, "one thread"), ({"name": "net"}, "no C names"), ({"isa": "portable"}, "or wasm-simd")],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        litejit.export(gather(), "model", target="wasm32", **options)


@pytest.mark.skipif(not browser.CHROMIUM, reason="needs Chromium")
def test_chromium_runs_the_documented_page_and_each_program_that_it_accepts():
    builder = Builder()
    image = builder.input((1, 8, 8, 3), np.int8, Quantization.of(1 / 127))
    colours = builder.apply(ops.Mean(), image, np.int32([1, 2]), quantization=image.quantization)
    scores = builder.apply(ops.Softmax(beta=4), colours, quantization=Quantization.of(1 / 256, -128))
    litejit.export(builder.graph(scores), "model", target="wasm32")
    Path("page.html").write_text(DOCS_PAGE)
    Path("labels.txt").write_bytes("\ufeffred\r\n<b>green</b>\r\nblue\r\n".encode())
    Image.new("RGB", (40, 30), (40, 255, 0)).save("photo.png")
    graph, x, expected = bottleneck()
    isas = litejit.export(graph, "net", target="wasm32").isa.split(", ")
    script = f"""
    const until = async (test) => {{ while (!test()) await new Promise((wake) => setTimeout(wake, 10)); }};
    const frame = Object.assign(document.createElement("iframe"), {{ src: "page.html" }});
    await new Promise((wake) => {{ frame.onload = wake; document.body.append(frame); }});
    const [chooser, status] = frame.contentDocument.querySelectorAll("input, pre"), files = new DataTransfer();
    await until(() => status.textContent !== "Loading the model");
    files.items.add(new File([await (await fetch("photo.png")).blob()], "photo.png"));
    chooser.files = files.files;
    chooser.dispatchEvent(new Event("change"));
    await until(() => status.textContent !== "Choose a photo");

    const {{ load }} = await import("/net.mjs"), results = {{}};
    for (const isa of {isas}) results[isa] = await load(undefined, {{ isa }}).then((m) => [...m.run([{x}])[0]], String);
    return [status.textContent, results, (await load()).isa, await load("absent.wasm").catch(String)];
    """
    text, results, chosen, absent = browser.evaluate(Path.cwd(), script)
    assert text.splitlines() == ["99.6% <b>green</b>", "0.0% red", "0.0% blue"]
    accepted = {isa: result for isa, result in results.items() if "cannot run" not in result}
    assert list(accepted.values()) == [expected] * len(accepted)
    assert chosen == next(iter(accepted))
    assert "wasm-simd" in accepted
    assert not {"wasm-vnni", "wasm-sdot"} <= accepted.keys()
    assert "absent.wasm: 404" in absent
