"""Operators on floats, plain integers and booleans, where the formula is the definition."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Var, Vec, boolean, f32, fma, i32, maximum, minimum, type_of, u8
from litejit.codegen.isa import Isa
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.expression import ExpressionBuilder, Formula, Value, Words
from litejit.graph import Node, Operation, Tensor, is_8_bit, is_scalar
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import SHORT_FLOATS
from litejit.ops.stablehlo import elementwise as stablehlo


def _hard_swish(x: Vec) -> Vec:
    # Were the minimum last, LLVM would spare the product with 1 by a comparison and a blend, which cost more.
    return x * maximum(minimum(fma(x, 1 / 6, 0.5), 1), 0)


def _sign(x: Vec) -> Vec:
    return (x > 0).select(x.like(1), (x < 0).select(x.like(-1), x))


def _squared_difference(a: Vec, b: Vec) -> Vec:
    difference = a - b
    return difference * difference


def _shift_left(a: Vec, b: Vec) -> Vec:
    return (b & -a.type.bits).equals(0).select(a << (b & a.type.bits - 1), 0)


def keeping_nan(extreme: Callable[[Vec, Vec], Vec]) -> Callable[[Vec, Vec], Vec]:
    return lambda a, b: b.differs(b).select(b, extreme(a, b))


def _select(condition: Vec, yes: Vec, no: Vec) -> Vec:
    return condition.differs(0).select(yes, no)


COMPARISONS: dict[type[Operation], Callable[[Vec, Vec], Vec]] = {
    ops.Equal: Vec.equals,
    ops.NotEqual: Vec.differs,
    ops.Less: operator.lt,
    ops.LessEqual: operator.le,
    ops.Greater: operator.gt,
    ops.GreaterEqual: operator.ge,
}
CLAMPS = (ops.Relu, ops.Relu6, ops.ReluN1To1, ops.Relu0To1)

# Each function with its cost. A division or a square root takes as long as about 20 other instructions.
FUNCTIONS: dict[type[Operation], tuple[Callable[..., Vec], int]] = {
    ops.Add: (operator.add, 1),
    ops.Sub: (operator.sub, 1),
    ops.Mul: (operator.mul, 1),
    ops.Div: (operator.truediv, 20),
    ops.AddN: (lambda *terms: reduce(operator.add, terms), 2),
    ops.SquaredDifference: (_squared_difference, 2),
    ops.Maximum: (lambda a, b: maximum(b, a), 1),
    ops.Minimum: (lambda a, b: minimum(b, a), 1),
    ops.Prelu: (lambda a, b: (a < 0).select(a * b, a), 2),
    ops.Pow: (maths.power, 60),
    ops.Atan2: (maths.atan2, 40),
    ops.FloorDiv: (maths.floor_divide, 60),
    ops.FloorMod: (maths.floor_remainder, 40),
    ops.Neg: (operator.neg, 1),
    ops.Abs: (abs, 1),
    ops.Sign: (_sign, 4),
    ops.Square: (lambda x: x * x, 1),
    ops.Sqrt: (lambda x: x.apply("sqrt"), 30),
    ops.Rsqrt: (maths.rsqrt, 16),
    ops.Round: (maths.rint, 6),
    ops.Floor: (maths.floor, 8),
    ops.Ceil: (lambda x: -maths.floor(-x), 10),
    ops.Exp: (maths.exp, 13),
    ops.Log: (maths.log, 22),
    ops.Sin: (maths.sine, 20),
    ops.Cos: (lambda x: maths.sine(x, 0.25), 22),
    ops.Logistic: (maths.logistic, 24),
    ops.Tanh: (maths.tanh, 24),
    ops.Elu: (lambda x: (x < 0).select(maths.expm1(x), x), 15),
    ops.Gelu: (maths.gelu, 24),
    ops.HardSwish: (_hard_swish, 4),
    ops.BitwiseXor: (operator.xor, 1),
    ops.RightShift: (lambda a, b: a >> b.clamp(0, a.type.bits - 1), 3),
    ops.LogicalNot: (lambda x: x.equals(0), 2),
    ops.LogicalAnd: (lambda a, b: a.differs(0) & b.differs(0), 3),
    ops.LogicalOr: (lambda a, b: (a | b).differs(0), 3),
    ops.Select: (_select, 2),
    ops.SelectV2: (_select, 2),
    stablehlo.Add: (operator.add, 1),
    stablehlo.Multiply: (operator.mul, 1),
    stablehlo.Maximum: (keeping_nan(maximum), 2),
    stablehlo.Minimum: (keeping_nan(minimum), 2),
    stablehlo.And: (operator.and_, 1),
    stablehlo.ShiftLeft: (_shift_left, 4),
    **{kind: (compare, 2) for kind, compare in COMPARISONS.items()},
}
OPERATORS = (*FUNCTIONS, *CLAMPS, ops.LeakyRelu, ops.FakeQuant, ops.Bucketize)
ON_STORED = (ops.BitwiseXor, ops.RightShift, stablehlo.Pairwise)  # they take any integer or float64 just as it is


@frozen
class Plain(Formula):
    kind: type[Operation]

    @property
    def cost(self) -> float:
        return FUNCTIONS[self.kind][1]

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        function = FUNCTIONS[self.kind][0]
        result = function(isa, *values) if self.kind is ops.FloorMod else function(*values)
        return result.to(u8) if result.type is boolean else result


@frozen
class Clamp(Formula):
    low: float
    high: float

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return maths.clamp(values[0], self.low, self.high)


@frozen
class Leaky(Formula):
    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        (x,) = values
        return (x > 0).select(x, x * constants.load(f32))


@frozen
class FakeQuant(Formula):
    """Its constants are the ends of its range, the step, and the step's inverse."""

    cost = 10

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        low, high, step, inverse = (Words(constants, len(values[0]))(at, f32) for at in range(4))
        return maths.round_away((minimum(maximum(low, values[0]), high) - low) * inverse).to(f32) * step + low


@frozen
class Bucketize(Formula):
    """How many of `count` boundaries a value is not below."""

    count: int

    @property
    def cost(self) -> float:
        return 2 * self.count

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        x, k = values[0] if values[0].type.floating else values[0].to(f32), constants.k
        reached = Var(k.constant(i32, self.count, x.lanes))
        with k.loop(self.count) as at:
            reached.value -= (x < (constants + 4 * at).load(f32).to(x.type)).to(i32)
        return reached.value


@frozen
class GeluByTanh(Formula):
    cost = 26

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return maths.gelu_by_tanh(isa, values[0])


@frozen
class GeluInPieces(Formula):
    cost = 16

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return maths.gelu_in_pieces(isa, constants, values[0])


@frozen
class CoarseGelu(Formula):
    by_tanh: bool

    cost = 12

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return maths.coarse_gelu(values[0], self.by_tanh)


@frozen
class CoarseLogistic(Formula):
    cost = 16

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return maths.coarse_logistic(isa, values[0])


def working_type(tensor: Tensor) -> Type:
    """The type in which its values are computed with."""
    return f32 if tensor.dtype in SHORT_FLOATS else u8 if is_8_bit(tensor) else type_of(tensor.dtype)


def build(builder: ExpressionBuilder, node: Node) -> Value:
    op, result = node.op, working_type(node.output)
    if isinstance(op, ops.Pow) and is_scalar(node.input(1)) and (exponent := node.input(1).value.item()) in (2, 3):
        x = builder.read(node.input(), f32)
        square = builder.add(Plain(ops.Square), f32, [x])
        return square if exponent == 2 else builder.add(Plain(ops.Mul), f32, [square, x])

    if isinstance(op, ON_STORED):
        own = f32 if node.output.dtype == np.float16 else type_of(node.output.dtype)
        kind = ops.LogicalOr if isinstance(op, stablehlo.Add) and node.output.dtype == bool else type(op)
        return builder.add(Plain(kind), own, [builder.read(node.input(at), own) for at in range(2)])

    values = [builder.read(tensor, working_type(tensor)) for tensor in filter(None, node.inputs)]
    if isinstance(op, CLAMPS):
        return builder.add(Clamp(*op.bounds(node)), result, values)
    if isinstance(op, ops.LeakyRelu):
        return builder.add(Leaky(), result, values, f32.dtype.type(op.alpha).tobytes())
    if isinstance(op, ops.FakeQuant):
        low, high, step = op.grid()
        return builder.add(FakeQuant(), result, values, np.array([low, high, step, 1 / step], np.float32).tobytes())
    if isinstance(op, ops.Bucketize):
        return builder.add(Bucketize(len(op.boundaries)), result, values, np.array(op.boundaries, np.float32).tobytes())
    if isinstance(op, ops.Gelu) and builder.coarse:
        return builder.add(CoarseGelu(op.approximate), result, values)
    if isinstance(op, ops.Logistic) and builder.coarse:
        return builder.add(CoarseLogistic(), result, values)
    if isinstance(op, ops.Gelu) and op.approximate:
        return builder.add(GeluByTanh(), result, values)
    if isinstance(op, ops.Gelu) and builder.isa.lookup_words:
        return builder.add(GeluInPieces(), result, values, maths.gelu_pieces())
    return activate(builder, node, builder.add(Plain(type(op)), result, values))


def activate(builder: ExpressionBuilder, node: Node, value: Value) -> Value:
    """Apply the node's fused activation, if it has one."""
    if isinstance(node.op, ops.Fused) and node.op.fused_activation_function != ops.Activation.NONE:
        return builder.add(Clamp(*node.op.bounds(node)), value.type, [value])
    return value
