"""StableHLO's operators: those that call other graphs, their rewriting, and what they refuse."""

from dataclasses import replace

import numpy as np
import pytest

import litejit
from litejit import format
from litejit.graph import Module
from litejit.ops.stablehlo import elementwise
from litejit.ops.stablehlo.indexing import Gather
from litejit.passes.specialize import specialize
from litejit.passes.stablehlo import lower_stablehlo
from tests import oracle
from tests.cases import CASES
from tests.cases.case import assert_matches
from tests.cases.stablehlo import modules
from tests.reference import Reference


@pytest.mark.parametrize("name", modules())
def test_module_matches_oracle(name):
    model, inputs = modules()[name]
    assert_matches(Reference(format.read(model))(*inputs), oracle.run(model, *inputs))


def _module(name):
    return CASES[name].module if name in CASES else format.read(modules()[name][0])


@pytest.mark.parametrize(
    ("name", "operators"),
    {
        "stablehlo_add/float32/plain": ["ADD"],
        "stablehlo_add/int8/plain": ["STABLEHLO_ADD"],
        "stablehlo_and/bool/plain": ["LOGICAL_AND"],
        "stablehlo_pad/float32/edges": ["PADV2"],
        "stablehlo_pad/float32/crops": ["STABLEHLO_PAD"],
        "windows/float32/maximum, pool": ["MAX_POOL_2D"],
        "windows/float32/maximum, padded pool": ["PADV2", "MAX_POOL_2D"],
        "windows/float32/maximum from 1, pool": ["STABLEHLO_REDUCE_WINDOW"],
        "case/float32/3 of 5": ["EQUAL", "IF"],
    }.items(),
)
def test_tflite_operators_take_over_where_they_are_the_same(name, operators):
    assert [node.op.name for node in specialize(_module(name)).nodes] == operators
    model, inputs = (CASES[name].model, CASES[name].inputs) if name in CASES else modules()[name]
    assert_matches([litejit.load(model)(*inputs)], oracle.run(model, *inputs))


def test_a_module_without_stablehlo_is_left_alone():
    module = CASES["mfcc/float32/speech"].module
    assert lower_stablehlo(module) is module


def _apply(op, *arrays):
    builder = format.Builder()
    graph = builder.graph(builder.apply(op, *(builder.input(x.shape, x.dtype) for x in arrays)))
    return Reference(Module((graph,)))(*arrays)[0].tolist()


def test_a_shift_past_the_width_gives_zero():
    assert _apply(elementwise.ShiftLeft(), np.int32([3] * 4), np.int32([31, 32, 33, -1])) == [-(2**31), 0, 0, 0]


def test_indices_may_lack_the_axis_of_their_coordinates():
    indices = np.int64([[2, -(2**63)], [2**63 - 1, 1]])
    assert _apply(Gather((), (0,), (0,), 2, (1,)), np.int32([5, 6, 7]), indices) == [[7, 5], [7, 6]]


GATHER, SCATTER = "stablehlo_gather/float32/rows", "scatter/float32/add, rows"
PAD, WINDOW = "stablehlo_pad/int8/between", "windows/int32/sum from 3, pool"
REFUSED = [
    (GATHER, {"slice_sizes": (1, 6, 6)}, "do not fit"),
    (GATHER, {"slice_sizes": (2, 5, 6)}, "collapsed axis must have size 1"),
    (GATHER, {"start_index_map": (3,)}, "distinct axes of a tensor of rank 3"),
    (GATHER, {"offset_dims": (2, 1)}, "in order"),
    (GATHER, {"index_vector_dim": 3}, "index_vector_dim"),
    (SCATTER, {"update_window_dims": (0, 1)}, "must have shape"),
    (SCATTER, {"update_computation_subgraph_index": 2}, "no graph 2"),
    (SCATTER, {"update_computation_subgraph_index": 0}, "graph 0 must be one addition"),
    (PAD, {"interior_padding": (0, -1, 0)}, "not positive"),
    (PAD, {"edge_padding_low": (0, 0)}, "edge_padding_low has 2 values, not 3"),
    (PAD, {"interior_padding": (2**62, 0, 0)}, "the limit for a tensor"),
    (WINDOW, {"window_strides": (1, 0, 1, 1)}, "must be positive"),
    (WINDOW, {"window_strides": (2**40,) * 4, "padding": (2**20,) * 8}, "its padded input is"),
    ("case/float32/0 of 2", {"branch_subgraph_indices": (1,) * 21}, "1 to 20 branches"),
    ("case/float32/0 of 2", {"branch_subgraph_indices": (1, 7)}, "no graph 7"),
    ("mfcc/float32/speech", {"dct_coefficient_count": 41}, "from 1 to 40"),
    ("mfcc/float32/speech", {"filterbank_channel_count": 2**30}, "its filter bank"),
    ("spectrogram/float32/squared", {"window_size": 2**40}, "the limit for a tensor"),
    ("hadamard/float32/blocks", {"hadamard_size": 6}, "power of 2"),
]


@pytest.mark.parametrize(("name", "options", "message"), REFUSED)
def test_bad_options_are_refused(name, options, message):
    main, *others = _module(name).graphs
    (node,) = main.nodes
    main = replace(main, nodes=(replace(node, op=replace(node.op, **options)),))
    with pytest.raises(ValueError, match=message):
        specialize(Module((main, *others)))
