"""The random operators. With a seed they give TFLite's stream, and each call goes on where the last stopped."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.graph import Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops.base import NUMPY_CALL, Arrays, Operator, Runner, elements, operator
from litejit.ops.checks import check_outputs, check_rank, check_shape, check_type, integers, require
from litejit.ops.dtypes import FLOAT32, FLOAT64, INDICES, INT64, UINT32
from litejit.ops.random_bits import philox

BLOCK = 4  # the words that the generator gives for each value of its counter
LEAST_UNIFORM = 1e-7  # that a logarithm is taken of


@frozen
class Sampling(Operator):
    """`passes.variables` gives a seeded node one more input: a variable that counts the blocks used so far."""

    pure = False
    options_table = "RandomOptions"
    seed: int = 0
    seed2: int = 0  # if both are 0, the system gives a new seed for each call

    def output_shape(self, node: Node) -> Shape:
        raise NotImplementedError

    def words(self, node: Node) -> int:
        """How many a call takes."""
        return node.output.size

    def blocks(self, node: Node) -> int:
        """How far a call moves the counter."""
        return ceil_div(self.words(node), BLOCK)

    def sample(self, node: Node, arrays: Arrays, words: np.ndarray) -> np.ndarray:
        """The outputs in order, with perhaps a few to spare, from whole blocks of words."""
        raise NotImplementedError

    @property
    def seeds(self) -> np.ndarray:
        """TFLite keeps 32 bits of each, and extends their signs."""
        return np.array([self.seed, self.seed2], INT64).astype(np.int32).astype("<i8")

    @property
    def seeded(self) -> bool:
        return bool(self.seeds.any())

    def counter(self, node: Node) -> Tensor | None:
        return node.optional(self.arity[0])

    def check_inputs(self, node: Node) -> None:
        super().check_inputs(node)
        require(node.outputs, "it has no output")
        if counter := self.counter(node):
            require(counter.variable, f"its counter {counter!r} is not a variable")
            check_type(counter, [INT64])
            check_shape(counter, (1,))

    def shapes(self, node: Node) -> list[Shape]:
        return [self.output_shape(node)]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        count = ceil_div(self.words(node), BLOCK)
        if self.seeded:
            used = arrays[self.arity[0]] if self.counter(node) else np.zeros(1, INT64)
            counters = np.stack(np.broadcast_arrays(used + np.arange(count), self.seeds[1]), 1).astype("<i8")
            words = philox(counters.view("<u4"), self.seeds[:1].view("<u4"))
            used += self.blocks(node)
        else:
            words = np.random.default_rng().integers(2**32, size=(count, BLOCK), dtype=UINT32)
        return [self.sample(node, arrays, words.ravel())[: node.output.size].reshape(node.output.shape)]

    def work(self, node: Node) -> int:
        return 100 * (NUMPY_CALL + elements((*node.inputs, *node.outputs)))


@operator("RANDOM_UNIFORM")
class RandomUniform(Sampling):
    """Takes a shape, and gives floats in [0, 1)."""

    types = INDICES
    arity = (1, 2)
    parameters = (0,)

    def output_shape(self, node: Node) -> Shape:
        check_rank(node.input(), 1)
        check_outputs(node, FLOAT32)
        return tuple(integers(node.input()))

    def sample(self, node: Node, arrays: Arrays, words: np.ndarray) -> np.ndarray:
        return (words % 2**23).astype(FLOAT32) * np.float32(2**-23)


@operator("RANDOM_STANDARD_NORMAL")
class RandomStandardNormal(RandomUniform):
    """The Box-Muller transform of pairs of uniform values."""

    def sample(self, node: Node, arrays: Arrays, words: np.ndarray) -> np.ndarray:
        first, second = super().sample(node, arrays, words).reshape(-1, 2).T
        radius = np.sqrt(-2 * np.log(np.maximum(first, np.float32(LEAST_UNIFORM))))
        angle = np.float32(2 * np.pi) * second
        return np.stack([np.sin(angle) * radius, np.cos(angle) * radius], 1).ravel()


@operator("MULTINOMIAL")
class Multinomial(Sampling):
    """Takes rows of logits and a count, and draws that many classes for each row from those with finite logits."""

    types = (FLOAT32,)
    arity = (2, 3)
    parameters = (1,)
    decides = True

    def output_shape(self, node: Node) -> Shape:
        check_rank(node.input(), 2)
        require(node.input().shape[1], "it has no class to draw")
        check_type(node.output, INDICES)
        return node.input().shape[0], *integers(node.input(1), 1)

    def words(self, node: Node) -> int:
        return 2 * node.output.size

    def blocks(self, node: Node) -> int:
        """TFLite skips far more than it uses."""
        rows, draws = node.output.shape
        return 512 * rows * round_up(draws, BLOCK)

    def sample(self, node: Node, arrays: Arrays, words: np.ndarray) -> np.ndarray:
        finite = np.isfinite(arrays[0])
        logits = np.where(finite, arrays[0], -np.inf).astype(FLOAT64)
        totals = np.cumsum(np.where(finite, np.exp(logits - logits.max(1, keepdims=True)), 0), 1)
        high, low = words[: self.words(node)].astype(INT64).reshape(-1, 2).T
        targets = ((high % 2**20 << 32 | low) * 2.0**-52).reshape(node.output.shape) * totals[:, -1:]
        # Complex numbers sort by their real parts first, so one search serves all rows.
        rows = np.arange(len(totals))[:, None]
        places = np.searchsorted((rows + 1j * totals).ravel(), rows + 1j * targets, "right")
        return (places - rows * totals.shape[1]).ravel()
