"""Damaged files give a result, a ValueError or a RuntimeError. tools/fuzz.py searches longer in the same way."""

import itertools
import random
from dataclasses import replace

import pytest

from litejit import ops
from litejit.format import read, write
from tests.format import mutations, seeds
from tests.format.exercise import Outcome, exercise


@pytest.mark.parametrize("shard", range(2))
@pytest.mark.parametrize(
    ("mutate", "count", "least"),
    [(mutations.mutate_bytes, 100, 10), (mutations.mutate_structure, 100, 10), (mutations.mutate_soundly, 40, 15)],
)
def test_mutated_models_run_or_are_refused(mutate, count, least, shard):
    rng, files = random.Random(shard), list(seeds.models().values())
    outcomes = [exercise(mutate(rng.choice(files), rng)) for _ in range(count)]
    assert least <= outcomes.count(Outcome.COMPILED) < count  # the mutations reach both the checks and the kernels


def test_every_operator_is_in_a_seed():
    """But for DENSIFY, which the writer leaves out. Sparse tensors have seeds of their own."""
    graphs = (graph for file in seeds.models().values() for graph in read(file).graphs)
    assert ops.OPERATORS.keys() - {node.op.name for graph in graphs for node in graph.nodes} == {"DENSIFY"}


def test_a_node_may_have_lost_its_outputs():
    for file in seeds.one_node_models().values():
        graph = read(file).main
        nodes = tuple(replace(node, outputs=()) for node in graph.nodes)
        assert exercise(write(replace(graph, nodes=nodes, outputs=graph.inputs))) <= Outcome.INVALID


def test_every_integer_option_may_be_zero_or_negative():
    graphs = {
        node.op.name: graph
        for graph in (read(file).main for file in seeds.models().values())
        for node in graph.nodes[-1:]
    }
    ran = []
    for graph in graphs.values():
        *before, node = graph.nodes
        for name, value in itertools.product(
            (name for name, old in vars(node.op).items() if type(old) is int), (0, -1)
        ):
            changed = replace(node, op=replace(node.op, **{name: value}))
            ran.append(exercise(write(replace(graph, nodes=(*before, changed)))) > Outcome.INVALID)
    assert 0 < sum(ran) < len(ran)


@pytest.mark.parametrize(
    "name",
    ["upsampling", "block_qs8", "block_fp16", "branches", "loop", "variable", "described", "weights_int4"],
)
def test_the_seeds_are_sound(name):
    assert exercise(seeds.models()[name]) == Outcome.COMPILED
