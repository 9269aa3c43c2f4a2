import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from llvmlite.binding import ObjectFileRef

import litejit
from litejit import models, ops
from litejit.cli import main
from litejit.codegen.dsl.machine import architecture, host_triple
from litejit.delegate.export import identifier
from litejit.format import Builder, read, write
from litejit.graph import Module, Quantization
from litejit.ops.control import MAX_ITERATIONS
from tests import oracle
from tests.cases import CASES
from tests.cases.case import assert_matches
from tests.cases.loops import recurrent
from tests.delegate import emulator, harness
from tests.reference import Reference
from tools.harness.flows import Flow

DOCS_CALLER = re.search(r"```c\n(.*?)```", (Path(__file__).parents[2] / "docs/export.md").read_text(), re.DOTALL)[1]
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-O1", "-pthread"]

# Runs `model` for each set of inputs on its standard input, at an odd arena address.
LOOP_CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
int main(void) {
    char *arena = (char *)memset(malloc(MODEL_ARENA_SIZE + 1), 0x5A, MODEL_ARENA_SIZE + 1) + 1;
    void *inputs[MODEL_INPUT_COUNT], *outputs[MODEL_OUTPUT_COUNT];
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) inputs[i] = malloc(model_inputs[i].size);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) outputs[i] = malloc(model_outputs[i].size);
    model_reset(arena);
    for (;;) {
        for (int i = 0; i < MODEL_INPUT_COUNT; i++)
            if (!fread(inputs[i], model_inputs[i].size, 1, stdin)) return 0;
        if (model_run(arena, (const void *const *)inputs, outputs, NULL)) return 3;
        for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) fwrite(outputs[i], model_outputs[i].size, 1, stdout);
    }
}
"""

needs_compiler = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
needs_emulator = pytest.mark.skipif(not emulator.AVAILABLE, reason=emulator.MISSING)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(source, *objects, arm=None, flags=("-std=c99",)):
    """Compile a caller; gives the command that runs it, under qemu with the ISA `arm` if there is one."""
    Path("main.c").write_text(source)
    compiler = emulator.tool("gcc", arm) if arm else "gcc"
    subprocess.run([compiler, *STRICT, *flags, "main.c", "-x", "none", *objects, "-o", "main"], check=True)
    return [*(emulator.command(arm) if arm else []), "./main"]


def run_loop(calls):
    data = b"".join(array.tobytes() for arrays in calls for array in arrays)
    return subprocess.run(build(LOOP_CALLER, "model.o"), input=data, capture_output=True, check=True).stdout


def convolution(seed, side=48, name="x"):
    """Large enough for two threads."""
    builder, quantization = Builder(), Quantization.of(0.05, -3)
    x = builder.input((1, side, side, 16), np.int8, quantization, name)
    weights = np.random.default_rng(seed).integers(-127, 128, (32, 3, 3, 16), np.int8)
    constants = builder.constant(weights, Quantization.of(0.001)), builder.constant(np.arange(32, dtype=np.int32))
    return builder.graph(builder.apply(ops.Conv2D(), x, *constants))


@pytest.mark.parametrize(
    ("target", "arm"),
    [
        pytest.param(None, None, marks=needs_compiler),
        pytest.param("aarch64-linux-gnu", "neon-dotprod", marks=needs_emulator),
        pytest.param("arm-linux-gnueabihf", "neon32", marks=needs_emulator),
    ],
)
def test_the_documented_caller_runs_mobilenet_v2_exactly(target, arm):
    content = models.build("mobilenet_v2_qs8")
    Path("model.tflite").write_bytes(content)
    options = ["--target", target, "--isa", arm] if target else []
    result = CliRunner().invoke(main, ["export", "model.tflite", "--threads", "2", *options])
    assert result.exit_code == 0, result.output
    assert "on up to 2 threads" in result.output

    [x] = harness.random_inputs(read(content))
    x.tofile("input")
    subprocess.run([*build(DOCS_CALLER, "model.o", arm=arm), "input", "output"], check=True)
    assert Path("output").read_bytes() == oracle.run(content, x)[0].tobytes()


@pytest.mark.skipif("LITEJIT_WINDOWS_PYTHON" not in os.environ, reason="`make test-windows` runs it")
def test_windows_exports_a_model_that_the_documented_caller_runs():
    content = models.build("mobilenet_v2_0.35_96_qs8")
    Path("model.tflite").write_bytes(content)
    [x] = harness.random_inputs(read(content))
    x.tofile("input")
    Path("main.c").write_text(DOCS_CALLER)
    export = "export", "model.tflite", "--target", "x86_64-windows-gnu", "--threads", "2"
    for command in (
        ["wine", os.environ["LITEJIT_WINDOWS_PYTHON"], "-m", "litejit", *export],
        ["x86_64-w64-mingw32-gcc", *STRICT, "main.c", "model.o", "-static", "-o", "main.exe"],
        ["wine", "main.exe", "input", "output"],
    ):
        done = subprocess.run(command, input=b"", capture_output=True)
        assert done.returncode == 0, done.stderr
    assert Path("output").read_bytes() == oracle.run(content, x)[0].tobytes()


@needs_emulator
@pytest.mark.parametrize(
    ("target", "isa_name", "cpu", "status"),
    [
        ("aarch64-linux-android", "neon", "neon", 0),
        ("aarch64-linux-android", "neon-i8mm", "neon-dotprod", 1),
        ("armv7a-linux-androideabi", "neon32", "neon32", 0),
    ],
)
def test_an_android_export_runs_or_says_that_the_cpu_lacks_it(target, isa_name, cpu, status):
    graph = convolution(0)
    litejit.export(graph, "model", target=target, isa=isa_name, threads=2)
    [x] = harness.random_inputs(graph)
    x.tofile("input")
    # 32-bit Android passes floats in other registers than Debian does, but an export's functions take none.
    command = build(DOCS_CALLER, "model.o", arm=cpu, flags=["-std=c99", "-Wl,--no-warn-mismatch"])
    done = subprocess.run([*command, "input", "output"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, "this CPU lacks neon-i8mm\n" * status)
    assert status or Path("output").read_bytes() == Reference(Module((graph,)))(x)[0].tobytes()


@needs_emulator
@pytest.mark.parametrize(
    ("target", "isa_name", "arm", "cpu"),
    [
        ("aarch64-linux-gnu", "neon-dotprod", "neon", []),
        ("arm-linux-gnueabihf", "neon32", "neon32", ["-cpu", "cortex-r5f"]),
        ("x86_64-linux-gnu", "avx2", None, ["qemu-x86_64", "-cpu", "Nehalem"]),
    ],
)
def test_a_cpu_that_lacks_the_isa_gets_an_error(target, isa_name, arm, cpu):
    if not arm and architecture(host_triple()) != "x86_64":
        pytest.skip("needs a compiler for x86-64")
    litejit.export(convolution(0, 6), "model", target=target, isa=isa_name)
    source = """
    #include "model.h"
    int main(void) {
        static litejit_pool pool;
        return model_pool_start(&pool, 2) != 1 || model_reset(NULL) != LITEJIT_UNSUPPORTED_CPU
            || model_run(NULL, NULL, NULL, &pool) != LITEJIT_UNSUPPORTED_CPU;
    }
    """
    *emulation, program = build(source, "model.o", arm=arm)
    subprocess.run([*emulation, *cpu, program], check=True)


@needs_compiler
@pytest.mark.parametrize("flags", [["-std=c99"], ["-x", "c++"]], ids=["c", "c++"])
def test_two_exports_link_together_and_share_a_pool(flags):
    graphs = {"first": convolution(1), "second": convolution(2)}
    assert [litejit.export(graph, name, threads=2).threads for name, graph in graphs.items()] == [2, 2]
    source = """
    #include <stdio.h>
    #include <time.h>
    #include "first.h"
    #include "second.h"
    static char arena[FIRST_ARENA_SIZE + SECOND_ARENA_SIZE], x[FIRST_INPUT_0_SIZE], y[FIRST_OUTPUT_0_SIZE];
    static litejit_pool pool;
    int main(void) {
        const void *inputs[] = {x};
        void *outputs[] = {y};
        struct timespec asleep = {0, 20000000};
        if (!fread(x, sizeof x, 1, stdin)) return 1;
        for (int round = 0; round < 3; round++) {
            if (first_pool_start(&pool, 3) != 3) return 2;
            if (round == 1) nanosleep(&asleep, NULL);
            first_reset(arena), first_run(arena, inputs, outputs, &pool), fwrite(y, sizeof y, 1, stdout);
            if (second_run(arena, inputs, outputs, &pool) != LITEJIT_NOT_RESET) return 3;
            second_reset(arena), second_run(arena, inputs, outputs, &pool), fwrite(y, sizeof y, 1, stdout);
            if (round == 2) nanosleep(&asleep, NULL);
            litejit_pool_stop(&pool);
        }
    }
    """
    [x] = harness.random_inputs(graphs["first"])
    command = build(source, "first.o", "second.o", flags=[*flags, "-D_POSIX_C_SOURCE=200809L"])
    done = subprocess.run(command, input=x.tobytes(), capture_output=True, check=True, timeout=60)
    assert done.stdout == b"".join(Reference(Module((graph,)))(x)[0].tobytes() for graph in graphs.values()) * 3


@needs_compiler
def test_pools_keep_the_protocol_of_version_0_1():
    """The export runs on workers, and lends its own to a caller, that know only that version's numbers."""
    graph = convolution(1)
    litejit.export(graph, "model", threads=3)
    source = """
    #include <assert.h>
    #include <stdio.h>
    #include "model.h"
    #define LOAD(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
    #define SWAP(word, old, new) __sync_bool_compare_and_swap(word, old, new)
    static char arena[MODEL_ARENA_SIZE], x[MODEL_INPUT_0_SIZE], y[MODEL_OUTPUT_0_SIZE];
    static litejit_pool pool;
    static int64_t job[8], helpers;
    static int serve(void *worker) {
        for (int64_t *state = worker, seen; (seen = LOAD(state)) != 4; sched_yield()) {
            if (!seen || !SWAP(state, seen, seen + 1)) continue;
            int64_t *offer = (int64_t *)seen, number = __sync_add_and_fetch(offer + 6, 1);
            ((int (*)(void *, int64_t))offer[3])(offer, number);
            __sync_fetch_and_or(&helpers, 1 << number);
            assert(SWAP(state, seen + 1, 0));
        }
        return 0;
    }
    static int work(int64_t *offer, int64_t number) {
        assert(offer == job);
        __sync_fetch_and_or(&helpers, 1 << number);
        for (int i = 0; LOAD(pool.workers[i].words) != (int64_t)job + 1; i++) assert(i < 1);
        return 0;
    }
    int main(void) {
        const void *inputs[] = {x};
        void *outputs[] = {y};
        assert(sizeof pool.words == 8 * 68 && sizeof pool.workers[0].words == 128 && fread(x, sizeof x, 1, stdin));
        model_reset(arena), litejit_pool_start(&pool, 3, serve);
        while (LOAD(&helpers) != 6) assert(!model_run(arena, inputs, outputs, &pool));
        litejit_pool_stop(&pool), fwrite(y, sizeof y, 1, stdout);

        helpers = 0, job[3] = (int64_t)work, model_pool_start(&pool, 3);
        for (int i = 0; i < pool.words[0]; i++) {
            int64_t *worker = (int64_t *)pool.words[4 + i];
            int64_t state = __atomic_exchange_n(worker, (int64_t)job, __ATOMIC_ACQ_REL);
            if (state == 2) ((int (*)(int64_t))pool.words[2])(worker[1]);
            while ((LOAD(worker) & ~1) == (int64_t)job) sched_yield();
        }
        litejit_pool_stop(&pool);
        return helpers != 6;
    }
    """
    [x] = harness.random_inputs(graph)
    done = subprocess.run(build(source, "model.o"), input=x.tobytes(), capture_output=True, check=True, timeout=60)
    assert done.stdout == Reference(Module((graph,)))(x)[0].tobytes()


@needs_compiler
def test_the_header_describes_tensors_and_keeps_their_names_as_text():
    name = 'a"; int evil; /* ??/ \\ */\n#error %s é\t\\'
    litejit.export(convolution(0, 5, name), "model")
    source = """
    #define LITEJIT_NO_THREADS
    #include <stdio.h>
    #include "model.h"
    int main(void) {
        litejit_tensor x = model_inputs[0];
        printf("%d %d %d %d %a %d %s", x.type == LITEJIT_INT8, x.rank, (int)x.shape[3], (int)x.size, x.scale,
               (int)x.zero_point, x.name);
    }
    """
    printed = subprocess.run(build(source), capture_output=True, check=True).stdout.decode()
    assert printed == f"1 4 16 400 0x1.99999ap-5 -3 {name}"


@needs_compiler
@pytest.mark.parametrize("rows", [1, 3])
def test_outputs_that_no_kernel_writes(rows):
    builder = Builder()
    x, unused = builder.input((1, 37)), builder.input((1, 2), np.int8)
    y = builder.apply(ops.Add(), x, x)
    graph = builder.graph([y, x, builder.constant(np.float32([[1, 2, 3]])), y, unused])
    litejit.export(graph, "model", shapes=[(rows, 37), (rows, 2)])
    inputs = np.arange(rows * 37, dtype=np.float32).reshape(rows, 37), np.full((rows, 2), 7, np.int8)
    assert run_loop([inputs]) == b"".join(array.tobytes() for array in litejit.load(graph).run(inputs))


@needs_compiler
def test_a_batch_runs_row_by_row():
    graph = convolution(0, 12)
    litejit.export(graph, "model", shapes=[(3, 12, 12, 16)])
    x = np.random.default_rng(0).integers(-128, 128, (3, 12, 12, 16), np.int8)
    assert run_loop([[x]]) == Reference(Module((graph,)))(x)[0].tobytes()


@needs_compiler
def test_state_lives_in_the_arena():
    case = next(case for name, case in CASES.items() if name.startswith("lstm/float32"))
    litejit.export(case.model, "model")
    expected = np.stack([outputs[0] for outputs in oracle.run_calls(case.model, [case.inputs] * 3)])
    assert_matches([np.frombuffer(run_loop([case.inputs] * 3), np.float32)], [expected.ravel()])


@pytest.mark.parametrize(
    "arm", [pytest.param(None, marks=needs_compiler), pytest.param("neon-dotprod", marks=needs_emulator)]
)
def test_a_loop_runs_on_two_threads(arm):
    module = recurrent(4, 512)
    (last, sequence), target = module.main.outputs, "aarch64-linux-gnu" if arm else None
    module = replace(module, graphs=(replace(module.main, outputs=(sequence,)), *module.graphs[1:]))
    assert litejit.export(module, "model", target=target, isa=arm, threads=2).threads == 2
    [x] = harness.random_inputs(module)
    x.tofile("input")
    subprocess.run([*build(DOCS_CALLER, "model.o", arm=arm), "input", "output"], check=True, timeout=60)
    assert_matches([np.fromfile("output", last.dtype).reshape(x.shape)], Reference(module)(x))


@needs_compiler
def test_branches_and_variables_in_a_loop_and_its_limit():
    f = Flow()

    def body(f, i, n):
        f.assign(
            "sum",
            f.branch(f.less(i, np.int32(3)), lambda f, *a: [f.add(*a)], lambda f, _, b: [b], i, f.read("sum", i))[0],
        )
        return f.add(i, 1), n

    turns = f.loop(lambda f, i, n: f.less(i, n), body, np.int32(0), f.input((), np.int32))[0]
    litejit.export(f.module([turns, f.read("sum", turns)]), "model")
    assert run_loop([[np.int32(n)] for n in (5, 0, 2)]) == np.int32([5, 3, 0, 3, 2, 4]).tobytes()
    with pytest.raises(subprocess.CalledProcessError, match="status 3"):
        run_loop([[np.int32(MAX_ITERATIONS + 1)]])


@needs_compiler
def test_a_bad_index_is_reported():
    builder = Builder()
    litejit.export(
        builder.graph(builder.apply(ops.Gather(), np.float32([1, 2]), builder.input((1,), np.int32))), "model"
    )
    assert run_loop([[np.int32([1])]]) == np.float32(2).tobytes()
    with pytest.raises(subprocess.CalledProcessError, match="status 3"):
        run_loop([[np.int32([2])]])


@pytest.mark.parametrize(
    ("target", "start"),
    [
        ("aarch64-linux-gnu", b"\x7fELF"),
        ("aarch64-linux-android", b"\x7fELF"),
        ("x86_64-linux-gnu", b"\x7fELF"),
        ("arm64-apple-macos", b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"),
        ("arm64-apple-ios-simulator", b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"),
        ("x86_64-apple-ios-simulator", b"\xcf\xfa\xed\xfe\x07\x00\x00\x01"),
        ("x86_64-linux-android", b"\x7fELF\x02"),
        ("arm64-apple-ios", b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"),
    ],
)
def test_each_target_needs_nothing_and_offers_three_functions(target, start):
    code = litejit.export(convolution(0, 6), "net", target=target).object.read_bytes()
    assert code.startswith(start)
    writable = {b".data", b".bss", b"__data", b"__bss", b"__common"}
    assert not writable & {section.name() for section in ObjectFileRef.from_data(code).sections()}
    nm = shutil.which("llvm-nm-19") or shutil.which("llvm-nm") or pytest.skip("listing symbols needs llvm-nm")
    listing = subprocess.run([nm, "--extern-only", "net.o"], capture_output=True, text=True, check=True).stdout
    assert re.findall(r"(\w) _?(\w+)$", listing, re.MULTILINE) == [("T", f"net_{f}") for f in ("reset", "run", "serve")]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("mobilenet_v1_0.25", "mobilenet_v1_0_25"),
        ("3d-net", "model_3d_net"),
        ("é", "model"),
        ("litejit", "model_litejit"),
    ],
)
def test_file_names_become_identifiers(text, name):
    assert identifier(text) == name


OTHER_ISA = "avx2" if architecture(host_triple()) == "aarch64" else "neon"
REFUSALS = {
    "unknown target": (["--target", "riscv64-linux-gnu"], "the targets are aarch64-linux-gnu"),
    "unknown ISA": (["--isa", "sse"], "unknown instruction set"),
    "ISA of another architecture": (["--isa", OTHER_ISA], "is not an instruction set of"),
    "no half precision": (["--target", "aarch64-linux-gnu", "--precision", "half"], "no 16-bit float"),
    "every core": (["--threads", "-1"], "positive integer"),
    "name that is no identifier": (["--name", "a b"], "C identifier"),
    "too many shapes": (["--shapes", "1,2:3"], "has 1 inputs, but 2"),
    "empty batch": (["--shapes", "0,6,6,16"], "must be positive"),
    "unknown signature": (["--signature", "other"], "no signature 'other'"),
    "folder": (["-o", "."], "is a folder"),
    "folder yet to be made": (["-o", "absent/"], "is a folder"),
    "missing folder": (["-o", "absent/model"], "absent"),
}


@pytest.mark.parametrize(("options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals_name_their_cause_and_write_nothing(options, message):
    Path("model.tflite").write_bytes(write(convolution(0, 6)))
    result = CliRunner().invoke(main, ["export", "model.tflite", *options])
    assert (result.exit_code, [path.name for path in Path().iterdir()]) == (1, ["model.tflite"])
    assert message in result.output


def test_unclaimed_nodes_are_listed():
    builder = Builder()
    x = builder.input((4,), object)
    graph = builder.graph([builder.apply(op, x, x, dtype=bool) for op in (ops.Equal(), ops.NotEqual())])
    with pytest.raises(ValueError, match=r"only Python can run:\n  node 0 \(EQUAL\): .*\n  node 1 \(NOT_EQUAL\): "):
        litejit.export(graph, "model")
