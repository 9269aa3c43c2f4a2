"""The LSTM operators: where each has its tensors, and which arithmetic it uses."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import Arrays, Operator, Runner, operator
from litejit.ops.dtypes import FLOAT32, INT8, UINT8, Types
from litejit.ops.recurrent import basic
from litejit.ops.recurrent.base import Recurrent, Step, both_ways
from litejit.ops.recurrent.integer import IntegerCell
from litejit.ops.recurrent.integer_8x8_8 import INTERMEDIATES, ByteCell
from litejit.ops.recurrent.parts import Gate, Parts

_NONE = (None,) * 4


def _parts(x: Any, layer: Arrays, states: Arrays, norms: Arrays = _NONE, auxiliary: Arrays = _NONE) -> Parts:
    """`layer` has four weights, four recurrent weights, three peepholes, four biases, a projection and its bias."""
    peepholes = layer[8], layer[9], None, layer[10]
    gates = tuple(map(Gate, layer[:4], layer[4:8], peepholes, layer[11:15], norms, auxiliary))
    return Parts(x, gates, layer[15], layer[16], states[0], states[1])


@frozen
class ForwardLstm(Recurrent):
    """Takes the input, the 17 tensors of a layer, the output and cell states, and perhaps four gates' gains.

    The fused activation is that of the cell. The integer forms always use tanh.
    """

    types: ClassVar[Types] = (FLOAT32, INT8)
    arity = (1, 24)
    weights_input = 2
    required = (2, 3, 4, 18, 19)
    cell_clip: float = 0.0
    proj_clip: float = 0.0

    def arrange(self, inputs: Arrays) -> list[Parts]:
        return [_parts(inputs[0], inputs[1:18], inputs[18:20], inputs[20:24])]

    def step(self, node: Node, tensors: Parts) -> Step:
        if tensors.x.dtype == FLOAT32:
            return super().step(node, tensors)
        cell = ByteCell if len(node.intermediates) == INTERMEDIATES else IntegerCell
        return cell.of(node, tensors, self.cell_clip, self.proj_clip).step


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM")
class UnidirectionalSequenceLstm(ForwardLstm):
    time_major: bool = False
    diagonal_recurrent_tensors: bool = False  # TFLite ignores this option, and goes by the weights' rank


class LstmKernel(IntEnum):
    FULL = 0
    BASIC = 1  # see the module `basic`


@operator("LSTM")
class Lstm(ForwardLstm):
    """One step."""

    types = (FLOAT32, INT8, UINT8)
    rank = 2
    versions = {"kernel_type": 2, "asymmetric_quantize_inputs": 4}
    hybrid_version = 3
    kernel_type: LstmKernel = LstmKernel.FULL

    @property
    def basic(self) -> bool:
        return self.kernel_type == LstmKernel.BASIC

    def shapes(self, node: Node) -> list[Shape]:
        return basic.shapes(node) if self.basic else super().shapes(node)

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        return basic.run(node, arrays) if self.basic else super().run(node, arrays, runner)

    def work(self, node: Node) -> int:
        return Operator.work(self, node) if self.basic else super().work(node)


@operator("BIDIRECTIONAL_SEQUENCE_LSTM")
class BidirectionalSequenceLstm(Recurrent):
    """Takes the input, a layer each way, their states, and perhaps an auxiliary input with weights each way."""

    arity = (1, 48)
    weights_input = 2
    required = (2, 3, 4, 19, 20, 21, 35, 36, 37, 38)
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    time_major: bool = True
    merge_outputs: bool = False

    def arrange(self, inputs: Arrays) -> list[Parts]:
        forward = _parts(inputs[0], inputs[1:18], inputs[35:37], auxiliary=inputs[40:44])
        backward = _parts(inputs[0], inputs[18:35], inputs[37:39], auxiliary=inputs[44:48])
        return both_ways(forward, backward, inputs[39])
