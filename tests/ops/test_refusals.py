"""A malformed node gives a ValueError that names the node, its operator and the cause."""

import dataclasses
import random
from dataclasses import replace

import numpy as np
import pytest

from litejit import ops
from litejit.graph import Quantization
from litejit.ops import Activation, dtypes
from tests.cases import CASES, select
from tests.reference import Reference

CONV, POOL, ADD = "conv/int8/valid", "max_pool/uint8/global", "add/int8/same shape"
DENSE = next(iter(select("fully_connected/int8/*")))


def option(**options):
    return lambda node: replace(node, op=replace(node.op, **options))


def inputs(change):
    return lambda node: replace(node, inputs=tuple(change(list(node.inputs))))


def operand(position, **fields):
    return inputs(lambda tensors: [replace(t, **fields) if i == position else t for i, t in enumerate(tensors)])


def constant(position, values):
    return operand(position, data=np.int32(values), shape=np.shape(values))


def result(**fields):
    return lambda node: replace(node, outputs=(replace(node.output, **fields), *node.outputs[1:]))


REFUSALS = [
    (DENSE, option(fused_activation_function=Activation.TANH), "TANH is not supported"),
    (DENSE, option(fused_activation_function=Activation.SIGN_BIT), "SIGN_BIT is not supported"),
    (POOL, option(filter_width=-1), "window size is -1"),
    (POOL, option(filter_height=2**30, padding=ops.Padding.SAME), "passes the limit"),
    (CONV, option(stride_h=0), "stride is 0"),
    (CONV, inputs(lambda tensors: tensors[:1]), "takes at least 2"),
    (CONV, inputs(lambda tensors: [tensors[0], None]), "input 1 is missing"),
    (CONV, operand(0, shape=(7, 9, 12)), "must have rank 4"),
    (CONV, operand(0, shape=(1, 7, 9, 13)), "do not fit"),
    ("arg_max/int8/last", operand(0, shape=(3, 9, 0)), "is empty"),
    (CONV, operand(1, quantization=Quantization.of(0.1, 3)), "must have zero point 0"),
    (CONV, operand(1, quantization=Quantization.of([0.1] * 3)), "has 3 scales"),
    (CONV, operand(1, quantization=Quantization.of([np.nan] * 20)), "non-finite scale"),
    (CONV, operand(2, shape=(19,)), "must hold 20 values"),
    (CONV, result(dtype=dtypes.UINT8), "is uint8, but must be int8"),
    ("fully_connected/uint8/shuffled, 1 rows", result(dtype=dtypes.UINT8), "is uint8, but must be int16"),
    (ADD, operand(1, shape=(3,)), "do not broadcast"),
    (ADD, operand(1, quantization=None), "no scale"),
    (ADD, operand(1, quantization=Quantization.of(0)), "not positive"),
    (ADD, operand(1, quantization=Quantization.of(1, 128)), "zero point 128"),
    (ADD, operand(1, shape=(10**7, 1, 1, 1, 1)), "limit for a tensor"),
    ("softmax/int8/rows of 10", result(quantization=Quantization.of(0.1, -128)), "must have scale 0.0039"),
    ("expand_dims/int8/last", operand(0, shape=(1,) * 12), "rank 13"),
    ("pad/int8/image", constant(1, [[0, 2**30]] * 4), "limit for a tensor"),
    ("pad/int8/image", constant(1, [[0, -1]] * 4), "negative"),
    ("reshape/int8/tensor", constant(1, [5, -1]), "cannot be reshaped"),
    ("transpose/int8/matrix", constant(1, [1, 1]), "not a permutation"),
    ("mean/int8/last", constant(1, [3]), "axis 3 is out of range"),
    ("slice/int8/middle", constant(1, [2, 0, 0, 0]), "out of range"),
    ("strided_slice/int8/steps", constant(3, [1, 0, 1, 1]), "stride of 0"),
    ("split/int8/channels", constant(0, 2), "does not split"),
    ("lstm/float32/plain", operand(18, variable=False), "not a variable"),
    ("lstm/float32/plain", operand(0, shape=(3, 6, 11)), "batch of 3"),
]


@pytest.mark.parametrize(("name", "change", "cause"), REFUSALS, ids=[cause for *_, cause in REFUSALS])
def test_malformed_node_is_refused(name, change, cause):
    node = change(CASES[name].graph.nodes[0])
    with pytest.raises(ValueError, match=rf"^node 0 \({node.op.name}\): .*{cause}"):
        node.op.infer(node)


@pytest.mark.parametrize("index", [-1, 1000])
@pytest.mark.parametrize("name", ["gather/int8/last axis", "gather_nd/int8/rows", "embedding_lookup/float32/rows"])
def test_index_out_of_range_at_run_time(name, index):
    case = CASES[name]
    with pytest.raises(ValueError, match=f"node 0 .* index {index} is out of range"):
        Reference(case.module)(*case.inputs[:-1], np.full_like(case.inputs[-1], index))


def test_integer_division_by_zero():
    case = CASES["div/int32/same shape"]
    with pytest.raises(ValueError, match="division by zero"):
        Reference(case.module)(case.inputs[0], 0 * case.inputs[1])


RUN_TIME_CAUSES = ("is out of range", "division by zero", "negative integer powers", "do not broadcast", "its sigma")
INTEGERS = (0, 1, -1, 2, 3, -2, 5, 64, 2**31 - 1, -(2**31))
FLOATS = (0.0, -1.0, 1e-38, 1e-9, 1e9, 1e38, np.inf, np.nan)


def damage_tensor(tensor, draw):
    shape = list(tensor.shape)
    match draw.randrange(7):
        case 0:
            tensor = replace(tensor, dtype=draw.choice(dtypes.VALUES))
        case 1:
            shape[draw.randint(0, len(shape)) : draw.randint(0, len(shape))] = [
                draw.choice((0, 1, 2, 3))
            ] * draw.randrange(2)
            tensor = replace(tensor, shape=tuple(shape))
        case 2:
            scales = [draw.choice(FLOATS)] * draw.choice((1, 1, 1, 2))
            return replace(
                tensor, quantization=Quantization.of(scales, draw.choice((0, 0, 300)), draw.choice(INTEGERS))
            )
        case 3:
            return replace(tensor, quantization=None)
        case 4:
            return replace(tensor, data=None)
        case _ if tensor.constant and tensor.size:
            data = tensor.data.copy()
            data.flat[draw.randrange(data.size)] = np.array(draw.choice(INTEGERS)).astype(data.dtype)
            return replace(tensor, data=data)
    return (
        replace(tensor, data=np.ones(tensor.shape, tensor.dtype)) if tensor.constant and tensor.size < 10**6 else tensor
    )


def damage(node, draw):
    numbers = [field.name for field in dataclasses.fields(node.op) if field.type in ("int", "float", "bool")]
    if numbers and draw.random() < 0.3:
        name = draw.choice(numbers)
        choices = {bool: (False, True), float: FLOATS}.get(type(getattr(node.op, name)), INTEGERS)
        return option(**{name: draw.choice(choices)})(node)
    group = draw.choice(["inputs"] * 3 + ["outputs"] + ["intermediates"] * bool(node.intermediates))
    tensors = list(getattr(node, group))
    at = draw.randrange(len(tensors) or 1)
    if tensors and tensors[at] and draw.random() < 0.85:
        tensors[at] = damage_tensor(tensors[at], draw)
    else:
        tensors[at : at + 1] = draw.choice([[], tensors[:1] * 2, [None] if group == "inputs" else []])
    return replace(node, **{group: tuple(tensors)})


def ones(tensor):
    return np.full(tensor.shape, b"1" if tensor.dtype == object else 1, tensor.dtype)


def survives(node):
    """Whether the node is accepted and runs. A node that `infer` accepts may be refused only over its values."""
    try:
        shapes = node.op.infer(node)
    except ValueError as error:
        assert str(error).startswith(str(node))
        return False
    node = replace(node, outputs=tuple(replace(y, shape=shape) for y, shape in zip(node.outputs, shapes, strict=True)))
    if max(tensor.size for tensor in (*node.outputs, *filter(None, node.inputs))) > 10**5:
        return False
    try:
        ops.evaluate(node, [t and (t.data if t.constant else ones(t)) for t in node.inputs])
    except ValueError as error:
        assert node.op.late(node) or any(cause in str(error) for cause in RUN_TIME_CAUSES)
    return True


@pytest.mark.parametrize("family", sorted({name.split("/")[0] for name in CASES}))
def test_damaged_nodes_are_refused_or_run(family):
    draw = random.Random(family)
    nodes = [case.graph.nodes[0] for name, case in CASES.items() if name.startswith(f"{family}/")]
    outcomes = [survives(damage(draw.choice(nodes), draw)) for _ in range(60)]
    assert not all(outcomes)
