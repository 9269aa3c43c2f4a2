"""The JavaScript module that loads an export for the web, and its type declarations. `web` describes what it reads."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from litejit.delegate.export.web import PAGE, UNIT

# JavaScript has no complex numbers, and not everywhere float16: they are pairs of floats, and bits.
_ARRAYS = {
    **{f"{kind}{bits}": f"{kind.title()}{bits}Array" for kind in ("int", "uint") for bits in (8, 16, 32)},
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
    "float16": "Uint16Array",
    "float32": "Float32Array",
    "float64": "Float64Array",
    "complex64": "Float32Array",
    "complex128": "Float64Array",
    "bool": "Uint8Array",
}

_ESCAPED_LESS = "\\u003c"  # so that no name can end a script element that the module is pasted into

_LOADER = f"""\
export async function load(source = new URL(FILE, import.meta.url), {{ isa }} = {{}}) {{
  const file = await WebAssembly.compile(await read(await source));
  const [pool, ...sections] = WebAssembly.Module.customSections(file, LAYOUT.section);
  if (!pool) throw new Error("the .wasm file and this module come from different exports");
  const memory = new WebAssembly.Memory({{ initial: LAYOUT.pages }});
  const env = {{
    __linear_memory: memory,
    __indirect_function_table: new WebAssembly.Table({{ element: "anyfunc", initial: LAYOUT.functions }}),
    __stack_pointer: new WebAssembly.Global({{ value: "i32", mutable: true }}, LAYOUT.pages * {PAGE}),
  }};
  const start = async (code) => (await WebAssembly.instantiate(code, {{ env }})).instance.exports;

  for (const [number, program] of LAYOUT.programs.entries()) {{
    if (isa && isa !== program.isa) continue;
    const probe = await inflate(sections[2 * number]);
    if (!WebAssembly.validate(probe) || !(await start(probe)).probe(0)) continue;
    const [units, steps] = await Promise.all([pool, sections[2 * number + 1]].map(inflate));
    const bytes = assemble(new Int32Array(units), new Int32Array(steps));
    new Uint8Array(memory.buffer).set(bytes.subarray(Math.ceil(program.codeSize / {UNIT}) * {UNIT}));
    return bind(await start(bytes.subarray(0, program.codeSize)), memory.buffer, program.isa);
  }}
  const names = LAYOUT.programs.map((program) => program.isa).join(", ");
  throw new Error(`this engine cannot run ${{isa ?? "the export"}}; the export has code for ${{names}}`);
}}

async function read(source) {{
  if (typeof source === "string" || source instanceof URL) {{
    if (globalThis.process?.versions?.node && !/^(https?|data|blob):/.test(source)) {{
      const name = "node:fs/promises";
      const files = await import(/* webpackIgnore: true */ /* @vite-ignore */ name);
      return files.readFile(/^file:/.test(source) ? new URL(source) : source);
    }}
    source = await fetch(source);
  }}
  if (source?.ok === false) throw new Error(`cannot fetch ${{source.url}}: ${{source.status}} ${{source.statusText}}`);
  return source?.arrayBuffer?.() ?? source;
}}

function inflate(bytes) {{
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}}

function assemble(pool, steps) {{
  const words = new Int32Array({UNIT // 4} * steps.length);
  for (let unit = 0, at = 0; unit < steps.length; unit++) {{
    at += {UNIT // 4} * steps[unit];
    for (let word = 0; word < {UNIT // 4}; word++) words[{UNIT // 4} * unit + word] = pool[at + word];
  }}
  return new Uint8Array(words.buffer);
}}

function bind(code, buffer, isa) {{
  const {{ inputs, outputs, pointers, places, arena }} = LAYOUT;
  const views = [...inputs, ...outputs].map(({{ type }}, number) => {{
    const [address, size] = places[number];
    new Uint32Array(buffer, pointers)[number] = address;
    return new ARRAYS[type](buffer, address, size / ARRAYS[type].BYTES_PER_ELEMENT);
  }});
  const kind = (value) => Object.prototype.toString.call(value).slice(8, -1).replace("Clamped", "");
  const reset = () => void code.model_reset(arena);

  function run(arrays) {{
    if (!Array.isArray(arrays)) throw new TypeError(`run takes an array, as in run([x]), not ${{kind(arrays)}}`);
    if (arrays.length !== inputs.length) {{
      throw new RangeError(`the model has ${{inputs.length}} input(s), but ${{arrays.length}} were given`);
    }}
    inputs.forEach(({{ name, shape }}, number) => {{
      const array = arrays[number], view = views[number], title = `input ${{number}} (${{name}})`;
      if (kind(array) !== kind(view)) throw new TypeError(`${{title}} must be ${{kind(view)}}, not ${{kind(array)}}`);
      if (array.length !== view.length) {{
        throw new RangeError(`${{title}} must have ${{view.length}} values, for [${{shape}}], not ${{array.length}}`);
      }}
      view.set(array);
    }});
    if (code.model_run(arena, pointers, pointers + 4 * inputs.length, 0)) {{
      throw new RangeError("an index was out of range, or a loop passed its limit of iterations");
    }}
    return views.slice(inputs.length).map((view) => view.slice());
  }}

  reset();
  return {{ ...structuredClone({{ inputs, outputs }}), isa, run, reset }};
}}
"""


def loader(file: str, layout: dict[str, Any]) -> str:
    """`file` is the name of the .wasm file beside it. Bundlers find that only as a literal in `new URL`."""
    types = sorted({tensor["type"] for tensor in (*layout["inputs"], *layout["outputs"])})
    fields = "".join(f"  {name}: {json.dumps(value)},\n" for name, value in layout.items())
    return f"""\
/* Written by litejit for wasm32. It loads the .wasm file of the same name. */
const LAYOUT = {{
{fields.replace("<", _ESCAPED_LESS)}}};
const ARRAYS = {{ {", ".join(f"{type}: {_ARRAYS[type]}" for type in types)} }};

{_LOADER.replace("FILE", json.dumps(f"./{quote(file)}"))}"""


def declarations(layout: dict[str, Any]) -> str:
    names = " | ".join(json.dumps(program["isa"]) for program in layout["programs"])
    inputs = _arrays(layout["inputs"]).replace("Uint8Array", "Uint8Array | Uint8ClampedArray")
    return f"""\
/* Written by litejit for wasm32. */
export interface Tensor {{
  readonly name: string;
  readonly type: {" | ".join(map(json.dumps, _ARRAYS))};
  readonly shape: readonly number[];
  /** real = scale * (stored - zeroPoint); 0 unless the whole tensor has one scale. */
  readonly scale: number;
  readonly zeroPoint: number;
}}

export type Isa = {names};

export interface Model {{
  readonly inputs: readonly Tensor[];
  readonly outputs: readonly Tensor[];
  /** The code that was chosen for this engine. */
  readonly isa: Isa;
  /** One inference. Arrays are dense and row-major, and the results are new ones. */
  run(inputs: readonly [{inputs}]): [{_arrays(layout["outputs"])}];
  /** Sets the model's state, if it has any, back to its first value. */
  reset(): void;
}}

export type Source = string | URL | Response | Blob | BufferSource;

/** By default it reads the .wasm file beside this module, and takes the fastest code that the engine runs exactly. */
export function load(source?: Source | Promise<Source>, options?: {{ isa?: Isa }}): Promise<Model>;
"""


def _arrays(tensors: Sequence[dict[str, Any]]) -> str:
    return ", ".join(_ARRAYS[tensor["type"]] for tensor in tensors)
