"""Time a model's export, linked as a shared library, beside the JIT, on one thread. It needs a C compiler to link."""

import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
from harness import arguments, measure, report

import litejit


def exported_call(content: bytes, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> measure.Call:
    with tempfile.TemporaryDirectory() as folder:
        exported = litejit.export(content, Path(folder, "model"))
        subprocess.run(["cc", "-shared", exported.object, "-o", Path(folder, "model.so")], check=True)
        library = ctypes.CDLL(str(Path(folder, "model.so")))
    arena = ctypes.create_string_buffer(exported.arena_size)
    tables = [(ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays)) for arrays in (inputs, outputs)]
    library.model_reset(arena)
    return partial(library.model_run, arena, *tables, None)


@click.command(help=__doc__)
@click.argument("models", type=arguments.Model(), nargs=-1)
@arguments.quick
def main(models, quick):
    report.header("model", "JIT", "export", "JIT / export")
    for name in models or ["mobilenet_v2_qs8"]:
        content = arguments.content(name)
        inputs, model = measure.random_inputs(content), litejit.load(content)
        expected = model.run(inputs)
        outputs = [np.zeros_like(array) for array in expected]
        calls = {"JIT": partial(model.run, inputs), "export": exported_call(content, inputs, outputs)}
        calls["export"]()
        np.testing.assert_equal(outputs, expected)
        jit, export = measure.time_calls(calls, measure.Setup(quick=quick).pace).values()
        report.row(report.text(arguments.title(name)), *map(report.duration, (jit, export)), report.times(jit / export))


if __name__ == "__main__":
    main()
