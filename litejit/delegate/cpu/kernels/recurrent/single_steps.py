"""The two older forms of LSTM's one step: the basic kernel, and the one that TFLite calls 8x8_8."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, f32, i8, i16, i32, u8
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.matmul.dots import pair_dot
from litejit.delegate.cpu.kernels.recurrent.cells import look_up, scaled, squashing_tables
from litejit.delegate.cpu.kernels.recurrent.products import Gemv, by_block, stage_centred
from litejit.delegate.cpu.steps import Kernel, OneCall, Step, constant
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.rescale import rescale, rounding_shift
from litejit.delegate.formulas.storage import restore
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops.dtypes import FLOAT32, INT32
from litejit.ops.fixed_point import high_multiply
from litejit.ops.quantization import centre
from litejit.ops.recurrent import basic, integer_8x8_8
from litejit.ops.recurrent.base import NORM_EPSILON
from litejit.ops.recurrent.integer_8x8_8 import CELL_EXPONENT, GATE_EXPONENT, ByteCell
from litejit.ops.recurrent.parts import CELL, FORGET, OUTPUT

_TABLE = 2**17  # bytes in the table of a function of an int16
_GATES = FORGET, CELL, OUTPUT  # those that the 8x8_8 form uses


@frozen
class BasicStep(Kernel):
    depth: int
    cells: int
    types: tuple[Type, ...]  # of the input, the last output, the output and the two joined
    replaces: tuple[bool, bool]  # the last output and the last cell

    def product(self, isa: Isa) -> Gemv:
        dot = isa.float_dot if self.types[0].floating else pair_dot(isa)
        return Gemv(dot, isa.lanes, 4, self.depth + self.cells, scaled=False)

    def emit(self, k: Function, isa: Isa) -> None:
        x, last, last_cell, output, cell, joined, sums, staged, packed, parameters = (k.pointer() for _ in range(10))
        (x_type, last_type, output_type, joined_type), product, cells = self.types, self.product(isa), self.cells
        size, wide, lanes = x_type.size, f32 if x_type.floating else i16, isa.lanes
        with k.loop(k.integer()) as row:
            for source, type, first, count in (x, x_type, 0, self.depth), (last, last_type, self.depth, cells):
                for start, used in vectors(k, count, lanes):
                    value = (source + (row * count + start) * size).load(type, lanes, used)
                    (joined + (row * product.depth + first + start) * size).store(restore(value, joined_type), used)
                    value = value if type.floating else restore(value, u8).to(i16) - basic.ZERO_POINT
                    (staged + (first + start) * wide.size).store(value, used)
            for start, used in vectors(k, cells, lanes):
                at, gates = row * cells + start, product.sums(k, packed, k.index(start) // lanes, staged)
                before = (last_cell + at * wide.size).load(wide, lanes, used)
                if x_type.floating:
                    result, after = _float_cell(gates, before)
                else:
                    gates = [scaled(isa, total, parameters).clamp(*i16.limits) for total in gates]
                    result, after = _integer_cell(gates, before.to(i32), parameters + 8)
                for number, total in enumerate(gates):
                    (sums + ((row * 4 + number) * cells + start) * wide.size).store(total.to(wide), used)
                for place, type in [(output, output_type), (last, last_type)][: 1 + self.replaces[0]]:
                    (place + at * size).store(restore(result, type), used)
                for place in [cell, last_cell][: 1 + self.replaces[1]]:
                    (place + at * wide.size).store(after.to(wide), used)


def _float_cell(gates: Sequence[Vec], cell: Vec) -> tuple[Vec, Vec]:
    admit, forget, expose = (maths.logistic(gates[at]) for at in (0, 2, 3))
    cell = admit * maths.tanh(gates[1]) + forget * cell
    return expose * maths.tanh(cell), cell


def _integer_cell(gates: Sequence[Vec], cell: Vec, tables: Ptr) -> tuple[Vec, Vec]:
    admit, candidate, forget, expose = (look_up(tables + _TABLE * (at == 1), gates[at]) for at in range(4))
    admitted = rounding_shift(high_multiply(admit, candidate, 15), basic.CELL_INTEGER_BITS)
    cell = (admitted + high_multiply(forget, cell, 15)).clamp(*i16.limits)
    squashed = look_up(tables + _TABLE, (cell << basic.CELL_SHIFT).clamp(*i16.limits))
    return (rounding_shift(high_multiply(expose, squashed, 15), 8).clamp(*i8.limits) + basic.ZERO_POINT).to(u8), cell


def basic_step(node: Node, context: Context) -> Step:
    x, last, weights, bias, cell = map(node.input, range(5))
    types = tuple(map(context.stored, (x, last, node.outputs[0], node.outputs[2])))
    kernel = BasicStep(x.shape[1], last.shape[1], types, (last.variable, cell.variable))
    matrix, parameters = weights.value, np.zeros(1, INT32)
    if x.dtype != FLOAT32:
        matrix, parameters = centre(matrix, weights), np.append(basic.multiplier(node), squashing_tables(-15))
    packed = kernel.product(context.isa).pack(np.split(matrix, 4), np.split(bias.value, 4), ())
    staged = Tensor("inputs", FLOAT32, (weights.shape[1] + 1,))
    rest = staged, constant(packed), constant(parameters.astype(INT32)), x.shape[0]
    return OneCall(node, "basic lstm", kernel, (x, last, cell, *node.outputs, *rest), _cycles(node, context), (staged,))


@frozen
class ByteStep(Kernel):
    """`ByteCell.step`. The parameters are pairs of int32, in the order in which `byte_step` lists them."""

    depths: tuple[int, int]  # of the input and of the output
    cells: int
    types: tuple[Type, Type]  # of the same

    def products(self, isa: Isa) -> list[Gemv]:
        return [Gemv(pair_dot(isa), isa.lanes, 1, depth, scaled=False) for depth in (*self.depths, self.cells)]

    def emit(self, k: Function, isa: Isa) -> None:
        x, last, cell, output, staged_x, staged_last, hidden, gates = (k.pointer() for _ in range(8))
        *packed, affine, parameters, tables = (k.pointer() for _ in range(6))
        products, lanes, cells, (depth, outputs) = self.products(isa), isa.lanes, self.cells, self.depths
        blocks = ceil_div(cells, lanes)
        x_zero, zero, cell_low, cell_high, low, high = ((parameters + 4 * at).load(i32) for at in range(6))
        with k.loop(k.integer()) as row:
            stage_centred(isa, x + row * depth, self.types[0], i8, x_zero, staged_x, depth)
            stage_centred(isa, last + row * outputs, i8, i8, zero, staged_last, outputs)
            with k.loop(len(_GATES)) as gate:
                totals = gates + gate * (4 * blocks * lanes)
                with k.loop(blocks) as block:
                    total = k.constant(i32, 0, lanes)
                    for side, staged in enumerate((staged_x, staged_last)):
                        own = parameters + (32 + 24 * side) + gate * 48
                        (sums,) = products[side].sums(k, packed[side], gate * blocks + block, staged)
                        stored = scaled(isa, sums, own).clamp((own + 8).load(i32), (own + 12).load(i32))
                        total += rescale(isa, stored, (own + 16).load(i32), (own + 20).load(i32))
                    (totals + block * (4 * lanes)).store(total.clamp(*i16.limits).to(f32))
                table = tables + gate.equals(_GATES.index(CELL)).to(i32) * _TABLE
                self._squash(totals, affine + gate * (12 * blocks * lanes), table, lanes)
            for start, used in vectors(k, cells, lanes):
                forget, candidate, expose = (
                    (gates + 4 * (at * blocks * lanes + start)).load(i32, lanes) for at in range(3)
                )
                place = cell + (row * cells + start) * 2
                kept = rounding_shift(forget * place.load(i16, lanes, used).to(i32), 15)
                after = (kept + rounding_shift((32767 - forget) * candidate, 30 + CELL_EXPONENT)).clamp(
                    cell_low, cell_high
                )
                place.store(after.to(i16), used)
                (hidden + 2 * start).store(rounding_shift(expose * look_up(tables + 2 * _TABLE, after), 15).to(i16))
            for start, used in vectors(k, outputs, lanes):
                (sums,) = products[2].sums(k, packed[2], k.index(start) // lanes, hidden)
                result = (scaled(isa, sums, parameters + 24) + zero).clamp(low, high).to(i8)
                (last + row * outputs + start).store(result, used)
                (output + row * outputs + start).store(restore(result, self.types[1]), used)

    def _squash(self, totals: Ptr, affine: Ptr, table: Ptr, lanes: int) -> None:
        """Normalize a gate's floats, rounding as the reference does, and replace them by the table's integers."""
        k = totals.k
        total, squares = Var(k.constant(f32, 0)), Var(k.constant(f32, 0))
        with k.loop(self.cells) as at:
            value = (totals + 4 * at).load(f32)
            total.value, squares.value = total.value + value, squares.value + value * value
        mean = total.value / self.cells
        variance = squares.value / self.cells - mean * mean
        inverse = 1 / variance.equals(0).select(variance.like(NORM_EPSILON), variance).apply("sqrt")
        with k.loop(self.cells, step=lanes) as start:
            gain, scale, bias = ((affine + 12 * start + 4 * lanes * at).load(f32, lanes) for at in range(3))
            real = (
                ((totals + 4 * start).load(f32, lanes) - mean) * inverse * gain * scale + bias
            ) * 2.0**-GATE_EXPONENT
            stored = maths.round_away(real.equals(real).select(real, 0).clamp(*i16.limits))
            (totals + 4 * start).store(look_up(table, stored))


def byte_step(node: Node[ops.Recurrent], context: Context) -> Step:
    (parts,), isa = node.op.directions(node.inputs), context.isa
    cell, lanes = ByteCell.of(node, parts, node.op.cell_clip, node.op.proj_clip), isa.lanes
    x, gates, padded = parts.x, [parts.gates[index] for index in _GATES], round_up(parts.cells, lanes)
    kernel = ByteStep((x.shape[-1], parts.outputs), parts.cells, (context.stored(x), context.stored(node.output)))
    *products, projection = kernel.products(isa)
    packed = [
        np.vstack([product.pack([gate[side].value], [np.zeros(parts.cells)], ()) for gate in gates])
        for side, product in enumerate(products)
    ]
    bias = parts.projection_bias.value if parts.projection_bias else np.zeros(parts.outputs)
    packed.append(projection.pack([parts.projection.value], [bias], ()))
    affine = np.stack([by_block(np.broadcast_arrays(*integer_8x8_8.affine(gate)), lanes) for gate in gates])
    pairs = [
        (x.quant.zero_point, parts.output_state.quant.zero_point),
        (-cell.cell_limit, cell.cell_limit) if cell.cell_limit else i16.limits,
        (-cell.projection_limit, cell.projection_limit) if cell.projection_limit else i8.limits,
        cell.projection_multiplier,
    ]
    for first, zero, second in (term for index in _GATES for term in cell.terms(index)):
        pairs += [first, (-128 - zero, 127 - zero), second]
    functions = ("logistic", GATE_EXPONENT), ("tanh", GATE_EXPONENT), ("tanh", CELL_EXPONENT)
    tables = np.stack([np.roll(integer_8x8_8.table(*function), 2**15) for function in functions]).astype(np.int16)
    scratch = tuple(
        Tensor("vector", INT32, (size,)) for size in (x.shape[-1] + 1, parts.outputs + 1, padded, 3 * padded)
    )
    constants = map(constant, (*packed, affine, np.array(pairs, INT32), tables))
    arguments = x, *parts.states, node.output, *scratch, *constants, x.size // x.shape[-1]
    return OneCall(node, "8x8_8 lstm", kernel, arguments, _cycles(node, context), scratch)


def _cycles(node: Node, context: Context) -> float:
    weights = sum(x.size for x in node.inputs if x and x.constant)
    return node.input().shape[0] * weights / context.isa.lanes + 20 * node.output.size
