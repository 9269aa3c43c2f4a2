"""8-bit SOFTMAX on whole vectors of bytes, for rows that are long enough to repay a table of their own.

A value's result depends only on its distance below the row's maximum, and on the row's sum of powers. A power has 20
bits, so it is looked up as three bytes, from tables that end where their entries become zero. The row's results are
then worked out once for each distance that can give more than zero, and looked up too.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, i8, i16, i32, maximum, minimum, u8, u16
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels.reduction.batches import BATCH, Batch, Kept, batches
from litejit.delegate.formulas.rescale import reciprocal
from litejit.delegate.formulas.storage import restore
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.graph.memo import remember
from litejit.graph.sizes import power_above
from litejit.ops.fixed_point import rounding_shift

_CHUNK = 64  # vectors, whose bytes add up within 15 bits for each pair of lanes
_PLANES, _POWERS, _LASTS = 0, 3 * 256, 7 * 256  # where these lie among the parameters
_ONE, _HUGE = 19, 29  # a sum of powers is at least 2^_ONE, and from 2^_HUGE on all the results are zero


def _reach(nonzero: np.ndarray) -> int:
    """The entries of a falling table, up to its first zero."""
    return min(int(nonzero.sum()) + 1, 256)


@frozen
class RowSoftmax:
    sizes: tuple[int, ...]  # of the tables of the low, middle and high bytes of a power, and of the results
    batch: int = BATCH

    @classmethod
    def of(cls, node: Node[ops.Softmax], isa: Isa) -> tuple[RowSoftmax, np.ndarray]:
        """With its parameters."""

        def make() -> tuple[RowSoftmax, np.ndarray]:
            powers = node.op.exponentials(node)
            terms = rounding_shift(powers, 12)
            # For sums from each power of two on. A share of less than 1 / 512 is rounded to zero.
            results = np.array([_reach(powers > 0.499 * 2 ** (23 + more)) for more in range(_HUGE - _ONE + 1)])
            reaches = (_reach(terms >> shift > 0) for shift in (0, 8, 16))
            # Few sizes let a transformer's layers share a kernel. The results end a little before the middle bytes.
            low, middle, high = (max(power_above(reach), isa.vector_size, 16) for reach in reaches)
            sizes = low, middle, high, max(middle, power_above(int(results[0])))
            planes = np.array([terms >> shift for shift in (0, 8, 16)]).astype(np.uint8).ravel()
            words = np.append(powers, results - 1).astype(np.int32).view(np.uint8)
            return cls(sizes), np.concatenate([planes, words])

        return remember(node.input().quant, ("tables", node.op, isa.vector_size), make)

    def emit(
        self, isa: Isa, parameters: Ptr, source: tuple[Ptr, Vec, Type], target: tuple[Ptr, Vec, Type], rows: Vec,
        count: Vec,
    ) -> None:  # fmt: skip
        """Each end is an address, the bytes from row to row, and a type. A target of i16 gets widened i8 values.

        It touches at least a whole vector of each row, whatever the count.
        """
        k, size, (x, x_stride, x_type), (y, y_stride, y_type) = count.k, isa.vector_size, source, target
        table = k.stack(256)
        for batch in batches(rows, isa, self.batch):
            start = x + batch.first * x_stride
            largest, inverse, bits, last = self._statistics(isa, parameters, batch, (start, x_stride, x_type), count)
            with k.loop(batch.count) as row:
                factor, shift = inverse(row).splat(isa.lanes), bits(row)
                with k.loop(last + 1, step=size) as entry:
                    powers = [(parameters + _POWERS + entry * 4 + at * size).load(i32, isa.lanes) for at in range(4)]
                    shares, order = isa.narrow([((isa.high_multiply(p, factor) >> shift) + 1) >> 1 for p in powers])
                    stored = shares.shuffle(np.argsort(order).tolist())
                    (table + entry).store(stored if y_type is u8 else restore(stored, i8))
                values, results = start + row * x_stride, y + (batch.first + row) * y_stride
                top = largest(row).splat(size)
                with k.loop(count, step=size) as index:
                    index = minimum(index, maximum(count - size, 0))
                    distances = minimum((top - (values + index).load(x_type, size)).view(u8), last.to(u8))
                    found = isa.lookup(table, distances, self.sizes[3])
                    (results + index * y_type.size).store(found if y_type is u8 else found.view(i8).to(y_type))

    def _statistics(
        self, isa: Isa, parameters: Ptr, batch: Batch, source: tuple[Ptr, Vec, Type], count: Vec
    ) -> tuple[Kept, Kept, Kept, Vec]:
        """Each row's maximum, its sum's inverse and that one's shift; and a distance at which all rows give zero."""
        k, (x, stride, type) = count.k, source
        tops = batch.reduce(lambda row: self._largest(k, x + row * stride, type, count, isa.vector_size), maximum)
        largest = batch.keep(tops)
        totals = batch.reduce(lambda row: self._total(isa, parameters, x + row * stride, largest(row), count), _add)
        totals = (k.vector(i32, range(len(totals))) < batch.count.to(i32)).select(totals, 2**_HUGE)
        inverses, lengths = reciprocal(isa, totals)
        last = (parameters + _LASTS + (lengths.reduce(minimum) - (_ONE + 1)) * 4).load(i32)
        return largest, batch.keep(inverses), batch.keep(minimum(lengths + 2, 31)), last

    @staticmethod
    def _largest(k: Function, start: Ptr, type: Type, count: Vec, size: int) -> Vec:
        largest = Var(k.constant(type, type.limits[0], size))
        for index, fresh in _vectors(k, k.index(0), count, count, size):
            values = (start + index).load(type, size)
            largest.value = maximum(largest.value, values if fresh is None else fresh.select(values, type.limits[0]))
        return largest.value

    def _total(self, isa: Isa, parameters: Ptr, start: Ptr, largest: Vec, count: Vec) -> Vec:
        k, size = count.k, isa.vector_size
        total, top = Var(k.constant(i32, 0, isa.lanes)), largest.splat(size)
        with k.loop(count, step=_CHUNK * size) as first:
            # For each plane, the sum of pairs of bytes as one u16, which wraps, and that of the upper bytes alone.
            sums = [[Var(k.constant(u16, 0, size // 2)) for _ in range(2)] for _ in range(3)]
            for index, fresh in _vectors(k, first, minimum(first + _CHUNK * size, count), count, size):
                distances = (top - (start + index).load(largest.type, size)).view(u8)
                for plane, (both, upper) in enumerate(sums):
                    entries = self.sizes[plane]
                    found = isa.lookup(parameters + _PLANES + 256 * plane, minimum(distances, entries - 1), entries)
                    pairs = (found if fresh is None else fresh.select(found, 0)).view(u16)
                    both.value, upper.value = both.value + pairs, upper.value + (pairs >> 8)
            low, middle, high = ((both.value - upper.value * 255).view(i16) for both, upper in sums)
            words = isa.pair_dot(k.constant(i32, 0, isa.lanes), high, high.like(1)) << 16
            words = isa.pair_dot(isa.pair_dot(words, middle, middle.like(256)), low, low.like(1))
            total.value = _add(total.value, words)
        return total.value


def _add(a: Vec, b: Vec) -> Vec:
    return minimum(a + b, 2**_HUGE)


def _vectors(k: Function, start: Vec, stop: Vec, count: Vec, size: int) -> Iterator[tuple[Vec, Vec | None]]:
    """The index of each vector. The last one of a row steps back, and comes with the lanes that are new."""
    whole = stop & -size
    with k.loop(whole, start, size) as index:
        yield index, None
    with k.when(whole < stop):
        index, lanes = maximum(count - size, 0), k.vector(i8, range(size))
        yield index, (lanes >= (whole - index).to(i8)) & (lanes < (count - index).to(i8))
