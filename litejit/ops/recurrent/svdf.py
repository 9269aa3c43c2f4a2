"""SVDF, a low-rank convolution over time that is fed one frame for each call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import Arrays, Runner, operator
from litejit.ops.checks import check_filled, check_quantized, check_rank, check_shape, check_type, require
from litejit.ops.dtypes import FLOAT32, INT8, INT16, INT32, INT64
from litejit.ops.fixed_point import Multiplier, rescale, saturate, split
from litejit.ops.fused import Activation
from litejit.ops.quantization import centre, store
from litejit.ops.recurrent.base import Stateful, check_float_types, real_weights
from litejit.ops.recurrent.integer import dot
from litejit.ops.recurrent.parts import check_state


@operator("SVDF")
class Svdf(Stateful):
    """Takes the input, feature weights [filters, depth], time weights [filters, memory], a bias and the state.

    The state has each filter's latest features, oldest first. An output is the sum of `rank` neighbouring filters'
    features times their time weights. As in TFLite, the integer form leaves its RELU to the output's range.
    """

    types = (FLOAT32, INT8)
    arity = (3, 5)
    versions = {INT8: 3, "asymmetric_quantize_inputs": 4}
    fused_activation_function: Activation = Activation.RELU
    rank: int = 1

    def multipliers(self, node: Node) -> tuple[Multiplier, Multiplier]:
        """Those of the integer form: to the state, and to the output."""
        x, features, time, state = (node.input(position).quant.scale for position in (0, 1, 2, 4))
        return split(x * features / state), split(state * time / node.output.quant.scale)

    def shapes(self, node: Node) -> list[Shape]:
        x, features, time, bias, state = node.input(0), node.input(1), node.input(2), node.optional(3), node.input(4)
        check_rank(x, 2)
        check_rank(time, 2)
        check_filled(x, time)
        filters = time.shape[0]
        check_shape(features, (filters, x.shape[1]))
        require(self.rank > 0 and filters % self.rank == 0, f"its rank {self.rank} does not divide {filters} filters")
        if bias:
            check_shape(bias, (filters // self.rank,))
        check_state(state, x.shape[0], time.size)
        if x.dtype == FLOAT32:
            check_float_types([features, time], [bias, state, node.output])
        else:
            for tensor, dtype in (features, INT8), (time, INT16), (bias, INT32), (state, INT16), (node.output, INT8):
                if tensor:
                    check_type(tensor, [dtype])
                    check_quantized(x, tensor)
            linear = self.fused_activation_function in (Activation.NONE, Activation.RELU)
            require(linear, f"its integer form cannot apply {Activation(self.fused_activation_function).name}")
        return [(x.shape[0], filters // self.rank)]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        x, features, time, bias, kept = arrays
        bias = 0 if bias is None else bias

        def advance(newest: np.ndarray, weights: np.ndarray) -> np.ndarray:
            state = np.dstack([kept.reshape(len(x), *time.shape)[..., 1:], newest])
            kept[...] = state.reshape(kept.shape)
            return (state * weights).reshape(*node.output.shape, -1).sum(2) + bias

        if x.dtype == FLOAT32:
            return [self.activate(advance(self.dot(x, node.input(1), features), real_weights(node.input(2), time)))]
        to_state, to_output = self.multipliers(node)
        newest = saturate(rescale(dot(centre(x, node.input()), features), *to_state), 16)
        return [store(rescale(advance(newest, time.astype(INT64)), *to_output), node.output)]

    def work(self, node: Node) -> int:
        return node.input().shape[0] * (node.input(1).size + node.input(2).size)
