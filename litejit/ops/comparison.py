"""Comparisons, logic and selection."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import (
    Arrays,
    AxisMap,
    Elementwise,
    operator,
)
from litejit.ops.binary import Binary
from litejit.ops.checks import broadcast, check_quantized, check_same_type, check_shape, check_type
from litejit.ops.dtypes import BOOL, BYTES, FLOATS, INDICES, INT8
from litejit.ops.fixed_point import Multiplier, rescale, split
from litejit.ops.quantization import centre


@dataclass(frozen=True)
class Comparison(Binary):
    """Quantized inputs are compared as real numbers with eight fraction bits."""

    types = (*FLOATS, *BYTES, *INDICES, BOOL)

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        return split(node.input(0).quant.scale), split(node.input(1).quant.scale)

    def is_quantized(self, node: Node) -> bool:
        return node.input(0).dtype in BYTES and node.input(0).quantization is not None

    def shapes(self, node: Node) -> list[Shape]:
        a, b = node.input(0), node.input(1)
        check_same_type(a, b)
        check_type(node.output, [BOOL])
        if self.is_quantized(node):
            check_quantized(a, b)
            self.multipliers(node)
        return [broadcast([a.shape, b.shape])]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        if self.is_quantized(node):
            multipliers = self.multipliers(node)
            arrays = [rescale(centre(arrays[i], node.input(i)) << 8, *multipliers[i]) for i in (0, 1)]
        return self.function(*arrays)


@operator("EQUAL")
class Equal(Comparison):
    function = np.equal
    versions = {INT8: 2}


@operator("NOT_EQUAL")
class NotEqual(Comparison):
    function = np.not_equal
    versions = {INT8: 2}


@operator("LESS")
class Less(Comparison):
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

    arity = (3, 3)
    data_input = 1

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
