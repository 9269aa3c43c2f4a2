"""The custom operators of older language models, which newer files write as composites."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from litejit.graph import Node, Shape, limits
from litejit.ops.base import Arrays, OnePass, Operator, Runner, operator
from litejit.ops.checks import (
    broadcast,
    check_filled,
    check_indices,
    check_rank,
    check_same_type,
    check_shape,
    check_type,
    require,
)
from litejit.ops.dtypes import FLOAT32, INT32


@operator("odml.scaled_dot_product_attention")
class ScaledDotProductAttention(Operator):
    """softmax(scale * Q K' + mask) V, for Q, K and V as [batch, tokens, heads, depth].

    Neighbouring heads of Q share a head of K and V. A cap c turns each logit into c * tanh(logit / c) before the mask.
    """

    types = (FLOAT32,)
    arity = (3, 4)
    scale: float = 0.0  # 0 means 1 / sqrt(depth)
    logit_cap: float = 0.0  # 0 means none

    def logits_shape(self, node: Node) -> Shape:
        batch, tokens, heads, _ = node.input().shape
        return batch, heads, tokens, node.input(1).shape[1]

    def shapes(self, node: Node) -> list[Shape]:
        query, key, value = map(node.input, range(3))
        check_same_type(*filter(None, node.inputs), node.output)
        check_rank(query, 4)
        check_rank(key, 4)
        check_filled(query, key)
        check_shape(key, (query.shape[0], *key.shape[1:3], query.shape[3]))
        check_shape(value, key.shape)
        require(query.shape[2] % key.shape[2] == 0, f"the heads of {query!r} cannot share those of {key!r}")
        logits = self.logits_shape(node)
        limits.check_shape(logits, FLOAT32, "the tensor of its logits")
        if mask := node.optional(3):
            require(broadcast([mask.shape, logits]) == logits, f"mask {mask!r} does not fit logits of {list(logits)}")
        return [query.shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        query, key, value = (x.swapaxes(1, 2) for x in arrays[:3])
        groups, depth = key.shape[:2], key.shape[3]
        scaled = query * np.float32(self.scale or 1 / math.sqrt(depth))
        logits = (scaled.reshape(*groups, -1, depth) @ key.swapaxes(2, 3)).reshape(self.logits_shape(node))
        if self.logit_cap:
            logits = np.tanh(logits / self.logit_cap) * self.logit_cap
        if arrays[3] is not None:
            logits += arrays[3]
        shares = np.exp(logits - logits.max(-1, keepdims=True))
        shares /= shares.sum(-1, keepdims=True)
        return (shares.reshape(*groups, -1, key.shape[2]) @ value).reshape(query.shape).swapaxes(1, 2)

    def work(self, node: Node) -> int:
        return math.prod(self.logits_shape(node)) * (2 * node.input().shape[3] + 16)


@operator("odml.update_external_kv_cache")
class UpdateExternalKvCache(OnePass):
    """Takes caches of keys and values as [1, positions, heads, depth], positions, and the new keys and values.

    Where the positions first fall, the rest are padding.
    """

    types = (FLOAT32,)
    arity = (5, 5)

    def shapes(self, node: Node) -> list[Shape]:
        keys, values, positions, new_keys, new_values = map(node.input, range(5))
        check_same_type(keys, values, new_keys, new_values, *node.outputs)
        check_type(positions, [INT32])
        check_rank(positions, 1)
        check_rank(keys, 4)
        for tensors, count in ((keys, values), keys.shape[1]), ((new_keys, new_values), positions.size):
            for tensor in tensors:
                check_shape(tensor, (1, count, *keys.shape[2:]))
        return [keys.shape] * 2

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        positions, caches = arrays[2], [cache.copy() for cache in arrays[:2]]
        used = np.logical_and.accumulate(positions >= np.maximum.accumulate(np.maximum(positions, -1)))
        check_indices(positions[used], caches[0].shape[1])
        for cache, new in zip(caches, arrays[3:], strict=True):
            cache[:, positions[used]] = new[:, used]
        return caches
