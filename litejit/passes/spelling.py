"""The custom attention operator of older language models, written in the operators that newer ones use."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Node, Shape, Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.ops.genai import ScaledDotProductAttention
from litejit.passes.regions import transpose


def spell_out_attention(node: Node) -> list[Node]:
    if not isinstance(node.op, ScaledDotProductAttention):
        return [node]
    nodes, logits, (_, _, groups, depth) = list[Node](), node.op.logits_shape(node), node.input(1).shape
    batch, heads, tokens, keys = logits

    def apply(op: ops.Operator, shape: Shape, *inputs: Tensor | float) -> Tensor:
        tensors = (x if isinstance(x, Tensor) else Tensor("", FLOAT32, (), data=np.array(x, FLOAT32)) for x in inputs)
        nodes.append(Node(op, tuple(tensors), (Tensor(node.output.name, FLOAT32, shape),)))
        return nodes[-1].output

    def reshape(x: Tensor, *shape: int) -> Tensor:
        return apply(ops.Reshape(new_shape=shape), shape, x)

    def by_group(x: Tensor) -> Tensor:
        _, rows, own, _ = x.shape
        nodes.append(transpose(x, (0, 2, 1, 3), Tensor(x.name, FLOAT32, (batch, own, rows, depth))))
        return reshape(nodes[-1].output, batch, groups, own // groups, rows, depth)

    q, k, v = (by_group(node.input(position)) for position in range(3))
    q = apply(ops.Mul(), q.shape, q, node.op.scale or 1 / math.sqrt(depth))
    y = reshape(apply(ops.BatchMatmul(adj_y=True), (*q.shape[:-1], keys), q, k), *logits)
    if cap := node.op.logit_cap:
        y = apply(ops.Mul(), logits, apply(ops.Tanh(), logits, apply(ops.Div(), logits, y, cap)), cap)
    if mask := node.optional(3):
        y = apply(ops.Add(), logits, y, mask)
    y = reshape(apply(ops.Softmax(beta=1), logits, y), *q.shape[:-1], keys)
    y = reshape(apply(ops.BatchMatmul(), q.shape, y, v), batch, heads, tokens, depth)
    return [replace(part, index=node.index) for part in (*nodes, transpose(y, (0, 2, 1, 3), node.output))]
