"""STABLEHLO_RNG_BIT_GENERATOR."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.sizes import ceil_div
from litejit.ops.base import Arrays, OnePass, Runner, operator
from litejit.ops.checks import check_rank, check_same_type, check_type, require
from litejit.ops.dtypes import INDICES, UINT32, UINT64
from litejit.ops.random_bits import philox, threefry


class Algorithm(IntEnum):
    DEFAULT = 0  # Philox
    PHILOX = 1
    THREEFRY = 2


@operator("STABLEHLO_RNG_BIT_GENERATOR")
class RngBitGenerator(OnePass):
    """Takes a state, and gives the next state and random bits in the shape that the file declares.

    The state is a key and a counter. Philox's counter has an upper half too: a third value, or else the key.
    """

    types = (UINT64,)
    algorithm: Algorithm = Algorithm.DEFAULT

    def shapes(self, node: Node) -> list[Shape]:
        state, lengths = node.input(), [2] if self.algorithm == Algorithm.THREEFRY else [2, 3]
        require(len(node.outputs) == 2, f"it has {len(node.outputs)} outputs, not 2")
        check_rank(state, 1)
        require(state.size in lengths, f"its state {state!r} must hold {' or '.join(map(str, lengths))} values")
        check_same_type(state, node.output)
        check_type(node.outputs[1], (*INDICES, UINT32, UINT64))
        return [state.shape, node.outputs[1].shape]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        state, bits = arrays[0].copy(), node.outputs[1]
        generate, width = (threefry, 1) if self.algorithm == Algorithm.THREEFRY else (philox, 2)
        count = ceil_div(bits.nbytes, width * UINT64.itemsize)
        counters = np.full((count, width), state[2 % len(state)], UINT64)
        counters[:, 0] = state[1] + np.arange(count, dtype=UINT64)
        words = generate(counters.view(UINT32), state[:1].view(UINT32))
        state[1:2] += np.uint64(count)
        return [state, words.ravel().view(bits.dtype)[: bits.size].reshape(bits.shape)]

    def work(self, node: Node) -> int:
        return 64 * super().work(node)
