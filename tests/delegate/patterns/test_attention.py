from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from litejit import ops
from litejit.codegen import isa as isas
from litejit.delegate.cpu import compiler, objects
from litejit.format import Builder
from litejit.graph import Quantization
from tests import cases
from tests.cases.kernels import jax_attention
from tests.delegate import harness
from tests.delegate.elementwise.chains import labels
from tests.reference import Reference


@dataclass(frozen=True)
class Model:
    """Attention as PyTorch's converter writes it, from inputs of [batch, tokens, heads, depth]."""

    queries: int = 9
    keys: int = 19
    depth: int = 12
    width: int = 12
    heads: int = 2
    sharing: int = 1  # heads for each one of the keys and values
    mask: tuple | None = None  # its shape
    dtype: str = "float32"
    score_scale: float = 0.11
    channels_first: bool = False  # as YOLO has it: values times transposed probabilities
    hybrid: bool = False  # a dynamic-range layer follows
    exposed: str = ""  # a tensor that is an output too

    def build(self):
        b, found, integer = Builder(), {}, self.dtype != "float32"

        def scale(value, zero):
            if self.dtype == "int16":
                return Quantization.of(2**-15 if zero == -128 else value / 256)
            return Quantization.of(value, zero) if integer else None

        def operand(tokens, heads, depth, zero):
            if self.channels_first:
                x = b.input((2, heads, depth, tokens), self.dtype, scale(0.02, zero))
                return b.apply(ops.Transpose(), x, np.int32([0, 1, 3, 2]))
            x = b.input((2, tokens, heads, depth + 3), self.dtype, scale(0.02, zero))
            x = b.apply(ops.Slice(), x, np.int32([0, 0, 0, 3]), np.int32([2, tokens, heads, depth]))
            x = b.apply(ops.Transpose(), x, np.int32([0, 2, 1, 3]))
            if heads < self.heads:
                x = b.apply(ops.Reshape(), x, np.int32([2, heads, 1, tokens, depth]))
                x = b.apply(ops.BroadcastTo(), x, np.int32([2, heads, self.sharing, tokens, depth]))
            return b.apply(ops.Reshape(), x, np.int32([2, self.heads, tokens, depth]))

        q = operand(self.queries, self.heads, self.depth, -7)
        k = operand(self.keys, self.heads // self.sharing, self.depth, 11)
        v = operand(self.keys, self.heads // self.sharing, self.width, 23)
        factor = b.constant(np.array(100, self.dtype), Quantization.of(0.004)) if integer else np.float32(0.4)
        k = b.apply(ops.Mul(), k, factor, quantization=scale(0.009, -5))
        scores = b.apply(ops.BatchMatmul(adj_y=True), q, k, quantization=scale(self.score_scale, 9))
        found["scores"] = scores
        if self.mask:
            scores = b.apply(ops.Mul(), scores, factor, quantization=scale(self.score_scale / 2, 3))
            scores = b.apply(ops.Add(), scores, b.input(self.mask, self.dtype, scale(0.03, 100)))
        found["probabilities"] = p = b.apply(ops.Softmax(beta=0.9), scores, quantization=scale(1 / 256, -128))
        if self.channels_first:
            v, p = (b.apply(ops.Transpose(), x, np.int32([0, 1, 3, 2])) for x in (v, p))
            return b.graph(b.apply(ops.BatchMatmul(), v, p, quantization=scale(0.013, -4)))
        y = b.apply(ops.BatchMatmul(), p, v, quantization=scale(0.013, -4))
        y = b.apply(ops.Transpose(), y, np.int32([0, 2, 1, 3]))
        if self.hybrid:
            identity = np.eye(self.heads * self.width, dtype="int8")
            y = b.apply(ops.FullyConnected(), y, b.constant(identity, Quantization.of(1)))
        return b.graph([y, found[self.exposed]] if self.exposed else y)


CASES = {
    "depths that end inside a vector": Model(depth=13, width=37),
    "several blocks and chunks": Model(queries=67, keys=531, depth=32, width=64, heads=1),
    "one key": Model(keys=1),
    "grouped heads under a mask": Model(heads=6, sharing=3, mask=(9, 19)),
    "a mask for each sequence": Model(keys=70, mask=(2, 1, 1, 70)),
    "a mask that is the same for all keys": Model(mask=(9, 1)),
    "one token": Model(queries=1, keys=45, depth=21, width=75, heads=6, sharing=3, mask=(1, 45)),
    "more grouped heads than a block": Model(queries=1, heads=11, sharing=11),
    "channels first": Model(channels_first=True),
}


@pytest.mark.two_isas
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*product(CASES, ["float32", "int8"]), *product(list(CASES)[:3], ["int16"])],
)
def test_attention_is_one_step_with_the_result_of_its_nodes(name, dtype, isa):
    case = CASES[name]
    graph = Model(**vars(case) | {"dtype": dtype}).build()
    harness.check(graph, isa)
    others = [label for label in labels(graph) if not label.startswith("attention")]
    assert len(others) == (4 if case.channels_first else 0) == len(labels(graph)) - 1


@pytest.mark.parametrize("scale", [1e-6, 0.004, pytest.param(0.11, marks=pytest.mark.every_isa), 0.7])
def test_int8_attention_is_exact_at_the_ends_of_its_range(scale, isa):
    graph = Model(dtype="int8", score_scale=scale).build()
    inputs = [np.where(x < 0, -128, 127).astype("int8") for x in harness.random_inputs(graph)]
    harness.check(graph, isa, inputs, threads=1)


@pytest.mark.two_isas
@pytest.mark.parametrize(("depth", "scale"), [(256, 9), (256, 1e-9), (257, 9)])
def test_int16_attention_is_exact_at_the_ends_of_its_range(depth, scale, isa):
    graph = Model(dtype="int16", queries=3, depth=depth, heads=1, score_scale=scale).build()
    inputs = [np.where(x < 0, -32768, 32767).astype("int16") for x in harness.random_inputs(graph)]
    inputs[0][0, 0], inputs[0][0, 1], inputs[1][0, :9], inputs[2][0] = -32768, 32767, -32768, -32768
    harness.check(graph, isa, inputs, threads=1)
    assert labels(graph)[0].startswith("attention") == (depth <= 256)


@pytest.mark.two_isas
@pytest.mark.parametrize(
    ("dtype", "form"),
    [("float32", "shifted"), ("int8", "shifted"), ("int8", "keys first"), ("int16", "grouped")],
)
def test_attention_as_jax_writes_it(dtype, form, isa):
    graph = jax_attention(dtype, form)
    harness.check(graph, isa, threads=2)
    assert len(labels(graph)) == 1


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("float32").min])
@pytest.mark.parametrize("queries", [1, 40])
def test_keys_past_the_last_one_that_a_mask_shows_are_not_read(queries, hidden, isa):
    graph = Model(queries=queries, keys=70, heads=4, sharing=2, mask=(queries, 70)).build()
    q, k, v, mask = harness.random_inputs(graph)
    mask[np.arange(70) > 12 + np.arange(queries)[:, None]] = hidden
    mask[queries // 2, : 70 * (queries > 1)] = -np.inf  # a row with no key at all is NaN
    expected = Reference(harness._module(graph))(q, k, v, mask)
    k[:, 12 + queries :] = v[:, 12 + queries :] = np.nan
    harness.check(graph, isa, [q, k, v, mask], expected)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_row_whose_mask_is_all_the_lowest_float_weighs_every_key(queries, isa):
    graph = Model(queries=queries, keys=70, heads=4, sharing=2, mask=(queries, 70)).build()
    q, k, v, mask = harness.random_inputs(graph)
    mask[:, 12:] = mask[queries // 2] = np.finfo("float32").min
    harness.check(graph, isa, [q, k, v, mask], threads=1)


@pytest.mark.parametrize("rows, width", [(3, 21), (7, 4)])
def test_a_token_reads_a_transposed_cache_where_it_lies(rows, width, isa):
    """Its grouped heads are the rows of both products."""
    b = Builder()
    q, k, v, mask = map(b.input, [(2, rows, 12), (2, 70, 12), (2, width, 70), (1, 70)])
    p = b.apply(ops.Softmax(beta=1), b.apply(ops.Add(), b.apply(ops.BatchMatmul(adj_y=True), q, k), mask))
    graph = b.graph(b.apply(ops.BatchMatmul(adj_y=True), p, b.apply(ops.Add(), v, np.float32(0.5))))
    q, k, v, mask = harness.random_inputs(graph)
    harness.check(graph, isa, [q, k, v, mask], threads=1)
    mask[:, 37:] = -np.inf
    expected = Reference(harness._module(graph))(q, k, v, mask)
    k[:, 37:] = v[..., 37:] = np.nan
    harness.check(graph, isa, [q, k, v, mask], expected, threads=1)
    assert [label.split(", ")[1] for label in labels(graph)] == ["streaming"]


@pytest.mark.parametrize("mask", [None, (30, 150)])
def test_attention_before_a_dynamic_range_layer_loses_less_than_that_layer(mask, isa):
    shapes = {"queries": 30, "keys": 150, "depth": 21, "width": 19, "mask": mask}
    graph = Model(**shapes, hybrid=True).build()
    inputs = [x * 3 for x in harness.random_inputs(graph)]
    (exact,) = Reference(harness._module(Model(**shapes).build()))(*inputs)
    results = harness.run(graph, isa, inputs, threads=2), Reference(harness._module(graph))(*inputs)
    ours, theirs = (np.linalg.norm(y.ravel() - exact.ravel()) for (y,) in results)
    assert ours < 1.03 * theirs
    assert labels(graph)[0].startswith("attention, rounded")


def test_rounded_attention_averages_a_row_with_every_key_masked_and_passes_nan_on(isa):
    graph = Model(queries=30, keys=150, depth=21, width=19, mask=(30, 150), hybrid=True).build()
    q, k, v, mask = harness.random_inputs(graph)
    v *= np.geomspace(1e-3, 10, 150, dtype="float32")[:, None, None]
    mask[:, 140:], mask[7], v[1, 5, 0, 4], v[0, 9] = -1e9, -1e20, np.inf, 0
    (actual,), (expected,) = harness.run(graph, isa, [q, k, v, mask]), Reference(harness._module(graph))(q, k, v, mask)
    errors = np.abs(actual - expected)[:30].max(1) / np.abs(expected[:30]).max(1)
    assert errors.max() < 0.01  # a step of the layer that follows
    assert np.isnan(actual[30:]).all()


def test_the_custom_operator_is_one_step():
    assert all(len(labels(case.graph)) == 1 for case in map(cases.CASES.get, cases.select("attention/*")))


@pytest.mark.parametrize("exposed", ["scores", "probabilities"])
def test_attention_whose_inner_tensor_is_read_elsewhere_stays_apart(exposed, isa):
    graph = Model(exposed=exposed).build()
    harness.check(graph, isa, threads=1)
    assert not any(label.startswith("attention") for label in labels(graph))


@pytest.mark.parametrize("between", ["transposed", "regrouped"])
def test_probabilities_that_change_places_are_no_attention(between, isa):
    b = Builder()
    q, k, v = (b.input((2, 8, 8)) for _ in range(3))
    scores = b.apply(ops.BatchMatmul(), q, k)
    if between == "transposed":
        p = b.apply(ops.Transpose(), b.apply(ops.Softmax(), scores), np.int32([0, 2, 1]))
    else:
        p = b.apply(ops.Softmax(), b.apply(ops.Reshape(), scores, np.int32([2, 4, 16])))
        p = b.apply(ops.Reshape(), p, np.int32([2, 8, 8]))
    graph = b.graph(b.apply(ops.BatchMatmul(), p, v))
    harness.check(graph, isa, threads=1)
    assert not any(label.startswith("attention") for label in labels(graph))


@pytest.mark.parametrize("name", ["avx512", "avx512-vnni", "avx-vnni"])
@pytest.mark.parametrize("kind", [{"dtype": "int8"}, {"hybrid": True}], ids=["int8", "hybrid"])
def test_other_lengths_share_a_kernel_on_any_x86(kind, name):
    graphs = (harness.specialize(Model(queries=n, keys=n, **kind).build()) for n in (9, 300))
    first, second = (next(iter(compiler.plan(g, isas.ISAS[name], 1, "float32")[1].kernels)) for g in graphs)
    assert first == second
    assert isas.ISAS[name].machine().object([objects.generate(first, isas.ISAS[name])])
