"""Comparisons, logic and selection."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from litejit.graph import STRING, Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import Arrays, AxisMap, Elementwise, Prepared, operator
from litejit.ops.binary import Binary
from litejit.ops.checks import broadcast, check_same_type, check_shape, check_type
from litejit.ops.dtypes import BFLOAT16, BOOL, BYTES, INT8, INT16, NUMBERS, QUANTIZED, VALUES, Types
from litejit.ops.fixed_point import Multiplier, rescale, split
from litejit.ops.quantization import centre


@frozen
class Comparison(Binary):
    """y = rescale(a << left_shift) compared with rescale(b << left_shift).

    8-bit values become real numbers with eight fraction bits, and int16 ones multiples of 2^-13 of the larger scale.
    """

    types = (*NUMBERS, BFLOAT16, BOOL)
    rescaled_types: ClassVar[Types] = QUANTIZED  # the stored values of all others are compared, whatever their scales

    def left_shift(self, node: Node) -> int:
        return 14 if node.input(0).dtype == INT16 else 8

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        scales = [float(node.input(i).quant.scale) for i in (0, 1)]
        unit = 2 * max(scales) if node.input(0).dtype == INT16 else 1
        return tuple(split(scale / unit if unit else 0) for scale in scales)

    def is_quantized(self, node: Node) -> bool:
        return node.input(0).dtype in self.rescaled_types and node.input(0).quantization is not None

    def check_types(self, node: Node) -> None:
        check_same_type(node.input(0), node.input(1))
        check_type(node.output, [BOOL])

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        if self.is_quantized(node):
            multipliers, shift = self.multipliers(node), self.left_shift(node)
            arrays = [rescale(centre(arrays[i], node.input(i)) << shift, *multipliers[i]) for i in (0, 1)]
        return self.function(*arrays)

    def prepare(self, node: Node) -> Prepared | None:
        function = self.function
        return (lambda arrays: [np.asarray(function(*arrays), order="C")]) if node.input().dtype == STRING else None

    def work(self, node: Node) -> int:
        """Two strings take as long as the shorter one, so either constant bounds it."""
        texts = next((x.value.flat for x in map(node.input, (0, 1)) if x.dtype == STRING and x.constant), ())
        return super().work(node) * (1 + max(map(len, texts), default=0))


@operator("EQUAL")
class Equal(Comparison):
    types = (*Comparison.types, STRING)
    rescaled_types = BYTES
    function = np.equal
    versions = {INT8: 2, STRING: 3, INT16: 4}


@operator("NOT_EQUAL")
class NotEqual(Comparison):
    types = Equal.types
    function = np.not_equal
    versions = {INT8: 2, STRING: 3}


@operator("LESS")
class Less(Comparison):
    rescaled_types = BYTES
    function = np.less
    versions = {INT8: 2}


@operator("LESS_EQUAL")
class LessEqual(Comparison):
    function = np.less_equal
    versions = {INT8: 2}


@operator("GREATER")
class Greater(Comparison):
    function = np.greater
    versions = {INT8: 2}


@operator("GREATER_EQUAL")
class GreaterEqual(Comparison):
    rescaled_types = BYTES
    function = np.greater_equal
    versions = {INT8: 2}


@operator("LOGICAL_AND")
class LogicalAnd(Binary):
    types = (BOOL,)
    function = np.logical_and


@operator("LOGICAL_OR")
class LogicalOr(Binary):
    types = (BOOL,)
    function = np.logical_or


@operator("SELECT_V2")
class SelectV2(Elementwise):
    """Takes a condition, the values where it holds and those where it does not. All three broadcast."""

    types = VALUES
    arity = (3, 3)
    data_input = 1
    quantizes_to = QUANTIZED
    shares_scale = True

    def condition_shape(self, node: Node) -> Shape:
        return node.input(0).shape

    def shapes(self, node: Node) -> list[Shape]:
        check_type(node.input(0), [BOOL])
        check_same_type(node.input(1), node.input(2), node.output)
        return [broadcast([self.condition_shape(node), node.input(1).shape, node.input(2).shape])]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.where(arrays[0].reshape(self.condition_shape(node)), arrays[1], arrays[2])


@operator("SELECT")
class Select(SelectV2):
    """The values have one shape, and a condition that is a vector chooses along their first axis."""

    versions = {INT8: 2}

    def condition_shape(self, node: Node) -> Shape:
        condition, values = node.input(0).shape, node.input(1).shape
        if node.input(1).size != 1:
            check_shape(node.input(2), values)
        return condition + (1,) * (len(values) - 1) if len(condition) == 1 else condition

    def axis_map(self, node: Node) -> AxisMap:
        by_row = self.condition_shape(node) != node.input(0).shape
        return {} if by_row else super().axis_map(node)
