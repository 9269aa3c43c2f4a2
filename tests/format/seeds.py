"""The sound models that mutations start from: one for each operator and type, and a few with more structure."""

import io
import zipfile
from dataclasses import replace
from functools import cache

import numpy as np

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import RESOURCE, Module, Signature, Tensor
from tests.cases import CASES, gather, stablehlo
from tests.format import editing
from tools.harness.layers import RELU6, Layers

LONGEST = 2**14


@cache
def one_node_models():
    """The smallest case of each operator, for each set of types and number of inputs, that has no empty tensor."""
    smallest = {}
    for case in sorted(CASES.values(), key=lambda case: -sum(tensor.nbytes for tensor in case.graph.tensors)):
        node, tensors = case.graph.nodes[-1], case.graph.tensors
        if all(tensor.size for tensor in tensors):
            types = sorted({tensor.dtype.name for tensor in tensors})
            smallest["_".join([node.op.name, *types, str(len(node.inputs))])] = case
    return {name: case.model for name, case in sorted(smallest.items()) if len(case.model) <= LONGEST}


@cache
def models():
    """Files by name."""
    files = one_node_models() | {f"block_{kind}": _block(kind) for kind in ("fp32", "fp16", "qs8", "qu8")}
    files |= dict(gather("seeds"))
    files |= {f"stablehlo_{name.replace('/', '_')}": file for name, (file, _) in stablehlo.modules().items()}
    files |= {f"weights_{name}": editing.edited(**changes) for name, changes in editing.PACKED_WEIGHTS.items()}
    return files | {make.__name__[1:]: make() for make in (_upsampling, _branches, _loop, _variable, _described)}


def _block(kind):
    """Most of what the planner fuses: padding, an inverted residual, squeeze-and-excite and a classifier."""
    net = Layers()
    x = net.apply(ops.Pad(), net.input((1, 9, 9, 3)), np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    source = net.conv(x, 4, 3, stride=2, activation=RELU6)
    x = net.depthwise(net.apply(ops.HardSwish(), net.conv(source, 8)), activation=RELU6)
    x = net.apply(ops.Mul(), x, net.apply(ops.Logistic(), net.conv(net.mean(x, keep_dims=True), 8)))
    x = net.pool(net.apply(ops.Add(), source, net.conv(x, 4)), 2, 2)
    return net.file(net.apply(ops.Softmax(), net.dense(net.apply(ops.Reshape(), x, np.int32([1, -1])), 5)), kind)


def _upsampling():
    """MediaPipe's operator, which the oracle lacks and so has no case."""
    net, op = Layers(), ops.Convolution2DTransposeBias(stride_h=2, stride_w=2)
    return net.file(net.apply(op, net.input((1, 3, 3, 4)), net.noise(2, 2, 2, 4), net.noise(2)))


def _branches():
    graphs, main = [], Builder()
    for op in ops.Relu(), ops.Neg():
        branch = Builder()
        graphs.append(branch.graph(branch.apply(op, branch.input((4,)))))
    choice = ops.If(then_subgraph_index=1, else_subgraph_index=2)
    y = main.apply(choice, main.input((), np.bool_), main.input((4,)), dtype=np.float32, shape=(4,))
    return write(Module((main.graph(y), *graphs)))


def _loop():
    main, condition, body = Builder(), Builder(), Builder()
    count, _ = condition.input((), np.int32), condition.input((4,))
    going = condition.apply(ops.Less(), count, np.int32(3), dtype=np.bool_)
    following = [body.apply(ops.Add(), body.input((), np.int32), np.int32(1)), body.apply(ops.Neg(), body.input((4,)))]
    loop = ops.While(cond_subgraph_index=1, body_subgraph_index=2)
    ends = main.node(loop, [np.int32(0), main.input((4,))], [replace(y, name="") for y in following])
    return write(Module((main.graph(ends), condition.graph(going), body.graph(following))))


def _variable():
    main, setup = Builder(), Builder()
    main.node(ops.CallOnce(init_subgraph_index=1), [], [])
    handles = [graph.node(ops.VarHandle(shared_name="sum"), [], [Tensor("", RESOURCE, ())]) for graph in (main, setup)]
    setup.node(ops.AssignVariable(), [*handles[1], np.ones(4, np.float32)], [], infer=False)
    total = main.apply(
        ops.Add(), main.input((4,)), main.apply(ops.ReadVariable(), *handles[0], dtype=np.float32, shape=(4,))
    )
    main.node(ops.AssignVariable(), [*handles[0], total], [], infer=False)
    return write(Module((main.graph(total), setup.graph([]))))


def _described():
    attachments = io.BytesIO()
    with zipfile.ZipFile(attachments, "w") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    signatures = {"main": Signature(0, {"x": editing.INPUT}, {"y": editing.OUTPUT})}
    metadata = {"TFLITE_METADATA": editing.metadata_for("labels.txt")}
    return write(Module((editing.two_layers(),), signatures, metadata, attachments.getvalue()))
