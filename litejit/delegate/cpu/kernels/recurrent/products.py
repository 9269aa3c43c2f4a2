"""Matrices times one vector, a block of rows at a time, and the staging of that vector."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, f32, i16
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.hybrid import DEEPEST
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.formulas.storage import restore
from litejit.graph import Tensor, is_8_bit
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, power_below, round_up
from litejit.ops.dtypes import INT8


def by_block(rows: Sequence[np.ndarray], lanes: int) -> np.ndarray:
    """Arrays whose first axis is the cell, padded with zeros, as [block, array, lane, ...]."""
    stacked = np.zeros((len(rows), round_up(len(rows[0]), lanes), *rows[0].shape[1:]), rows[0].dtype)
    stacked[:, : len(rows[0])] = rows
    return stacked.reshape(len(rows), -1, lanes, *rows[0].shape[1:]).swapaxes(0, 1)


def transfer(isa: Isa, source: Ptr, before: Type, target: Ptr, after: Type, count: int) -> None:
    lanes = min(isa.lanes, power_below(count))
    with tiles(source.k, count, lanes) as at:
        value = (source + at * before.size).load(before, lanes)
        if before.size == 1:
            value = restore(value, after if after.size == 1 else isa.byte)
        (target + at * after.size).store(value.to(after))


def stage_centred(isa: Isa, source: Ptr, stored: Type, own: Type, zero: Vec, target: Ptr, count: int) -> None:
    """Bytes less their zero point, as i16."""
    lanes = min(isa.lanes, power_below(count))
    with tiles(source.k, count, lanes) as at:
        (target + 2 * at).store(restore((source + at).load(stored, lanes), own).to(i16) - zero.to(i16))


@frozen
class Gemv:
    """`count` matrices times one vector of `depth` inputs, for a block of `lanes` rows of each."""

    dot: Dot
    lanes: int
    count: int
    depth: int
    scaled: bool  # integer sums stand for floats; the inputs' scale lies at `SCALE` from them

    SCALE = -8

    def pack(self, matrices: Sequence[np.ndarray], biases: Sequence[np.ndarray], scales: Sequence[float]) -> np.ndarray:
        """For each block: the biases, the weights in the order in which `sums` reads them, and any scales."""
        dot = self.dot
        weights = by_block([np.pad(matrix, [(0, 0), (0, -self.depth % dot.depth)]) for matrix in matrices], self.lanes)
        weights = weights.reshape(len(weights), self.count * self.lanes, -1, dot.depth).swapaxes(1, 2)
        parts = [by_block(biases, self.lanes).astype(self.result.dtype), weights.astype(dot.weights.dtype)]
        parts += [np.tile(np.array(scales, np.float32), (len(weights), 1))] * self.scaled
        return np.hstack([np.ascontiguousarray(part).reshape(len(weights), -1).view(np.uint8) for part in parts])

    @property
    def result(self) -> Type:
        return f32 if self.scaled else self.dot.accumulator

    def sums(self, k: Function, packed: Ptr, block: Vec, inputs: Ptr) -> list[Vec]:
        dot, lanes, groups = self.dot, self.lanes, ceil_div(self.depth, self.dot.depth)
        bias_size, size = lanes * dot.accumulator.size, lanes * dot.depth * dot.weights.size
        scales_at = self.count * (bias_size + groups * size)
        packed += block * (scales_at + 4 * self.count * self.scaled)
        biases = [(packed + at * bias_size).load(self.result, lanes) for at in range(self.count)]
        sums = [Var(k.constant(dot.accumulator, 0, lanes) if self.scaled else bias) for bias in biases]
        with k.loop(groups) as group:
            x = dot.broadcast(inputs + group * dot.group_size, lanes)
            weights = packed + self.count * bias_size + group * (self.count * size)
            for at, total in enumerate(sums):
                total.value = dot.accumulate(total.value, x, (weights + at * size).load(dot.weights, lanes * dot.depth))
        if not self.scaled:
            return [total.value for total in sums]
        scales = ((packed + scales_at + 4 * at).load(f32) * (inputs + self.SCALE).load(f32) for at in range(self.count))
        return [total.value.to(f32) * scale + bias for total, scale, bias in zip(sums, scales, biases, strict=True)]


def matrix(weights: Tensor, bias: Tensor | None, zero: int) -> tuple[np.ndarray, np.ndarray, float]:
    """For `Gemv.pack`: the weights, a bias that also takes the inputs' stored zero off, and the weights' scale."""
    values, scale = (weights.value.view(INT8), float(weights.quant.scale)) if is_8_bit(weights) else (weights.value, 1)
    given = np.zeros(len(values), np.int32) if bias is None else bias.value
    return values, given - zero * values.sum(1, np.int64) if zero else given, scale


def refusal(constants: Sequence[Tensor], matrices: Sequence[Tensor]) -> str | None:
    """Why a layer with these weights cannot be compiled, if it cannot."""
    if not all(tensor.constant for tensor in constants):
        return "its weights are known only at run time"
    if len(set(map(is_8_bit, matrices))) > 1:
        return "only some of its weights are quantized"
    deep = is_8_bit(matrices[0]) and max(tensor.shape[1] for tensor in matrices) > DEEPEST
    return "its sums could pass 32 bits" if deep else None
