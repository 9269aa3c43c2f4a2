"""Every kernel runs against guard pages, with noise in its arena and with indices that are out of range."""

import importlib
import inspect
import pkgutil
from unittest import mock

import pytest

from litejit.codegen.isa import runnable
from litejit.delegate import cpu
from litejit.delegate.cpu import compiler
from litejit.delegate.cpu.kernels.matmul.guarded import GuardedRows
from litejit.delegate.cpu.kernels.matmul.inner_product import RowsWithHeaders
from litejit.delegate.cpu.objects import Compilation
from litejit.delegate.cpu.steps import Kernel
from litejit.format import read
from litejit.passes.bounds import bound_sizes
from tests.cases.kernels import short_rows
from tests.delegate import harness
from tests.format import seeds
from tests.format.exercise import Outcome, exercise

# Which method a layer gets depends on the instruction set. What the best one leaves out, AVX2 must reach.
AVX2 = [isa for isa in runnable() if isa.name == "avx2"]


def descendants(cls):
    children = (child for child in cls.__subclasses__() if child.__module__.startswith("litejit."))
    return {found for child in children for found in (child, *descendants(child))}


def every_kernel():
    for module in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
        importlib.import_module(module.name)
    concrete = (cls for cls in descendants(Kernel) if not inspect.isabstract(cls))
    return {cls for cls in concrete if "raise NotImplementedError" not in inspect.getsource(cls)}


def classes(kernels):
    """With those of the kernels that they wrap."""
    inner = [field for kernel in kernels for field in vars(kernel).values() if isinstance(field, Kernel)]
    return set(map(type, kernels)) | (classes(inner) if inner else set())


def planned(content, isa):
    graph = bound_sizes(harness.specialize(read(content)), compiler.refusal)
    parts = [part for part in compiler.split(graph) if not compiler.refusal(part.nodes[0])]
    return classes([kernel for part in parts for kernel in compiler.plan(part, isa, 1, "float32")[1].kernels])


@pytest.mark.skipif(not AVX2, reason="the seeds' sizes are chosen for x86")
def test_every_kernel_is_reached_by_a_seed_and_stays_inside_its_buffers():
    """If this names a kernel, add a model that needs it to tests/cases/kernels.py."""
    missing = every_kernel()
    missing -= set() if AVX2[0].spare_adders else {RowsWithHeaders}  # see test_strassen.py
    missing -= set() if runnable()[-1].name == "avx512-vnni" and AVX2[0].spare_adders else {GuardedRows}
    trials = [(isa, False, *seed) for isa in (runnable()[-1], *AVX2) for seed in seeds.models().items()]
    for isa, general, name, content in [(AVX2[0], True, "short rows", short_rows()), *trials]:
        # Buckets and general kernels are not in a first plan.
        if missing and (general or name.startswith("open_length") or planned(content, isa) & missing):
            with mock.patch.object(Compilation, "finish", autospec=True, side_effect=Compilation.finish) as compiling:
                if exercise(content, general, isa=isa.name, threads=1) == Outcome.COMPILED:
                    missing -= classes([kernel for call in compiling.call_args_list for kernel in call.args[1]])
    assert not sorted(cls.__name__ for cls in missing)
