"""Making a graph in Python, one operator at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from litejit import ops
from litejit.graph import STRING, Graph, Node, Quantization, Shape, Tensor

Operand = Tensor | np.ndarray | None  # an array becomes a constant; None leaves an optional input out


class Builder:
    """Collects tensors and nodes, checking each node as it is added.

    >>> builder = Builder()
    >>> x = builder.input((1, 8))
    >>> graph = builder.graph([builder.apply(ops.Mul(), x, np.float32([2]))])
    """

    def __init__(self, name: str = "main") -> None:
        self._name = name
        self._tensors: list[Tensor] = []
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []

    def input(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = np.float32,
        quantization: Quantization | None = None,
        name: str = "",
        signature: Shape | None = None,
        bits: int | None = None,
    ) -> Tensor:
        name = name or f"input_{len(self._inputs)}"
        tensor = Tensor(name, _dtype(dtype), _shape(shape), quantization, signature=signature, bits=bits)
        self._inputs.append(self._add(tensor))
        return self._inputs[-1]

    def constant(
        self, value: ArrayLike, quantization: Quantization | None = None, name: str = "", bits: int | None = None
    ) -> Tensor:
        """A tensor with a copy of `value`. Python's floats and integers become float32 and int32, and text UTF-8."""
        data = np.array(value, order="C")
        if _dtype(data.dtype) == STRING:
            texts = np.array(value, STRING).flat  # NumPy's own string types drop trailing zero bytes
            data = np.array([s.encode() if isinstance(s, str) else bytes(s) for s in texts], STRING).reshape(data.shape)
        elif not isinstance(value, np.ndarray | np.generic):
            data = data.astype({"f": np.float32, "i": np.int32}.get(data.dtype.kind, data.dtype))
        data.flags.writeable = False
        name = name or f"constant_{len(self._tensors)}"
        return self._add(Tensor(name, data.dtype, data.shape, quantization, data, bits=bits))

    def variable(
        self, shape: Sequence[int], dtype: DTypeLike = np.float32, quantization: Quantization | None = None
    ) -> Tensor:
        """State that outlives a call, such as an LSTM's."""
        name = f"variable_{len(self._tensors)}"
        return self._add(Tensor(name, _dtype(dtype), _shape(shape), quantization, variable=True))

    def apply(
        self,
        op: ops.Operator,
        *inputs: Operand,
        dtype: DTypeLike | None = None,
        quantization: Quantization | None = None,
        name: str = "",
        shape: Sequence[int] | None = None,
        bits: int | None = None,
    ) -> Tensor:
        """Add a node with one output, which by default has the first input's type and quantization.

        Its shape is inferred. Give `shape` where it depends on a value that is not a constant; the node is then
        checked only when the model is loaded.
        """
        operands = self._operands(inputs)
        first = next(filter(None, operands), None)
        dtype, bits = (first.dtype, bits or first.bits) if dtype is None and first else (_dtype(dtype), bits)
        if quantization is None and first and first.dtype == dtype:
            quantization = first.quantization
        output = Tensor(name, dtype, _shape(shape or ()), quantization, bits=bits)
        return self.node(op, operands, [output], infer=shape is None)[0]

    def node(
        self,
        op: ops.Operator,
        inputs: Sequence[Operand],
        outputs: Sequence[Tensor],
        intermediates: Sequence[Tensor] = (),
        infer: bool = True,
    ) -> tuple[Tensor, ...]:
        """Add a node with any number of outputs, made after the patterns in `outputs`."""
        inner = tuple(map(self._add, intermediates))
        node = Node(op, self._operands(inputs), tuple(outputs), len(self._nodes), inner)
        shapes = op.infer(node) if infer else [output.shape for output in outputs]
        results = tuple(
            self._add(
                replace(output, name=output.name or f"{op.name.lower()}_{len(self._tensors)}", shape=_shape(shape))
            )
            for output, shape in zip(outputs, shapes, strict=True)
        )
        self._nodes.append(replace(node, outputs=results))
        return results

    def batch_norm(
        self,
        x: Tensor,
        mean: ArrayLike,
        variance: ArrayLike,
        gamma: ArrayLike = 1.0,
        beta: ArrayLike = 0.0,
        epsilon: float = 1e-3,
        activation: ops.Activation = ops.Activation.NONE,
    ) -> Tensor:
        """gamma * (x - mean) / sqrt(variance + epsilon) + beta along the last axis, as converters write it."""
        factor = np.asarray(gamma, np.float64) / np.sqrt(np.asarray(variance, np.float64) + epsilon)
        offset = np.asarray(beta) - np.asarray(mean) * factor
        scaled = self.apply(ops.Mul(), x, np.asarray(factor, x.dtype))
        return self.apply(ops.Add(fused_activation_function=activation), scaled, np.asarray(offset, x.dtype))

    def graph(self, outputs: Tensor | Sequence[Tensor]) -> Graph:
        ends = (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
        return Graph(tuple(self._nodes), tuple(self._inputs), ends, tuple(self._tensors), self._name)

    def _operands(self, inputs: Sequence[Operand]) -> tuple[Tensor | None, ...]:
        return tuple(item if item is None or isinstance(item, Tensor) else self.constant(item) for item in inputs)

    def _add(self, tensor: Tensor) -> Tensor:
        self._tensors.append(replace(tensor, index=len(self._tensors)))
        return self._tensors[-1]


def _dtype(dtype: DTypeLike | None) -> np.dtype:
    return STRING if np.dtype(dtype).kind in "SU" else np.dtype(dtype)


def _shape(sizes: Sequence[int]) -> Shape:
    return tuple(map(int, sizes))
