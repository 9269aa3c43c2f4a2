"""The base class of all operators, their registry, and running one node on its reference."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol, TypeVar, dataclass_transform

import numpy as np

from litejit.graph import Node, Operation, Shape, Tensor, limits
from litejit.graph.frozen import frozen
from litejit.graph.memo import remember
from litejit.ops.checks import check_type, check_unpacked, require
from litejit.ops.dtypes import ANY, FLOAT32, SHORT_FLOATS, Types
from litejit.ops.fitting import Fit

Arrays = Sequence[Any]  # one array for each of a node's inputs, or None where that input is left out
Prepared = Callable[[Arrays], Sequence[np.ndarray]]  # from those to its outputs, as `evaluate` gives them
AxisMap = dict[tuple[int, int], int]  # from (an input's position, one of its axes) to an axis of the outputs
Order = tuple[int, ...]  # of a transposition: axis i of the result is axis order[i] of the source
Reordered = tuple["Operator", dict[int, tuple]]  # an operator, and new values for its parameters by position
MANY = sys.maxsize
ABOVE_RANK_4 = "a tensor of rank 5 or more"  # a key of `Operator.versions`
NUMPY_CALL = 2000  # what one turn of a Python loop over arrays adds to `Operator.work`
BAND = 2**15  # outputs that a large reference forms at a time, so that its temporaries stay in cache


class blame:
    """A context that puts the node's index and operator before the cause of any ValueError."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, ValueError):
            kind = limits.TooLarge if isinstance(error, limits.TooLarge) else ValueError
            raise kind(f"{self._node}: {error}") from error


def elements(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.size for tensor in tensors if tensor is not None)


def same_axes(axes: Iterable[int], position: int = 0) -> AxisMap:
    """These axes of an input are the same axes of the output."""
    return {(position, axis): axis for axis in axes}


def axes_besides(node: Node, axes: Iterable[int], position: int = 0) -> AxisMap:
    """All other axes of an input are the output's, in order. The output has or lacks all of the excepted ones."""
    rank = len(node.input(position).shape)
    others = sorted(set(range(rank)) - set(axes))
    if len(node.output.shape) == rank:
        return same_axes(others, position)
    return {(position, axis): place for place, axis in enumerate(others)}


def broadcast_axes(shapes: Mapping[int, Shape], result: Shape) -> AxisMap:
    """Inputs, by position, that line up with the result from their last axes. An axis that repeats has no entry."""
    return {
        (position, axis): axis + len(result) - len(shape)
        for position, shape in shapes.items()
        for axis, size in enumerate(shape)
        if size == result[axis - len(shape)]
    }


class Runner(Protocol):
    """What IF and WHILE need from whoever runs the graph."""

    def call(self, graph_index: int, arrays: Sequence[np.ndarray], transient: bool = False) -> list[np.ndarray]:
        """Run another graph of the module, and return outputs that later calls do not overwrite.

        `transient` says that the next call is likely to have other shapes.
        """


@frozen
class Operator(Operation):
    """What an operator means. A subclass has its options as fields, and defines `shapes` and `compute`.

    All else is a trait, which lets a pass or the quantizer do more with the operator. Each default promises nothing,
    so an operator that states no trait is slower to run but never wrong.
    """

    types: ClassVar[Types] = ANY  # of the input that carries the data
    data_input: ClassVar[int] = 0
    arity: ClassVar[tuple[int, int]] = (1, 1)  # the inputs that it needs, and the most that it takes
    parameters: ClassVar[tuple[int, ...]] = ()  # the inputs whose values, not only shapes, `shapes` reads
    pure: ClassVar[bool] = True  # it has no state and no randomness, so equal inputs give equal outputs
    options_table: ClassVar[str] = ""  # the schema's table of its options, if that is not named after it
    options_struct: ClassVar[tuple[str, ...]] = ()  # a custom operator's options, if they are a C struct of int32
    without_options: ClassVar[Mapping[str, Any]] = {}  # the options that TFLite does not take as 0 if there is no table
    sizes_itself: ClassVar[bool] = False  # only running it shows the shapes of its outputs; `shapes` gives the file's

    shape_inputs: ClassVar[tuple[int, ...]] = ()  # the parameters that decide nothing but the output's shape
    only_copies: ClassVar[bool] = False  # each output element is a copy of an element of the data input
    packs: ClassVar[bool] = False  # its outputs may have 4 or 2 bits, as it clamps to them or only moves such values
    quantizes_to: ClassVar[Types] = ()  # the types of TFLite's integer forms, which the quantizer may choose
    only_in_litert: ClassVar[Types] = ()  # those of them that tflite-runtime 2.14 lacks
    shares_scale: ClassVar[bool] = False  # those forms need one scale and zero point for all inputs and outputs
    output_range: ClassVar[tuple[float, float] | None] = None  # or that the output's 256 steps span just this range
    homogeneous: ClassVar[bool] = False  # f(g * x) = g * f(x) for a positive g of each channel that stays in place
    decides: ClassVar[bool] = False  # it picks among scores or makes them shares, so noise is measured before it
    # The first version of TFLite's kernel that takes a type of data input, or an option (by name) that is not 0.
    versions: ClassVar[Mapping[np.dtype | str, int]] = {}

    def infer(self, node: Node) -> list[Shape]:
        """Validate the node's types, shapes, options and quantization, and give the shapes of its outputs.

        While a parameter is known only at run time, this gives the shapes that the file declares, and `evaluate`
        validates the node and finds the real ones.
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
        if not (self.packs or self.only_copies):
            check_unpacked(*node.outputs)

    def late(self, node: Node) -> list[int]:
        """The positions of the parameters that are not constants."""
        return [at for at in self.parameters if (tensor := node.optional(at)) is not None and not tensor.constant]

    def shapes(self, node: Node) -> list[Shape]:
        """The checks and output shapes that are this operator's own."""
        raise NotImplementedError

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        """The reference of an operator with one output. Shorter floats arrive as float32."""
        raise NotImplementedError

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        """The reference in full, for an operator with several outputs, state or subgraphs to override."""
        widened = [x.astype(FLOAT32) if x is not None and x.dtype in SHORT_FLOATS else x for x in arrays]
        left_out = 0 if self.arity[1] == MANY else self.arity[1] - len(arrays)
        return [self.compute(node, widened + [None] * left_out)]

    def prepare(self, node: Node) -> Prepared | None:
        """What is quicker than `evaluate` for many calls, where no back end has a kernel, as for strings."""
        return None

    def axis_map(self, node: Node) -> AxisMap:
        """The axes along which the node can be cut into parts that are computed apart.

        Take an output axis and all the input axes that map to it, and cut each into n equal blocks. Then block i of
        the outputs is this operator applied to block i of those inputs, and to the whole of every other input.
        """
        return {}

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        """What makes `bucket`, the same node at larger sizes, give the only output of `node` in the corner of its own.

        The signatures of `node`'s inputs mark their open axes, and the shape of its output is not yet known. It is
        asked only if `axis_map` does not carry every open axis, or a parameter is computed from a shape.
        """
        return None

    def reordered(self, node: Node, order: Order) -> Reordered | None:
        """The operator that does the same once the output, and each input but its parameters, has this order."""
        return None

    def stateful(self, node: Node) -> bool:
        """Such nodes keep their order among themselves."""
        return not self.pure or any(tensor.variable for tensor in node.operands)

    def updates(self, node: Node) -> list[Tensor]:
        """The variables that it may write to."""
        return [] if self.pure else [tensor for tensor in node.operands if tensor.variable]

    def work(self, node: Node) -> int:
        """An upper bound on the time that the reference takes, in operations on one element."""
        return elements(node.inputs) * max(elements(node.outputs), NUMPY_CALL)

    def version(self, node: Node) -> int:
        """The first version of TFLite's kernel that has all that the node uses."""
        ends = [*filter(None, [node.optional(self.data_input)]), *node.outputs[:1]]
        used: list[np.dtype | str] = [tensor.dtype for tensor in ends[:1]]
        used += [option for option, value in vars(self).items() if value]
        used += [ABOVE_RANK_4 for tensor in ends if len(tensor.shape) > 4]
        return max((self.versions.get(feature, 1) for feature in used), default=1)


@frozen
class OnePass(Operator):
    """Its reference takes time in proportion to the sizes of its tensors."""

    def work(self, node: Node) -> int:
        return elements((*node.inputs, *node.outputs))


@frozen
class Elementwise(OnePass):
    """Each output element is a function of the input elements at its place. The inputs broadcast."""

    def axis_map(self, node: Node) -> AxisMap:
        inputs = dict(enumerate(map(node.input, range(len(node.inputs)))))
        if any(x.quantization and x.quantization.per_channel for x in (*inputs.values(), *node.outputs)):
            return {}
        return broadcast_axes({position: x.shape for position, x in inputs.items()}, node.output.shape)

    def reordered(self, node: Node, order: Order) -> Reordered | None:
        return (self, {}) if self.axis_map(node) else None


@frozen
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
        OPERATORS[name] = frozen(cls)
        return cls

    return declare


def evaluate(node: Node, arrays: Arrays, runner: Runner | None = None) -> list[np.ndarray]:
    """Run a specialized node on its reference. The results are C-contiguous and share no memory with `arrays`."""
    if node.op.parameters and (late := node.op.late(node)):
        node = settle(node, {position: np.asarray(arrays[position]) for position in late})
    if node.op.pure and not node.op.sizes_itself and not any(y.size for y in node.outputs):
        return [np.empty(y.shape, y.dtype) for y in node.outputs]
    with blame(node), np.errstate(all="ignore"):
        results = node.op.run(node, arrays, runner)
        outputs = [np.array(y, tensor.dtype, order="C") for y, tensor in zip(results, node.outputs, strict=True)]
        for tensor, y in zip(node.outputs, outputs, strict=True):
            if y.shape != tensor.shape and not node.op.sizes_itself:
                raise ValueError(f"output {tensor!r} came out with shape {list(y.shape)}")
    return outputs


def settle(node: Node, values: dict[int, np.ndarray]) -> Node:
    """The node with these values of its run-time parameters as constants, and the outputs that follow."""

    def make() -> Node:
        inputs = list(node.inputs)
        for position, value in values.items():
            inputs[position] = replace(node.input(position), data=value.copy(), variable=False)
        settled = replace(node, inputs=tuple(inputs))
        return with_shapes(settled, node.op.infer(settled))

    if all(x.dtype.kind == "i" and x.size <= 2 * limits.MAX_RANK for x in values.values()):  # sizes, which recur
        return remember(node, tuple((x.shape, x.tobytes()) for x in values.values()), make)
    return make()


def with_shapes(node: Node, shapes: Sequence[Shape]) -> Node:
    """The node with new output tensors of these shapes."""
    pairs = zip(node.outputs, shapes, strict=True)
    return replace(node, outputs=tuple(replace(y, shape=shape, data=None, variable=False) for y, shape in pairs))
