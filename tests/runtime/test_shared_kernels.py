"""Kernels that one model leaves in the disk cache for another."""

import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import litejit
from litejit import format, ops
from litejit.codegen.dsl.machine import Machine
from litejit.delegate.cpu import objects, stored_objects
from litejit.graph.lru import Lru
from litejit.runtime import cache
from tests.delegate.networks import Network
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
    monkeypatch.setattr(stored_objects, "LEAST_STORED", 1)
    monkeypatch.setattr(stored_objects, "MOST_BORROWED", 3)
    for operator in UNARY[:5]:
        load_afresh(operator, operator)
    assert len(load_afresh(*UNARY[:5])) == 2


def test_the_collector_is_left_as_it_was_found():
    before = gc.get_threshold()
    litejit.load(model_of(ops.Neg), cache=False)(X)
    with pytest.raises(ValueError, match="bytes"):
        litejit.load(model_of(ops.Neg)[:40])
    assert gc.get_threshold() == before


def layers():
    """Each has a kernel of its own."""
    net = Network((1, 2, 2, 3), "float32")
    for channels in range(4, 9):
        net.conv(channels)
    return format.write(net.graph()), np.ones((1, 2, 2, 3), np.float32)


def refuse(*_):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize(("cores", "start", "helped"), [(2, None, 4), (1, None, 0), (2, refuse, 0)])
def test_a_second_core_compiles_the_first_layers(cores, start, helped, monkeypatch):
    threads, compile_object = [], Machine.object

    def watched(machine, functions):
        threads.extend(threading.current_thread() for function in functions if function.name.startswith("gemm"))
        return compile_object(machine, functions)

    monkeypatch.setattr(Machine, "object", watched)
    monkeypatch.setattr(objects, "_compiled", Lru(100))
    monkeypatch.setattr(objects.pool, "available_threads", lambda: cores)
    monkeypatch.setattr(threading.Thread, "start", start or threading.Thread.start)
    content, x = layers()
    assert_allclose(litejit.load(content, cache=False)(x), litejit.load(content, reference=True)(x), atol=1e-5)
    others = [thread for thread in threads if thread is not threading.current_thread()]
    assert (len(threads), len(others)) == (5, helped)
    assert not any(thread.is_alive() for thread in others)
