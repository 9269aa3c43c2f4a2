"""How steps are dealt to threads."""

from unittest import mock

import pytest

from litejit import ops
from litejit.codegen.isa import x86
from litejit.delegate.cpu import bands, compiler, schedule
from litejit.delegate.cpu.chains import Chain, Grid
from litejit.delegate.cpu.kernels.matmul import narrowing
from tests.delegate import harness
from tests.delegate.networks import Network

SLICED = {
    "whole vectors": lambda dtype: Network((1, 5, 7, 16), dtype).conv(320).depthwise(),
    "the last vector overlaps": lambda dtype: Network((2, 5, 6, 8), dtype).conv(203).depthwise((5, 5), stride=(2, 2)),
}


def plan(graph, threads):
    return compiler.plan(harness.specialize(graph), x86.AVX512_VNNI, threads, "float32")


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("network", SLICED.values(), ids=SLICED)
def test_a_slice_of_channels_goes_through_a_chain(network, dtype, isa, monkeypatch):
    graph, formed = network(dtype).graph(), []
    inputs = harness.random_inputs(graph)
    (alone,) = harness.run(graph, isa, inputs)

    def one_chain(blocks, context):
        formed.append(Chain(blocks[0].steps, Grid(2, blocks[0].steps[-1].columns * 2 // 3)))
        return {blocks[0]: formed}, 0

    monkeypatch.setattr(schedule, "form_chains", one_chain)
    monkeypatch.setattr(bands, "BAND_SHARE", 0)
    assert harness.run(graph, isa, inputs, threads=5)[0].tobytes() == alone.tobytes()
    expanding, depthwise = formed[0].steps[-2:]
    assert len(expanding.columns_writing(depthwise.channels_read(range(1)))) < expanding.columns


def test_many_threads_get_narrower_blocks_of_a_layer_with_few_rows():
    graph = Network((1, 14, 14, 384), "int8").conv(64).graph()
    few, many = (plan(graph, threads)[0][-1] for threads in (2, 16))
    assert few.columns < many.columns


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_narrower_blocks_give_the_same_bits(dtype, isa):
    graph = Network((1, 3, 7, 96), dtype).conv(88).graph()
    inputs = harness.random_inputs(graph)
    assert len({harness.run(graph, isa, inputs, threads)[0].tobytes() for threads in (1, 16)}) == 1


def test_many_threads_cut_a_pointwise_layer_inside_its_rows():
    with mock.patch.object(schedule, "Tasks", wraps=schedule.Tasks) as tasks:
        plan(Network((1, 7, 7, 960), "int8").conv(160).graph(), 16)
    chain = tasks.call_args.args[0]
    assert chain.steps[-1].units[chain.grid.unit] % 7


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_cut_inside_rows_gives_the_same_bits(dtype, isa, monkeypatch):
    net = Network((2, 5, 7, 40), dtype)
    x = net.x
    graph = net.depthwise().conv(40).apply(ops.Add(), x).graph()
    inputs = harness.random_inputs(graph)
    (alone,) = harness.run(graph, isa, inputs)

    def one_chain(blocks, context):
        assert blocks[0].steps[-1].rows % 35 == 0
        return {blocks[0]: [Chain(blocks[0].steps, Grid(3, 1, unit=1))]}, 0

    monkeypatch.setattr(schedule, "form_chains", one_chain)
    monkeypatch.setattr(bands, "BAND_SHARE", 0)
    monkeypatch.setattr(narrowing, "LEAST_CUT", 0)
    assert harness.run(graph, isa, inputs, threads=5)[0].tobytes() == alone.tobytes()


def test_each_thread_repeats_small_steps_to_save_a_phase():
    net = Network((1, 14, 14, 96), "int8").conv(240).depthwise((5, 5))
    x = net.x
    net.x = net.builder.apply(ops.Mean(keep_dims=True), x, net.builder.constant([1, 2]))
    with mock.patch.object(schedule, "Tasks", wraps=schedule.Tasks) as tasks:
        plan(net.conv(16).conv(240).apply(ops.Mul(), x).conv(96).graph(), 2)
    last = tasks.call_args.args[0]
    assert last.tasks == 2
    assert sum(step.rows == 1 for step in last.steps) >= 2
