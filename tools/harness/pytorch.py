"""A .tflite model as PyTorch would run it on a GPU: cuDNN, channels last, and replayed as a CUDA graph.

Quantized and float16 files run in float16. Tensors keep the file's order of axes, so an NHWC image is a view of a
channels-last one. A layer pads both sides alike, as PyTorch's own models do: the same work, on shifted windows.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional

from litejit import ops
from litejit.format import read
from litejit.graph import Graph, Node, Tensor
from litejit.ops.fused import RANGES
from litejit.ops.quantization import dequantize
from litejit.passes.padding import fold_padding
from litejit.passes.specialize import specialize

Layer = Callable[..., torch.Tensor]

_PLAIN = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Div: operator.truediv,
    ops.Rsqrt: torch.rsqrt,
    ops.Relu: torch.relu,
    ops.Relu6: functional.relu6,
    ops.HardSwish: functional.hardswish,
    ops.Logistic: torch.sigmoid,
    ops.Softmax: lambda x: x.softmax(-1),
    ops.Quantize: lambda x: x,
    ops.Dequantize: lambda x: x,
}


def _convolution(node: Node, fused_relu: bool) -> Layer:
    windows, depthwise = node.op.windows(node), isinstance(node.op, ops.DepthwiseConv2D)
    stride, dilation = [w.stride for w in windows], [w.dilation for w in windows]
    padding = [max(w.before, w.after) for w in windows]
    groups, (_, height, width, _) = node.input().shape[3] if depthwise else node.op.groups(node), node.output.shape

    def convolve(x, weights, bias=None):
        function = torch.cudnn_convolution_relu if fused_relu else functional.conv2d
        y = function(x.permute(0, 3, 1, 2), weights, bias, stride, padding, dilation, groups)
        return y[:, :, :height, :width].permute(0, 2, 3, 1)

    return convolve


def _layer(node: Node, fused_relu: bool) -> Layer:
    """A batch may be larger than the file's, so sizes that follow it are left open."""
    op, shape = node.op, node.output.shape
    if isinstance(op, ops.Convolution):
        return _convolution(node, fused_relu)
    if isinstance(op, ops.FullyConnected):
        return lambda x, w, bias=None: functional.linear(x.reshape(-1, w.shape[1]), w, bias).reshape(-1, *shape[1:])
    if isinstance(op, ops.Reshaping):
        return lambda x, *_: x.reshape(-1, *shape[1:])
    if isinstance(op, ops.Transpose):
        order = node.input(1).value.tolist()
        return lambda x, _: x.permute(order)
    if isinstance(op, ops.Mean):
        axes, keep = op.axes(node), op.keep_dims
        return lambda x, _: x.mean(axes, keep)
    if isinstance(op, ops.AveragePool2D) and shape[1:3] == (1, 1):
        return lambda x: x.mean((1, 2), True)
    if type(op) not in _PLAIN:
        raise ValueError(f"{op.name} has no translation to PyTorch")
    return _PLAIN[type(op)]


def _constant(node: Node, position: int, dtype: torch.dtype, device: str) -> torch.Tensor | None:
    tensor = node.inputs[position]
    if tensor is None or position in node.op.parameters or (position == 2 and not tensor.value.any()):
        return None  # converters write zeros for a layer that has no bias
    value = torch.tensor(real(tensor.value, tensor), device=device).to(dtype)
    if isinstance(node.op, ops.Convolution) and position == 1:
        order = (3, 0, 1, 2) if isinstance(node.op, ops.DepthwiseConv2D) else (0, 3, 1, 2)
        return value.permute(order).contiguous(memory_format=torch.channels_last)
    return value


def real(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    return dequantize(values, tensor) if tensor.quantization else values.astype(np.float32)


def translate(graph: Graph, dtype: torch.dtype, device: str, cudnn_relu: bool = False) -> Callable:
    """With `cudnn_relu`, a dense layer and its fused RELU are one call of cuDNN."""
    places = {tensor: place for place, tensor in enumerate((*graph.inputs, *(node.output for node in graph.nodes)))}
    steps = []
    for node in graph.nodes:
        activation = getattr(node.op, "fused_activation_function", ops.Activation.NONE)
        fused = cudnn_relu and activation == ops.Activation.RELU and isinstance(node.op, ops.Conv2D)
        operands = [
            places[x] if x in places else _constant(node, at, dtype, device) for at, x in enumerate(node.inputs)
        ]
        low, high = RANGES[activation]
        bounds = None if fused or low == -math.inf else (low, None if high == math.inf else high)
        steps.append((_layer(node, fused), operands, bounds))
    outputs = [places[y] for y in graph.outputs]

    def run(*inputs):
        values = list(inputs)
        for layer, operands, bounds in steps:
            y = layer(*[values[x] if isinstance(x, int) else x for x in operands])
            values.append(y.clamp_(*bounds) if bounds else y)
        return [values[place].contiguous() for place in outputs]

    return run


def on_gpu(inputs: Sequence[np.ndarray], device: str) -> list[torch.Tensor]:
    torch.cuda.set_device(torch.device(device).index or 0)
    return [torch.from_numpy(x).cuda() for x in inputs]


def waited(function: Callable, *arguments: object) -> Callable[[], None]:
    def call() -> None:
        function(*arguments)
        torch.cuda.synchronize()

    return call


def replayed(
    content: bytes, inputs: Sequence[np.ndarray], device: str, half: bool, compiled: bool
) -> Callable[[], None]:
    """A call on inputs that are on the GPU already."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # which would keep 11 bits of a float32
    graph, dtype = fold_padding(specialize(read(content), 0, None)), torch.float16 if half else torch.float32
    arrays = [x.to(dtype) for x in on_gpu(list(map(real, inputs, graph.inputs)), device)]
    function = translate(graph, dtype, "cuda", cudnn_relu=not compiled)
    if compiled:
        torch.compiler.reset()  # it gives up on a function that it has compiled for many models
        function = torch.compile(function, dynamic=False)
    with torch.no_grad():
        for _ in range(3):
            function(*arrays)
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
            function(*arrays)
    return waited(lambda *kept: recording.replay(), function, arrays)  # a graph holds only their addresses
