"""The rule for batches, on every operator with the batch along any of its axes.

`Interpreter` gives TFLite's answer wherever there is one. So does `load` wherever that answer keeps the batch as its
first dimension. Otherwise each row equals its single run, or the call fails with a reason.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import litejit
from litejit import ops
from litejit.format import Builder, read, write
from tests import oracle
from tests.cases import CASES
from tests.cases.case import assert_matches
from tests.reference import Reference
from tests.runtime.graphs import chain, weights

BATCHES = st.sampled_from([2, 3, 5])
FAMILIES = defaultdict(list)  # the first part of a case's name is its operator, or a family of them
for name, case in CASES.items():
    FAMILIES[name.partition("/")[0]].append(case)


def examples(count):
    return settings(
        max_examples=count, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck
    )


class Copier(Builder):
    def copy(self, tensor, as_input=False):
        copy = self._add(tensor)
        self._inputs += [copy] * as_input
        return copy


def reshape(builder, x, shape, free=None):
    """With -1 for the axis `free`, so that it grows with the batch."""
    return builder.apply(ops.Reshape(), x, np.int32([-1 if at == free else n for at, n in enumerate(shape)]))


def swap(builder, x):
    return builder.apply(ops.Transpose(), x, np.int32([1, 0, 2]))


def around(shape, axis):
    return int(np.prod(shape[:axis])), int(np.prod(shape[axis:]))


@st.composite
def batched_models(draw, cases):
    """A case whose inputs are rows of [1, n], and one row for each of them. The rows reach any axis of its node."""
    case = draw(st.sampled_from(cases))
    graph, builder, new, rows = case.graph, Copier(), {}, []
    for position, (x, value) in enumerate(zip(graph.inputs, case.inputs, strict=True)):
        if not x.size or (x.quantization and x.quant.per_channel) or (rows and draw(st.booleans())):
            new[x] = builder.copy(replace(x, data=value))
            continue
        rows.append(value.reshape(1, -1))
        row = builder.copy(replace(x, shape=(1, x.size), signature=None, name=f"row_{position}"), as_input=True)
        axis = draw(st.sampled_from([0, *range(len(x.shape)), None])) if x.shape else None
        if axis:
            row = swap(builder, reshape(builder, row, (1, *around(x.shape, axis)), 0))
        new[x] = reshape(builder, row, x.shape, axis)
    for node in graph.nodes:
        inputs = [x and (new.get(x) or new.setdefault(x, builder.copy(x))) for x in node.inputs]
        new.update(
            zip(node.outputs, builder.node(node.op, inputs, node.outputs, node.intermediates, False), strict=True)
        )
    outputs = []
    for y in map(new.get, graph.outputs):
        axis = draw(st.sampled_from([0, *range(len(y.shape)), None])) if y.size else None
        if axis:
            y = swap(builder, reshape(builder, y, (around(y.shape, axis)[0], 1, around(y.shape, axis)[1]), 1))
        outputs.append(y if axis is None else reshape(builder, y, (1, y.size), draw(st.sampled_from([0, 0, 1]))))
    return builder.graph(outputs), rows


def batch_of(rows, count):
    """Rows that differ but hold the same values, so that indices and the like stay in range."""
    return [np.concatenate([np.roll(row, shift * 3) for shift in range(count)]) for row in rows]


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, RuntimeError) as error:
        assert str(error)
        return None


def through_interpreter(content, batch, **options):
    interpreter = litejit.Interpreter(model_content=content, **options)
    for entry, x in zip(interpreter.get_input_details(), batch, strict=True):
        interpreter.resize_tensor_input(entry["index"], x.shape)
    interpreter.allocate_tensors()
    for entry, x in zip(interpreter.get_input_details(), batch, strict=True):
        interpreter.set_tensor(entry["index"], x)
    interpreter.invoke()
    outputs = [interpreter.get_tensor(entry["index"]) for entry in interpreter.get_output_details()]
    return [np.asarray(y, object if isinstance(y, bytes) else None) for y in outputs]


def check_rule(content, batch, written, **options):
    """`written` is TFLite's answer, or None if it has none."""
    count, module = len(batch[0]), read(content)
    singles = [attempt(Reference(module), *(x[row : row + 1] for x in batch)) for row in range(count)]

    resolver = litejit.OpResolverType.BUILTIN_REF if options.get("reference") else litejit.OpResolverType.AUTO
    by_interpreter = attempt(lambda: through_interpreter(content, batch, experimental_op_resolver_type=resolver))
    by_load = attempt(lambda: litejit.load(content, **options).run(batch))
    keeps_batch = written is not None and all(y.shape[:1] == (count,) for y in written)
    for found, required in (by_interpreter, written), (by_load, written if keeps_batch else None):
        if required is not None:
            assert_matches(found, required)
        elif found is not None:
            assert_matches(found, [np.concatenate(ys) for ys in zip(*singles, strict=True)])
    return by_interpreter, by_load


@pytest.mark.parametrize("cases", FAMILIES.values(), ids=FAMILIES)
@examples(10)
@given(data=st.data(), count=BATCHES)
def test_every_operator_follows_the_rule(cases, data, count):
    graph, rows = data.draw(batched_models(cases))
    if rows:
        content, batch = write(graph), batch_of(rows, count)
        check_rule(content, batch, attempt(Reference(read(content)), *batch), reference=True)


@examples(60)
@given(model=batched_models(list(CASES.values())), count=BATCHES)
def test_compiled_batches_follow_it_with_a_cold_and_a_warm_cache(model, count):
    graph, rows = model
    if rows:
        content, batch = write(graph), batch_of(rows, count)
        written = attempt(Reference(read(content)), *batch)
        cold = check_rule(content, batch, written)
        np.testing.assert_equal(check_rule(content, batch, written), cold)


def dense(builder, x, width):
    return builder.apply(ops.FullyConnected(), x, weights(width, x.shape[-1], seed=width))


def unequal_ranks(builder, x):
    """[n, 2, 64] + [n, 64] is valid at n = 2, where it spreads the batch along axis 1."""
    grid = reshape(builder, dense(builder, x, 128), (1, 2, 64))
    return builder.apply(ops.Add(), grid, dense(builder, x, 64))


def dropped_axis(builder, x):
    """The sum is [n], which then lines up with the last axis of [n, 2]."""
    pair = dense(builder, reshape(builder, x, (1, 128)), 2)
    return builder.apply(ops.Sub(), pair, builder.apply(ops.Sum(), pair, np.int32([1])))


def blocks_from_the_batch(builder, x):
    """BATCH_TO_SPACE_ND takes its blocks from the outermost part of the first axis, where the batch is."""
    images = reshape(builder, dense(builder, x, 128), (4, 2, 2, 8))
    return builder.apply(ops.BatchToSpaceNd(), images, np.int32([2, 2]), np.zeros((2, 2), np.int32))


def over_time(builder, x):
    frames = reshape(builder, x, (1, 1, 1, 128), free=1)
    y = builder.apply(ops.Conv2D(stride_h=1, stride_w=1), frames, weights(8, 3, 1, 128), np.zeros(8, np.float32))
    return reshape(builder, y, (1, 8), free=0)


def swallowed(builder, x):
    return reshape(builder, builder.apply(ops.Abs(), x), (1, 128), free=1)


def divided_by_the_batch(builder, x):
    count = builder.apply(ops.Slice(), builder.apply(ops.ShapeOf(), x, dtype="int32"), np.int32([0]), np.int32([1]))
    return builder.apply(ops.Div(), x, builder.apply(ops.Cast(), count, dtype="float32"))


def mean_of_rows(builder, x):
    return builder.apply(ops.Mean(keep_dims=True), x, np.int32([0]))


@pytest.mark.parametrize(
    "body",
    [unequal_ranks, dropped_axis, blocks_from_the_batch, over_time, swallowed, divided_by_the_batch, mean_of_rows],
)
@pytest.mark.parametrize("count", [2, 3, 5])
def test_rows_that_could_meet_follow_it_against_tflite(body, count):
    builder = Builder()
    content, batch = write(builder.graph(body(builder, builder.input((1, 128))))), [weights(count, 128)]
    assert None not in check_rule(content, batch, attempt(oracle.run, content, *batch))


def test_load_explains_an_output_with_no_place_for_the_batch():
    content, x = chain((1, 4), (ops.Sum(), np.int32([0]))), weights(3, 4)
    with pytest.raises(ValueError, match=r"a batch of 3 has no place in output .*use litejit.Interpreter"):
        litejit.load(content)(x)
    assert_matches(through_interpreter(content, [x]), [x.sum(0)])


def test_an_open_first_dimension_means_what_the_file_says():
    x = weights(3, 4)
    assert_matches([litejit.load(chain((1, 4), (ops.Sum(), np.int32([0])), signature=(-1, 4)))(x)], [x.sum(0)])
