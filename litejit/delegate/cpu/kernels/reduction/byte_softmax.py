"""8-bit SOFTMAX on whole vectors of bytes, for rows that are long enough to repay a table of their own.

A value's result depends only on its distance below the row's maximum, and on the row's sum of powers. A power has 20
bits, so it is looked up as three bytes, from tables that end where their entries become zero. The row's results are
then worked out once for each distance that can give more than zero, and looked up too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, i8, i16, i32, i64, maximum, minimum, u8, u16
from litejit.codegen.isa import Isa
from litejit.delegate.formulas.rescale import ON_I64
from litejit.delegate.formulas.storage import restore
from litejit.graph import Node
from litejit.graph.memo import remember
from litejit.graph.sizes import power_above
from litejit.ops.fixed_point import rounding_shift
from litejit.ops.transcendental import reciprocal

_BATCH = 16  # rows whose reciprocals, each a long chain of dependent instructions, are found together
_CHUNK = 64  # vectors, whose bytes add up within 15 bits for each pair of lanes
_PLANES, _POWERS, _LAST = 0, 3 * 256, 7 * 256  # where these lie among the parameters


def _reach(nonzero: np.ndarray) -> int:
    """The entries of a falling table, up to its first zero."""
    return min(int(nonzero.sum()) + 1, 256)


@dataclass(frozen=True)
class RowSoftmax:
    sizes: tuple[int, ...]  # of the tables of the low, middle and high bytes of a power, and of the results

    @classmethod
    def of(cls, node: Node[ops.Softmax]) -> tuple[RowSoftmax, np.ndarray]:
        """With its parameters."""

        def make() -> tuple[RowSoftmax, np.ndarray]:
            powers = node.op.exponentials(node)
            terms = rounding_shift(powers, 12)
            results = _reach(powers > 0.499 * 2**23)  # a share of less than 1 / 512 is rounded to zero
            sizes = [*(_reach(terms >> shift > 0) for shift in (0, 8, 16)), results]
            planes = np.array([terms >> shift for shift in (0, 8, 16)]).astype(np.uint8).ravel()
            words = np.append(powers, results - 1).astype(np.int32).view(np.uint8)
            return cls(tuple(max(power_above(size), 16) for size in sizes)), np.concatenate([planes, words])

        return remember(node.input().quant, ("tables", node.op), make)

    def emit(
        self, isa: Isa, parameters: Ptr, source: tuple[Ptr, Vec, Type], target: tuple[Ptr, Vec, Type], rows: Vec,
        count: Vec,
    ) -> None:  # fmt: skip
        """Each end is an address, the bytes from row to row, and a type. A target of i16 gets widened i8 values.

        It touches at least a whole vector of each row, whatever the count.
        """
        k, size, (x, x_stride, x_type), (y, y_stride, y_type) = count.k, isa.vector_size, source, target
        state, table = k.stack(24 * _BATCH), k.stack(256)

        with k.loop(rows, step=_BATCH) as first:
            batch = minimum(rows - first, _BATCH)
            with k.loop(batch) as row:
                start = x + (first + row) * x_stride
                largest = self._largest(k, start, x_type, count, size)
                (state + row * 24).store(self._total(isa, parameters, start, largest, count))
                (state + row * 24 + 16).store(largest)
            with k.loop(batch) as row:
                for place, value in enumerate(reciprocal((state + row * 24).load(i64), ON_I64)):
                    (state + row * 24 + 8 * place).store(value)
            with k.loop(batch) as row:
                inverse, length = ((state + row * 24 + at).load(i64).to(i32) for at in (0, 8))
                largest, last = (state + row * 24 + 16).load(x_type).splat(size), (parameters + _LAST).load(i32)
                bits = minimum(length + 2, 31)
                with k.loop(last + 1, step=size) as entry:
                    powers = [(parameters + _POWERS + entry * 4 + at * size).load(i32, isa.lanes) for at in range(4)]
                    doubled = (isa.high_multiply(power, power.like(inverse)) >> bits for power in powers)
                    shares, order = isa.narrow([(share + 1) >> 1 for share in doubled])
                    stored = shares.shuffle(np.argsort(order).tolist())
                    (table + entry).store(stored if y_type is u8 else restore(stored, i8))
                start, results = x + (first + row) * x_stride, y + (first + row) * y_stride
                with k.loop(count, step=size) as index:
                    index = minimum(index, maximum(count - size, 0))
                    distances = minimum((largest - (start + index).load(x_type, size)).view(u8), last.to(u8))
                    found = isa.lookup(table, distances, self.sizes[3])
                    (results + index * y_type.size).store(found if y_type is u8 else found.view(i8).to(y_type))

    @staticmethod
    def _largest(k: Function, start: Ptr, type: Type, count: Vec, size: int) -> Vec:
        largest = Var(k.constant(type, type.limits[0], size))
        for index, fresh in _vectors(k, k.index(0), count, count, size):
            values = (start + index).load(type, size)
            largest.value = maximum(largest.value, values if fresh is None else fresh.select(values, type.limits[0]))
        return largest.value.reduce(maximum)

    def _total(self, isa: Isa, parameters: Ptr, start: Ptr, largest: Vec, count: Vec) -> Vec:
        k, size = count.k, isa.vector_size
        total, top = Var(k.index(0)), largest.splat(size)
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
            total.value = total.value + words.to(i64).reduce(Vec.__add__)
        return total.value


def _vectors(k: Function, start: Vec, stop: Vec, count: Vec, size: int) -> Iterator[tuple[Vec, Vec | None]]:
    """The index of each vector. The last one of a row steps back, and comes with the lanes that are new."""
    whole = stop & -size
    with k.loop(whole, start, size) as index:
        yield index, None
    with k.when(whole < stop):
        index, lanes = maximum(count - size, 0), k.vector(i8, range(size))
        yield index, (lanes >= (whole - index).to(i8)) & (lanes < (count - index).to(i8))
