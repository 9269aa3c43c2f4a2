"""The base class of all operators, their registry, and running one node on its reference."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, TypeVar, dataclass_transform

import numpy as np

from litejit.graph import Node, Operation, Shape, limits
from litejit.ops.checks import check_type, require
from litejit.ops.dtypes import ANY, FLOAT16, FLOAT32, Types

Arrays = Sequence[Any]  # one array for each of a node's inputs, or None where that input is left out
MANY = sys.maxsize
BAND = 2**15  # outputs that a large reference forms at a time, so that its temporaries stay in cache


@contextmanager
def blame(node: Node) -> Iterator[None]:
    """Put the node's index and operator before the cause of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{node}: {error}") from error


class Runner(Protocol):
    """What IF, WHILE and CALL_ONCE need from whoever runs the graph."""

    def call(self, graph_index: int, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run another graph of the module, and return outputs that later calls do not overwrite."""


@dataclass(frozen=True)
class Operator(Operation):
    """What an operator means. A subclass has its options as fields, and defines `shapes` and `compute`."""

    types: ClassVar[Types] = ANY  # of the input that carries the data
    data_input: ClassVar[int] = 0
    arity: ClassVar[tuple[int, int]] = (1, 1)  # the inputs that it needs, and the most that it takes
    parameters: ClassVar[tuple[int, ...]] = ()  # the inputs whose values, not only shapes, `shapes` reads
    pure: ClassVar[bool] = True  # constant inputs give constant outputs

    def infer(self, node: Node) -> list[Shape]:
        """Validate the node's types, shapes, options and quantization, and give the shapes of its outputs.

        While a parameter is known only at run time, the outputs keep the shapes that the file declares; `evaluate`
        then validates the node and holds it to them.
        """
        with blame(node), np.errstate(all="ignore"):
            self.check_inputs(node)
            shapes = [tensor.shape for tensor in node.outputs] if self.late(node) else self.shapes(node)
            require(len(shapes) == len(node.outputs), f"it has {len(node.outputs)} outputs, not {len(shapes)}")
            for tensor, shape in zip(node.outputs, shapes, strict=True):
                limits.check_shape(shape, tensor.dtype, f"tensor {tensor.name!r}")
        return shapes

    def check_inputs(self, node: Node) -> None:
        least, most = self.arity
        if not least <= len(node.inputs) <= most:
            expected = f"at least {least}" if len(node.inputs) < least else f"at most {most}"
            raise ValueError(f"it has {len(node.inputs)} inputs, but takes {expected}")
        for position in range(len(node.inputs) if most == MANY else least):
            node.input(position)
        if least:
            check_type(node.input(self.data_input), self.types)
        if self.pure:
            require(node.outputs, "it has no output")

    def late(self, node: Node) -> list[int]:
        """The positions of the parameters that are not constants."""
        return [at for at in self.parameters if (tensor := node.optional(at)) is not None and not tensor.constant]

    def shapes(self, node: Node) -> list[Shape]:
        """The checks and output shapes that are this operator's own."""
        raise NotImplementedError

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        """The reference of an operator with one output. float16 operands arrive as float32."""
        raise NotImplementedError

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        """The reference in full, for an operator with several outputs, state or subgraphs to override."""
        widened = [x.astype(FLOAT32) if x is not None and x.dtype == FLOAT16 else x for x in arrays]
        left_out = 0 if self.arity[1] == MANY else self.arity[1] - len(arrays)
        return [self.compute(node, widened + [None] * left_out)]


@dataclass(frozen=True)
class Unknown(Operator):
    """An operator that litejit lacks. `specialize` refuses all of a model's at once."""

    label: str = ""
    custom_options: bytes = b""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.label

    def check_inputs(self, node: Node) -> None:
        raise ValueError("litejit does not have this operator")


OPERATORS: dict[str, type[Operator]] = {}

OperatorType = TypeVar("OperatorType", bound=type[Operator])


@dataclass_transform(frozen_default=True)
def operator(name: str) -> Callable[[OperatorType], OperatorType]:
    """Declare a class as the operator that TFLite calls `name`."""

    def declare(cls: OperatorType) -> OperatorType:
        cls.name = name
        # Making a dataclass is slow, and an operator with no options of its own can inherit all of it.
        OPERATORS[name] = dataclass(frozen=True)(cls) if inspect.get_annotations(cls) else cls
        return cls

    return declare


def evaluate(node: Node, arrays: Arrays, runner: Runner | None = None) -> list[np.ndarray]:
    """Run a specialized node on its reference. The results are C-contiguous and share no memory with `arrays`."""
    if node.op.late(node):
        node = _settle(node, arrays)
    with blame(node), np.errstate(all="ignore"):
        results = node.op.run(node, arrays, runner)
        outputs = [np.array(y, tensor.dtype, order="C") for y, tensor in zip(results, node.outputs, strict=True)]
        _check_declared(node, [y.shape for y in outputs])
    return outputs


def _settle(node: Node, arrays: Arrays) -> Node:
    """The node with the present values of its run-time parameters as constants, validated."""
    inputs = list(node.inputs)
    for position in node.op.late(node):
        inputs[position] = replace(node.input(position), data=arrays[position], variable=False)
    settled = replace(node, inputs=tuple(inputs))
    shapes = node.op.infer(settled)
    with blame(node):
        _check_declared(node, shapes)
    return settled


def _check_declared(node: Node, shapes: Sequence[Shape]) -> None:
    for tensor, shape in zip(node.outputs, shapes, strict=True):
        if shape != tensor.shape:
            raise ValueError(
                f"output {tensor!r} came out with shape {list(shape)}; "
                "shapes that depend on the values of a model's inputs are not supported"
            )
