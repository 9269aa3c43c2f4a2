"""Kernels that one model leaves in the disk cache for another, and kernels that several threads compile."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import format, ops
from litejit.codegen.dsl import Function, i32
from litejit.codegen.dsl.machine import Library, Machine
from litejit.delegate.cpu import objects
from litejit.graph.lru import Lru
from litejit.runtime import cache
from tests.delegate.targets import BEST

UNARY = ops.Neg, ops.Abs, ops.Floor, ops.Ceil, ops.Square, ops.Relu, ops.Relu6, ops.Sign
X = np.linspace(-9, 9, 24, dtype=np.float32)


def model_of(*operators):
    """It has a kernel for each."""
    builder = format.Builder()
    x = builder.input(X.shape)
    return format.write(builder.graph([builder.apply(operator(), x) for operator in operators]))


@pytest.fixture
def load_afresh(compiles, monkeypatch):
    """Loads and checks a model as a new process would. Gives the names of the functions that LLVM was given."""
    names, module = [], Machine._module

    def counted(machine, functions, private):
        names.extend(function.name for function in functions)
        return module(machine, functions, private)

    def load(*operators, **options):
        names.clear()
        monkeypatch.setattr(objects, "_compiled", Lru(100))
        content = model_of(*operators)
        assert_array_equal(litejit.load(content, **options)(X), litejit.load(content, reference=True)(X))
        return names.copy()

    monkeypatch.setattr(Machine, "_module", counted)
    return load


def test_a_model_compiles_only_the_kernels_that_no_other_left(load_afresh):
    assert len(load_afresh(*UNARY[:4])) > 4  # with the driver
    assert load_afresh(*UNARY[1:3]) == []
    assert len(load_afresh(*UNARY[2:])) == 4
    assert load_afresh(*UNARY) == []
    assert len(load_afresh(*UNARY[:2], isa="portable")) > 2 or BEST.name == "portable"


def test_cache_false_neither_leaves_kernels_nor_takes_them(load_afresh):
    everything = load_afresh(*UNARY[:4], cache=False)
    assert not cache.entries()
    load_afresh(*UNARY[:5])
    assert load_afresh(*UNARY[:4], cache=False) == everything


def test_a_damaged_object_is_compiled_again(load_afresh):
    symbols = load_afresh(*UNARY[:4])[-4:]
    for path in cache.entries():
        if b"ELF" in (content := path.read_bytes()) or b"__text" in content:
            path.write_bytes(content[:-1])
    assert load_afresh(*UNARY[:3])[-3:] == symbols[:3]


def test_a_model_borrows_only_a_few_objects(load_afresh, monkeypatch):
    monkeypatch.setattr(objects, "LEAST_STORED", 1)
    for operator in UNARY[:5]:
        load_afresh(operator, operator)
    assert len(load_afresh(*UNARY[:5])) == 5 - objects.MOST_BORROWED


def returning(number):
    k = Function(f"returns_{number}")
    k.leave(number)
    return k


@pytest.mark.parametrize("can_start", [True, False], ids=["threads", "no thread can be started"])
def test_groups_are_compiled_at_once_to_the_same_objects(can_start, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    if not can_start:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    machine, groups = BEST.machine(), [[returning(3 * group + place) for place in range(3)] for group in range(4)]
    codes = machine.objects(groups)
    assert codes == [machine.object(group) for group in groups]
    assert Library(codes[2]).address("returns_7")
    assert not any(thread.name == "litejit-compile" for thread in threading.enumerate())


def test_an_error_in_another_thread_reaches_the_caller():
    broken = Function("broken")
    broken.call("undeclared", broken.constant(i32, 0))
    with pytest.raises(RuntimeError, match="undeclared"):
        BEST.machine().objects([[returning(0)], [broken]])


def test_a_model_compiled_on_two_threads_is_whole(load_afresh, monkeypatch):
    monkeypatch.setattr(objects, "KERNELS_PER_THREAD", 2)
    assert sorted(load_afresh(*UNARY, threads=2, cache=False)) == sorted(load_afresh(*UNARY, cache=False))
