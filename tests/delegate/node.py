"""Running WebAssembly under Node.

WebAssembly has no guard pages. In their place the buffers lie between stretches of noise, which differs from run to
run and must stay as it is.
"""

import json
import shutil
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np

from litejit.codegen.dsl import i16
from litejit.codegen.isa import wasm
from litejit.delegate.cpu.driver import Io, io_header
from litejit.delegate.export import wasm_binary
from litejit.delegate.export.web import PAGE
from tests.delegate.scratch import scratch_folder

AVAILABLE = shutil.which("node") is not None
MISSING = "WebAssembly needs Node"

RELAX = 'if (parseInt(process.versions.node) < 21) v8.setFlagsFromString("--experimental-wasm-relaxed-simd");'

_GAP = 1024
_SERVER = """
const modules = new Map();
readline.createInterface({ input: process.stdin }).on("line", (line) => {
  const { files, symbols, image, pages, call } = JSON.parse(line);
  const memory = new WebAssembly.Memory({ initial: pages }), bytes = new Uint8Array(memory.buffer);
  const table = new WebAssembly.Table({ element: "anyfunc", initial: 2 + symbols.length });
  const stack = new WebAssembly.Global({ value: "i32", mutable: true }, call[0]);
  const env = { __linear_memory: memory, __indirect_function_table: table, __stack_pointer: stack }, code = {};
  for (const file of files) {
    if (!modules.has(file)) modules.set(file, new WebAssembly.Module(fs.readFileSync(file)));
    Object.assign(code, new WebAssembly.Instance(modules.get(file), { env }).exports);
  }
  symbols.forEach((symbol, number) => table.set(2 + number, code[symbol]));
  const file = fs.openSync(image, "r+");
  fs.readSync(file, bytes, 0, bytes.length, 0);
  const status = code[symbols[0]](...call);
  fs.writeSync(file, bytes, 0, bytes.length, 0);
  fs.closeSync(file);
  console.log(status);
});
"""


def _spelled_out(accumulator, x, w):
    """The relaxed dot product of an engine on which it is exact, for either signedness of `x`."""
    x, w = x.to(i16), w.to(i16)
    for first in 0, 2:
        picks = [4 * lane + first + second for lane in range(4) for second in (0, 1)]
        accumulator = wasm.SIMD.pair_dot(accumulator, x.shuffle(picks), w.shuffle(picks))
    return accumulator


def _everywhere(isa):
    """What the relaxed dot product does depends on Node's version and on the CPU, so the tests of export try that."""
    dots = {name: getattr(isa, name) for name in ("dot", "quick_dot")}
    relaxed = {name: dot for name, dot in dots.items() if dot and "relaxed" in dot.accumulate.__name__}
    changes = {name: replace(dot, accumulate=_spelled_out) for name, dot in relaxed.items()}
    return replace(isa, downloaded=False, **changes)  # so that every test of a method can use it


ISAS = {isa.name: _everywhere(isa) for isa in wasm.ISAS}


def execute(program, arrays, arena, at_end):
    """Run a program. Gives its status and the arrays after it."""
    # The driver has the first two places in the table of functions, and `symbols` those after them.
    kernels = range(4, 2 + len(program.symbols))
    tables = [np.zeros(2 + len(kernels), np.int64), np.zeros(Io.TENSORS + len(arrays), np.int64)]
    buffers = [*tables, program.schedule, *program.weights.segments, arena, *arrays]
    *offsets, end = np.cumsum([PAGE, *(buffer.nbytes + -buffer.nbytes % 64 + _GAP for buffer in buffers)]).tolist()
    model, io, schedule, weights, arena_address, *addresses = offsets  # the stack lies below them
    tables[0][:], tables[1][:] = [schedule, weights, *kernels], [*io_header(1), *addresses]
    before = np.resize(np.random.default_rng(int(at_end)).integers(0, 256, 4099, np.uint8), end + -end % PAGE)
    for buffer, offset in zip(buffers, offsets, strict=True):
        before[offset : offset + buffer.nbytes] = np.frombuffer(buffer.tobytes(), np.uint8)

    image, child = scratch_folder() / "memory", _process()
    before.tofile(image)
    request = {"files": list(map(_module, program.objects)), "symbols": program.symbols, "image": str(image)}
    print(
        json.dumps({**request, "pages": before.size // PAGE, "call": [model, arena_address, io, 0]}), file=child.stdin
    )
    status = child.stdout.readline()
    if not status:
        _process.cache_clear()
        raise AssertionError(f"Node died with status {child.wait()}")

    after, results = np.fromfile(image, np.uint8), []
    for array, address in zip([arena, *arrays], [arena_address, *addresses], strict=True):
        place = slice(address, address + array.nbytes)
        results.append(after[place].view(array.dtype).reshape(array.shape).copy())
        after[place] = before[place]
    assert np.array_equal(after[PAGE:], before[PAGE:]), "the code wrote outside its buffers"
    return int(status), results[1:]


@cache
def _module(code):
    path = scratch_folder() / f"{_module.cache_info().misses}.wasm"
    module, memory = wasm_binary.split(code)
    assert not memory
    path.write_bytes(module)
    return str(path)


@cache
def _process():
    pipe = subprocess.PIPE
    return subprocess.Popen(["node", "--eval", RELAX + _SERVER], stdin=pipe, stdout=pipe, text=True, bufsize=1)
