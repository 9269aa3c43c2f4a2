"""IF and WHILE inside the native call. The reference, which they are compared with, runs their graphs from Python."""

import random
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.delegate.cpu import compiler, executable
from litejit.format import write
from litejit.graph import Module, Quantization
from litejit.ops import control
from litejit.passes import specialize
from tests import oracle
from tests.cases.case import assert_matches
from tests.cases.loops import recurrent
from tests.delegate import harness
from tests.delegate.targets import BEST
from tests.reference import Reference
from tools.harness.flows import Flow

SHAPE = (4, 160)  # two rows of a copy's grid for each of two threads


def steps_of(module):
    (part,) = compiler.split(harness.specialize(module))
    return compiler.plan(part, BEST, 1, "float32")[0]


def random_graph(rng, f, values, counters, depth):
    """Gives as many values as it takes. Any may be new, an input, a constant or the same as another."""
    known = list(values)
    for _ in range(rng.randint(1, 4)):
        a, b, i = rng.choice(known), rng.choice(known), rng.choice(counters)
        kind = rng.choice(["add", "reverse", "view", "update", "item", "state", *["loop", "branch"] * 2 * (depth > 0)])
        some = [rng.choice(known) for _ in range(rng.randint(1, 3))]
        if kind == "add":
            known.append(f.add(a, b))
        elif kind == "reverse":
            known.append(f.apply(ops.ReverseV2(), a, np.int32([0])))
        elif kind == "view":
            known.append(f.apply(ops.Reshape(), a, np.int32(SHAPE)))
        elif kind in ("update", "item"):
            row = f.add(f.apply(ops.Slice(), b, f.indices(i, 0), np.int32([1, -1]), shape=(1, SHAPE[1])), 1)
            known.append(
                f.set_item(a, i, row) if kind == "item" else f.apply(ops.DynamicUpdateSlice(), a, row, f.indices(i, 0))
            )
        elif kind == "state":
            known.append(f.read("v", a))
            f.assign("v", f.add(a, known[-1]))
        elif kind == "loop":
            known += f.repeat(rng.randint(0, 3), lambda f, i, *xs: random_graph(rng, f, xs, [i], depth - 1), *some)
        else:
            side = lambda f, i, *xs: random_graph(rng, f, xs, [i], depth - 1)  # noqa: E731
            known += f.branch(f.less(i, np.int32(rng.randint(1, 2))), side, side, i, *some)
    known = [*known, *known[len(values) :], f.constant(np.full(SHAPE, 7, np.int32))]
    return [x if rng.random() < 0.2 else rng.choice(known) for x in values]


def random_module(seed):
    rng, f = random.Random(seed), Flow()
    i, values = f.input((), np.int32), [f.input(SHAPE, np.int32) for _ in range(3)]
    inner = f.repeat(3, lambda f, i, *xs: random_graph(rng, f, xs, [i], 2), *map(f.add, values, values))
    return f.module([*inner[:2], *random_graph(rng, f, inner, [i], 1)])


@pytest.mark.parametrize("seed", range(30))
def test_random_programs(seed):
    module = random_module(seed)
    reference, state = Reference(module), {}
    for call in range(2):
        inputs = [np.array(call + seed % 3, np.int32), *harness.random_inputs(module, call)[1:]]
        expected = reference(*inputs)
        assert_matches(harness.run(module, BEST, inputs, 1 + seed % 2, state=state), expected)


def test_a_recurrent_layer_agrees_with_tflite(isa):
    module = recurrent()
    inputs = harness.random_inputs(module)
    harness.check(module, isa, inputs, oracle.run(write(module), *inputs))


def test_threads_change_no_bit():
    module = recurrent(5, 200)
    one, *others = (harness.run(module, BEST, harness.random_inputs(module), threads)[1] for threads in (1, 2, 5))
    assert all(y.tobytes() == one.tobytes() for y in others)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_bytes_keep_their_values_in_and_out_of_the_arena(dtype, isa):
    f = Flow()
    x, y = (f.input((3, 37), dtype, Quantization.of(0.1, 3)) for _ in range(2))

    def body(f, i, a, b, same):
        chosen = f.branch(f.less(i, np.int32(1)), lambda f, a, b: [a], lambda f, a, b: [f.add(a, b)], a, same)[0]
        return b, f.set_item(chosen, i, f.apply(ops.Gather(), b, np.int32([2]))), same

    harness.check(f.module(f.repeat(3, body, x, y, x)), isa)


def test_a_turn_copies_neither_the_sequence_nor_an_invariant():
    module = recurrent(50, 4)
    (part,) = compiler.split(harness.specialize(module))
    steps = compiler.plan(part, BEST, 1, "float32")[1].steps
    copied = [step.copies[0].size for step, block in steps.items() if block.loops and step.copies]
    assert max(copied) <= 4


def layers_in_loops(module):
    (part,) = compiler.split(harness.specialize(module))
    return sum(step.macs > 0 for step, block in compiler.plan(part, BEST, 1, "float32")[1].steps.items() if block.loops)


@pytest.mark.parametrize(("turns", "inside"), [(6, 1), (4, 2)])
def test_the_product_with_the_input_leaves_a_loop_that_takes_every_item(turns, inside):
    module = recurrent(6, 16, turns)
    assert layers_in_loops(module) == inside
    harness.check(module, BEST)


def test_an_update_is_in_place_unless_the_old_value_is_needed():
    def copies(needed):
        f = Flow()
        x = f.add(f.input((5, 3)), 1)
        y = f.apply(ops.DynamicUpdateSlice(), x, f.input((1, 3)), f.input((2,), np.int32))
        harness.check(module := f.module(f.add(y, x if needed else y)), BEST)
        return sum(step.copies is not None for step in steps_of(module))

    assert (copies(needed=False), copies(needed=True)) == (0, 1)


def test_a_constant_argument_is_a_constant_inside():
    f = Flow()

    def body(f, i, x, shape):
        return f.add(f.apply(ops.Reshape(), x, shape, shape=x.shape), 1), shape

    harness.check(f.module(f.repeat(2, body, f.input((2, 3)), np.int32([2, 3]))), BEST)


def test_a_constant_argument_may_be_one_that_the_branch_is_not_taken_for():
    f = Flow()
    take, skip = lambda f, i: [f.apply(ops.Gather(), np.int32([4, 5]), i)], lambda f, i: [i]
    model = litejit.load(f.module(f.branch(f.input((), bool), take, skip, np.int32(9))), strict=True)
    assert model(np.array(False)) == 9
    with pytest.raises(RuntimeError, match=r"^node 0 \(IF\): node 0 \(GATHER\): an index is out of range"):
        model(np.array(True))


def test_reshaping_to_a_scalar_is_compiled():
    f, none = Flow(), np.int32([])

    def body(f, i, x):
        scalar = f.apply(ops.BroadcastTo(), f.apply(ops.Reshape(), x, none), none)
        return [f.add(x, f.apply(ops.Fill(), none, scalar, dtype=x.dtype))]

    harness.check(f.module(f.repeat(3, body, f.input((1,)))), BEST)


def counting():
    f = Flow()
    return f.module(
        f.loop(lambda f, i, n: f.less(i, n), lambda f, i, n: [f.add(i, 1), n], np.int32([0]), f.input((1,), np.int32))[
            0
        ]
    )


@pytest.mark.parametrize("reference", [False, True])
def test_the_limit_on_turns(reference, monkeypatch):
    monkeypatch.setattr(control, "MAX_ITERATIONS", 50)
    model = litejit.load(counting(), cache=False, reference=reference)
    with pytest.raises(RuntimeError, match=r"^node 0 \(WHILE\): the loop passed the limit of 50 iterations"):
        model(np.int32([51]))
    assert [model(np.int32([n])) for n in (50, 0)] == [50, 0]


def test_a_loop_goes_on_from_each_pause(monkeypatch):
    monkeypatch.setattr(executable, "_CYCLES_PER_CALL", 500)
    limits = np.int32([40, 0, 1000, 7])
    assert_array_equal(litejit.load(counting(), strict=True)(limits), limits)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_a_signal_interrupts_a_long_loop(monkeypatch):
    monkeypatch.setattr(executable, "_CYCLES_PER_CALL", 10**6)
    f = Flow()

    def count_to(limit_turns):
        return lambda f, i, n: [f.add(f.repeat(limit_turns, lambda f, j, k: [f.add(k, 1)], i)[0], 1 - limit_turns), n]

    outer = f.loop(lambda f, i, n: f.less(i, n), count_to(10**6), np.int32(0), f.input((), np.int32))
    model = litejit.load(f.module(outer[0]), strict=True)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            model(np.array(10**6, np.int32))
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert model(np.array(1, np.int32)) == 1


def test_a_profile_puts_inner_steps_down_to_the_loop():
    module = recurrent(turns=4)
    steps = litejit.load(module).profile(*harness.random_inputs(module)).steps
    assert {(step.nodes, step.operators) for step in steps} == {((0,), ("WHILE",))}
    assert any("(TANH)" in step.kernel and step.seconds > 0 for step in steps)
    assert sum(step.macs for step in steps) == 4 * 2 * 9 * 9


def test_a_loop_with_a_node_that_has_no_kernel_runs_from_python():
    f = Flow()
    module = f.module(f.repeat(2, lambda f, i, x: [f.apply(ops.AddN(), *[x] * 7)], f.input((3,), np.int32)))
    assert_array_equal(litejit.load(module)(np.int32([1, 2, 3])), [49, 98, 147])
    (reason,) = harness.refusals(module)
    assert "node 1 (ADD_N)" in reason


def test_state_of_a_body_is_left_to_python():
    f = Flow()
    module = f.module(f.repeat(2, lambda f, i, x: [f.add(x, f.variable((3,)))], f.input((3,))))
    assert harness.refusals(module) == ["its graphs have state of their own, in tensor 'variable_4'"]


def test_inlining_is_bounded():
    """Each level runs the next one twice, so there are a thousand million paths."""
    graphs = []
    for level in range(30):
        f = Flow()
        c, x = f.input((), bool), f.input((1,))
        for _ in range(2):
            x = f.node(ops.If(level + 1, level + 1), [c, c, x], [x])[0] if level < 29 else f.add(x, 1)
        graphs.append(f.graph(x))
    graph = specialize.specialize(Module(tuple(graphs)))

    def size(graph):
        return sum(1 + sum(map(size, node.subgraphs)) for node in graph.nodes)

    assert graph.cut is None
    assert size(graph) < specialize.NESTED_NODES
