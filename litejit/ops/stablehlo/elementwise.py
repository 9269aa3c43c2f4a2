"""Arithmetic on two tensors of one shape. Integers wrap."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops import binary, comparison
from litejit.ops.base import Arrays, Elementwise, Operator, operator
from litejit.ops.checks import check_same_type, check_shape
from litejit.ops.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INDICES, INTEGERS, Types

ORDERED: Types = (*INTEGERS, *FLOATS, FLOAT64, BOOL)
_UNSCALED: Types = (FLOAT32, *INDICES)


@frozen
class Pairwise(Elementwise):
    types = ORDERED
    arity = (2, 2)
    function: ClassVar[np.ufunc]
    equivalents: ClassVar[Mapping[np.dtype, Operator]] = {}  # TFLite's own operator, for the types where it is the same

    def shapes(self, node: Node) -> list[Shape]:
        check_same_type(node.input(0), node.input(1), node.output)
        check_shape(node.input(1), node.input(0).shape)
        return [node.input().shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return self.function(*arrays)


@operator("STABLEHLO_ADD")
class Add(Pairwise):
    function = np.add
    equivalents = dict.fromkeys(_UNSCALED, binary.Add())


@operator("STABLEHLO_MULTIPLY")
class Multiply(Pairwise):
    function = np.multiply
    equivalents = dict.fromkeys(_UNSCALED, binary.Mul())


@operator("STABLEHLO_MAXIMUM")
class Maximum(Pairwise):
    function = np.maximum
    equivalents = dict.fromkeys(_UNSCALED, binary.Maximum())


@operator("STABLEHLO_MINIMUM")
class Minimum(Pairwise):
    function = np.minimum
    equivalents = dict.fromkeys(_UNSCALED, binary.Minimum())


@operator("STABLEHLO_AND")
class And(Pairwise):
    types = (*INTEGERS, BOOL)
    function = np.bitwise_and
    equivalents = {BOOL: comparison.LogicalAnd()}


@operator("STABLEHLO_SHIFT_LEFT")
class ShiftLeft(Pairwise):
    """A count that is negative, or as large as the type's width, gives 0."""

    types = INTEGERS
    function = np.left_shift
