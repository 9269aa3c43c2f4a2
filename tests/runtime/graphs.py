"""Small models that the tests of the runtime and the commands share."""

from dataclasses import replace
from functools import cache

import numpy as np

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import RESOURCE, Module, Quantization, Signature, Tensor
from litejit.media.samples import random_input


def weights(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def inputs_for(model, rows=None, seed=0):
    shapes = [x.shape if rows is None else (rows, *x.shape[1:]) for x in model.inputs]
    return [random_input(x, shape, seed=seed) for x, shape in zip(model.inputs, shapes, strict=True)]


def _weighted(builder, op, x, shape, scale, name):
    stored = np.random.default_rng(len(name)).integers(-127, 128, shape, np.int8)
    kernel = builder.constant(stored, Quantization.of(0.01), f"{name}/weights")
    bias = builder.constant(np.arange(shape[0], dtype=np.int32), Quantization.of(x.quant.scale * 0.01), f"{name}/bias")
    return builder.apply(op, x, kernel, bias, quantization=Quantization.of(scale, -3), name=name)


def classifier_module(side=8, signature=None):
    """int8, exported for one row: a convolution, a pool, a constant RESHAPE, a fully-connected layer and a softmax."""
    builder = Builder()
    image = builder.input((1, side, side, 3), np.int8, Quantization.of(1 / 128), "image", signature)
    x = _weighted(builder, ops.Conv2D(stride_h=1, stride_w=1), image, (16, 3, 3, 3), 0.05, "conv")
    x = builder.apply(
        ops.MaxPool2D(stride_h=side, stride_w=side, filter_height=side, filter_width=side), x, name="pool"
    )
    x = builder.apply(ops.Reshape(), x, np.int32([1, 16]), name="features")
    x = _weighted(builder, ops.FullyConnected(), x, (5, 16), 0.4, "logits")
    y = builder.apply(ops.Softmax(beta=0.25), x, quantization=Quantization.of(1 / 256, -128), name="scores")
    return Module((builder.graph(y),), {"classify": Signature(0, {"picture": image.index}, {"classes": y.index})})


@cache
def classifier(side=8):
    return write(classifier_module(side))


@cache
def dense():
    """int8, nearly all weights, with a constant RESHAPE."""
    builder = Builder()
    x = builder.input((1, 8, 16), np.int8, Quantization.of(1 / 128))
    x = builder.apply(ops.Reshape(), x, np.int32([1, 128]))
    return write(builder.graph(_weighted(builder, ops.FullyConnected(), x, (64, 128), 0.2, "dense")))


@cache
def audio():
    """A 1-D convolution whose length is open, and which is too short for its window at the file's length of 1."""
    builder = Builder()
    x = builder.input((1, 1, 5, 4), np.int8, Quantization.of(1 / 128), "samples", (1, 1, -1, 4))
    conv = ops.Conv2D(stride_h=1, stride_w=1, padding=ops.Padding.VALID)
    graph = builder.graph(_weighted(builder, conv, x, (16, 1, 5, 4), 0.05, "conv"))
    short = replace(x, shape=(1, 1, 1, 4))
    node = replace(graph.nodes[0], inputs=(short, *graph.nodes[0].inputs[1:]))
    return write(replace(graph, nodes=(node,), inputs=(short,), tensors=(short, *graph.tensors[1:])))


def _two_operands(op, prefix):
    builder = Builder()
    a, b = (builder.input((1, 4), name=f"{prefix}_{name}", signature=(-1, 4)) for name in "ab")
    combined = builder.apply(op, a, b, name=f"{prefix}_combined")
    return builder.graph([combined, builder.apply(ops.Relu(), combined, name=f"{prefix}_positive")])


@cache
def calculator():
    """Float, with two signatures of two inputs and two outputs each."""
    names = {"y": 1, "x": 0}, {"result": 2, "positive": 3}
    graphs = _two_operands(ops.Sub(), "sub"), _two_operands(ops.Mul(), "mul")
    return write(Module(graphs, {"subtract": Signature(0, *names), "multiply": Signature(1, *names)}))


def _handle(builder):
    return builder.node(ops.VarHandle(shared_name="total"), [], [Tensor("handle", RESOURCE, ())], infer=False)[0]


@cache
def accumulator():
    """Adds its input to a resource variable that starts at 10, and gives twice the total."""
    start = Builder("start")
    start.node(ops.AssignVariable(), [_handle(start), np.full((1, 4), 10, np.float32)], [], infer=False)
    main = Builder()
    x = main.input((1, 4))
    main.node(ops.CallOnce(init_subgraph_index=1), [], [], infer=False)
    handle = _handle(main)
    before = main.apply(ops.ReadVariable(), handle, dtype=np.float32, shape=(1, 4), name="before")
    total = main.apply(ops.Add(), before, x, name="total")
    main.node(ops.AssignVariable(), [handle, total], [], infer=False)
    return write(Module((main.graph(main.apply(ops.Add(), total, total)), start.graph([]))))


def _elementwise(op, constant, **settings):
    builder = Builder()
    return builder.graph(builder.apply(op, builder.input((1,)), np.float32([constant]), **settings))


@cache
def branching():
    """Adds 30 to x until it reaches 100 if the flag is set, and otherwise adds 1."""
    loop = Builder()
    looped = loop.apply(ops.While(cond_subgraph_index=3, body_subgraph_index=4), loop.input((1,)), shape=(1,))
    main = Builder()
    flag, x = main.input((1,), bool), main.input((1,))
    y = main.apply(ops.If(then_subgraph_index=1, else_subgraph_index=2), flag, x, dtype=np.float32, shape=(1,))
    others = _elementwise(ops.Add(), 1), _elementwise(ops.Less(), 100, dtype=bool), _elementwise(ops.Add(), 30)
    return write(Module((main.graph(y), loop.graph(looped), *others)))


@cache
def lookup():
    builder = Builder()
    indices = builder.input((1, 3), np.int32)
    return write(builder.graph(builder.apply(ops.Gather(), weights(10, 16), indices)))


@cache
def with_custom(name):
    """An operator of that name between two that the delegate claims."""
    builder = Builder()
    x = builder.apply(ops.Add(), builder.input((1, 4)), np.float32([1]))
    x = builder.apply(ops.Unknown(name, b"\x03"), x, shape=(1, 4))
    return write(builder.graph(builder.apply(ops.Mul(), x, np.float32([2]))))


def chain(shape, *steps, signature=None):
    """A float model of one input, from steps of the form (operator, constants...)."""
    builder = Builder()
    x = builder.input(shape, signature=signature)
    for op, *constants in steps:
        x = builder.apply(op, x, *constants)
    return write(builder.graph(x))
