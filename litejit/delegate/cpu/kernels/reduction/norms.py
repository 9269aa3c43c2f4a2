"""Layer norm, RMS norm and L2_NORMALIZATION."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, f32, fma, i32, i64, maximum
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.reduction.normalization import (
    ByRow,
    Normalize,
    NormalizeStep,
    Row,
    Rows,
    Term,
    layout_of,
)
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.rescale import ON_I64, rounding_shift
from litejit.delegate.formulas.storage import zero_point
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import FLOATS
from litejit.ops.transcendental import inverse_sqrt
from litejit.passes.norms import RowNorm


def _sum_of_squares(rows: Rows, values: ByRow) -> Vec:
    def squares(row: Row) -> Term:
        value = values(row)
        return lambda index: (x := value(index)) * x

    return rows.total(squares)


@frozen
class FloatNorm(Normalize):
    """Of a `RowNorm`. Takes its share and its epsilon, and then any gamma and beta for each value."""

    centred: bool
    affine: bool
    cycles = 0.3

    def prepare(self, rows: Rows, parameters: Ptr) -> ByRow:
        share, epsilon = parameters.load(f32), (parameters + 4).load(f32)
        means = rows.keep(rows.total(lambda row: row.load) / rows.count.to(f32)) if self.centred else None

        def centred(row: Row) -> Term:
            mean = means(row) if means else None
            return row.load if mean is None else lambda index: row.load(index) - mean

        inverses = rows.keep(maths.rsqrt(_sum_of_squares(rows, centred) * share + epsilon))

        def results(row: Row) -> Term:
            value, inverse = centred(row), inverses(row)

            def result(index: Vec) -> Vec:
                normal, gamma = value(index) * inverse, parameters + 8 + index * 4
                if not self.affine:
                    return normal
                return fma(normal, gamma.load(f32, self.lanes), (gamma + rows.count * 4).load(f32, self.lanes))

            return result

        return results


@frozen
class FloatL2(Normalize):
    cycles = 0.3

    def prepare(self, rows: Rows, parameters: Ptr) -> ByRow:
        inverses = rows.keep(1 / maximum(_sum_of_squares(rows, lambda row: row.load).apply("sqrt"), 1e-6))

        def results(row: Row) -> Term:
            inverse = inverses(row)
            return lambda index: row.load(index) * inverse

        return results


@frozen
class ByteL2(Normalize):
    """Takes the stored zero point."""

    unsigned: bool  # the tensor's own type, for which the reference shifts before it multiplies

    def prepare(self, rows: Rows, parameters: Ptr) -> ByRow:
        def centred(row: Row) -> Term:
            return lambda index: row.load(index).to(i32) - parameters.load(i32)

        early = 7 * self.unsigned
        mantissas, exponents = (part.to(i32) for part in inverse_sqrt(_sum_of_squares(rows, centred).to(i64), ON_I64))
        exponents += 7 - early
        factors, lefts, rights = map(rows.keep, (mantissas, maximum(exponents, 0) + early, maximum(-exponents, 0)))

        def results(row: Row) -> Term:
            factor, left, right = (part(row).splat(rows.isa.lanes) for part in (factors, lefts, rights))

            def result(index: Vec) -> Vec:
                values = centred(row)(index).part(0, rows.isa.lanes) << left
                scaled = rounding_shift(rows.isa.high_multiply(values, factor), right).part(0, self.lanes)
                return scaled.clamp(-128, 127) + (0 if self.target.signed else 128)

            return result

        return results


@lowers(ops.L2Normalization, RowNorm)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    return [NormalizeStep(node, *_choose(node, context))]


def _choose(node: Node, context: Context) -> tuple[Normalize, np.ndarray]:
    op, x, layout = node.op, node.input(), layout_of(node, context, any_order=isinstance(node.op, RowNorm))
    if isinstance(op, RowNorm):
        parameters = np.append([op.share, op.epsilon], () if op.affine is None else op.affine).astype(np.float32)
        return FloatNorm(*layout, op.centred, op.affine is not None), parameters
    if x.dtype in FLOATS:
        return FloatL2(*layout), np.zeros(1)
    return ByteL2(*layout, x.dtype.kind == "u"), np.array(zero_point(x, layout[0]), np.int32)
