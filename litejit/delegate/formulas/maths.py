"""Functions of f32 vectors, to a few units in the last place. NaN and infinities come out as the C library's do.

Denormal inputs and results count as zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from litejit.codegen.dsl import Ptr, Var, Vec, concat, f32, f64, fma, i32, i64, maximum, minimum, u32
from litejit.codegen.isa import Isa

Real = Callable[[float], float]

_LN2_HIGH = 355 / 512  # short enough for its products with an exponent to be exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LN2 = 0xB17217F7D1CF79AB  # its first 64 bits after the point
_GELU_REACH = 4
_GELU_PIECES, _GELU_STEP = 32, 0.177  # past the last piece, x times the tail is under 2e-7
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820F  # its first 196 bits after the point
_PI = 0xC90FDAA22168C234C4  # its first 72 bits
_NEAR = 12_000  # radians, within which twice the number of half turns has 13 bits


@cache
def _coefficients(function: Real, low: float, high: float, degree: int, weight: Real | None) -> list[float]:
    """Highest power first, of the polynomial that meets `function` at Chebyshev's points, or fits it with weights."""
    count = 64 if weight else degree + 1
    points = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)
    if weight:
        return np.polyfit(points, list(map(function, points)), degree, w=list(map(weight, points))).tolist()
    return np.linalg.solve(np.vander(points), list(map(function, points))).tolist()


def _approximate(function: Real, x: Vec, low: float, high: float, degree: int, weight: Real | None = None) -> Vec:
    first, *rest = _coefficients(function, low, high, degree, weight)
    y = x.like(first)
    for coefficient in rest:
        y = fma(y, x, coefficient)
    return y


def except_where(rare: Vec, usual: Vec, other: Callable[[], Vec]) -> Vec:
    """`other` is worked out only if some lane needs it."""
    result = Var(usual)
    with rare.k.when(rare.any()):
        result.value = rare.select(other(), usual)
    return result.value


def _exp_slope(r: float) -> float:
    return 2 * math.expm1(r) / r


def _exp_parts(x: Vec) -> tuple[Vec, Vec, Vec]:
    """(s, r, q) such that exp(x) = s * (2 + r * q), with s a power of two, or zero for the least x."""
    magic = 1.5 * 2**23 + 126  # leaves the biased exponent of s in the low bits
    shifted = fma(x, 1 / math.log(2), magic)
    n = shifted - magic
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return (shifted.view(i32) << 23).view(f32), r, _approximate(_exp_slope, r, -0.347, 0.348, 4)


def exp(x: Vec) -> Vec:
    scale, r, q = _exp_parts(x.clamp(-87.5, 89))
    return scale * fma(r, q, 2)


def _exp2(r: float) -> float:
    return 2**r


def _exp2_of_fraction(fraction: Vec) -> Vec:
    return _approximate(_exp2, fraction, 0, 1, 5)


def exp2_negative(x: Vec, degree: int = 5) -> Vec:
    """2^x for x <= 0. A polynomial of degree 3 is good to 1e-4."""
    magic, x = 1.5 * 2**23 + 127, maximum(x, -127)
    shifted = x + magic
    return (shifted.view(i32) << 23).view(f32) * _approximate(_exp2, x - (shifted - magic), -0.5, 0.5, degree)


def double_exp_negative(x: Vec) -> Vec:
    """exp(x) on f64, for x <= 0."""
    magic = 1.5 * 2**52 + 1023
    shifted = fma(x, 1 / math.log(2), magic)
    n, high = shifted - magic, math.ldexp(_LN2 >> 32, -32)  # whose products with n are exact
    r = fma(n, -math.ldexp(_LN2 % 2**32, -64), fma(n, -high, x))
    y = (shifted.view(i64) << 52).view(f64) * _approximate(math.exp, r, -0.347, 0.347, 11)
    return (x > -700).select(y, 0)


def expm1(x: Vec) -> Vec:
    """exp(x) - 1, for x up to 88."""
    scale, r, q = _exp_parts(maximum(x, -20))
    return fma(scale * r, q, fma(scale, 2, -1))


def logistic(x: Vec) -> Vec:
    return 1 / (1 + exp(-x))


def coarse_logistic(isa: Isa, x: Vec) -> Vec:
    """Within 1e-4 of the result, in two thirds of the instructions."""
    if isa.exp2:
        return 1 / (1 + isa.exp2(x * (-1 / math.log(2)), lambda fraction: _approximate(_exp2, fraction, 0, 1, 3)))
    magic, x = 1.5 * 2**23 + 127, x.clamp(-87, 87)
    shifted = fma(x, -1 / math.log(2), magic)
    fraction = fma(x, -1 / math.log(2), magic - shifted)
    return 1 / fma((shifted.view(i32) << 23).view(f32), _approximate(_exp2, fraction, -0.5, 0.5, 3), 1)


def tanh(x: Vec) -> Vec:
    grown = expm1(minimum(x + x, 20))
    return grown / (grown + 2)


def _log_slope(f: float) -> float:
    return (math.log1p(f) - f) / f**2


def log(x: Vec) -> Vec:
    bits = x.view(i32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    f = (bits - (exponent << 23)).view(f32) - 1
    y = fma(exponent.to(f32), math.log(2), fma(f * f, _approximate(_log_slope, f, -0.293, 0.415, 7), f))

    def at_the_ends() -> Vec:
        return (abs(x) < 2.0**-126).select(x.like(-math.inf), (x < 0).select(x.like(math.nan), x))

    return except_where(_is_unusual(x), y, at_the_ends)


def _is_unusual(x: Vec) -> Vec:
    """All but the positive, finite, normal floats."""
    return (x.view(i32) - 2**23).view(u32) >= 254 << 23


def power(x: Vec, y: Vec) -> Vec:
    """Its relative error grows with the logarithm of the result, to 1e-5 at the ends of the range."""
    magnitude = exp((y.equals(0) | abs(x).equals(1)).select(x.like(0), y * log(abs(x))))
    whole = rint(y).equals(y)
    odd = whole & rint(y * 0.5).differs(y * 0.5)
    undefined = ((x < 0) & (x > -math.inf) & ~whole) | (x.differs(x) & y.differs(0))
    return undefined.select(x.like(math.nan), odd.select(magnitude.apply("copysign", x), magnitude))


def _normal_tail(x: float) -> float:
    return math.erfc(x * math.sqrt(0.5)) / 2


def _tail_exponent(x: float) -> float:
    return math.log2(_normal_tail(x))


def gelu(x: Vec) -> Vec:
    """x times the normal distribution's integral up to x. The polynomial goes on falling where it is not fitted."""
    tail = exp2_negative(_approximate(_tail_exponent, abs(x), 0, 6, 8, _normal_tail))
    return x * (x < 0).select(tail, 1 - tail)


@cache
def gelu_pieces() -> bytes:
    """[power, piece]: cubics for the normal tail, each in steps from its own multiple of the step. The last is 0."""
    functions = (lambda t, at=at: _normal_tail((at + t) * _GELU_STEP) for at in range(_GELU_PIECES - 1))
    cubics = [_coefficients.__wrapped__(function, -0.5, 0.5, 3, None) for function in functions]
    return np.array([*cubics, [0] * 4], np.float32).T.tobytes()


def gelu_in_pieces(isa: Isa, pieces: Ptr, x: Vec) -> Vec:
    """Where tables in registers are quick to index, it takes less than half the multiplications."""
    assert isa.lookup_words
    magic, steps = 1.5 * 2**23, minimum(abs(x) * (1 / _GELU_STEP), _GELU_PIECES - 1)
    shifted = steps + magic  # whose low bits are the piece
    indices = [shifted.view(i32).part(start, isa.lanes) for start in range(0, len(x), isa.lanes)]
    tables = (pieces + 4 * _GELU_PIECES * power for power in range(4))
    terms = (concat([isa.lookup_words(table, part, _GELU_PIECES) for part in indices]) for table in tables)
    offset = steps - (shifted - magic)
    tail = reduce(lambda total, term: fma(total, offset, term), (term.part(0, len(x)).view(f32) for term in terms))
    return x * (x < 0).select(tail, 1 - tail)


def gelu_by_tanh(isa: Isa, x: Vec) -> Vec:
    slope = -2 * math.sqrt(2 / math.pi) / (math.log(2) if isa.exp2 else 1)
    exponent = x * fma(x * x, slope * 0.044715, slope)
    return x / (1 + (isa.exp2(exponent, _exp2_of_fraction) if isa.exp2 else exp(exponent)))


def _normal_slope(square: float) -> float:
    return math.erf(math.sqrt(square / 2)) / math.sqrt(square) / 2


def _tanh_form_slope(square: float) -> float:
    return math.tanh(math.sqrt(2 / math.pi * square) * (1 + 0.044715 * square)) / math.sqrt(square) / 2


def coarse_gelu(x: Vec, by_tanh: bool) -> Vec:
    """Within 1e-4 of |x|, in a third of the instructions."""
    x = maximum(x, -_GELU_REACH)
    near = minimum(x, _GELU_REACH)
    slope = _approximate(_tanh_form_slope if by_tanh else _normal_slope, near * near, 0, _GELU_REACH**2, 7)
    return x * fma(near, slope, 0.5)


def _sine_slope(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def sine(x: Vec, phase: float = 0) -> Vec:
    """sin(x + 2 pi phase), for a phase of 0 or 1/4, however large x is."""
    magic = 1.5 * 2**23
    shifted = fma(x, 1 / math.pi, 2 * phase) + magic if phase else fma(x, 1 / math.pi, magic)
    half_turns, angle = shifted - magic - 2 * phase if phase else shifted - magic, x
    for end, bits in (11, 11), (22, 11), (33, 11), (44, 11), (72, 28):  # all but the last make exact products
        angle = fma(half_turns, -math.ldexp((_PI >> (72 - end)) % 2**bits, 2 - end), angle)
    angle = (angle.view(i32) ^ shifted.view(i32) << 31).view(f32)
    angle = except_where(abs(x) > _NEAR, angle, lambda: _far_angle(x, phase))
    return angle * _approximate(_sine_slope, angle * angle, 0, 2.48, 4)


def _far_angle(x: Vec, phase: float) -> Vec:
    """The angle within a quarter turn of 0 that has the same sine."""
    double = x.to(f64)
    turns = double.like(phase)
    for end in range(28, 197, 28):  # 28 bits of 1 / pi at a time make exact products, whose whole turns are dropped
        part = double * math.ldexp((_INVERSE_PI >> (196 - end)) % 2**28, -end - 1)
        turns = turns + (part - rint(part))
    turns = turns - rint(turns)
    return ((abs(turns) > 0.25).select(turns.like(0.5).apply("copysign", turns) - turns, turns) * math.tau).to(f32)


def _arctangent_slope(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan2(y: Vec, x: Vec) -> Vec:
    steep = abs(y) > abs(x)
    ratio = steep.select(abs(x), abs(y)) / steep.select(abs(y), abs(x))
    ratio = abs(x).equals(abs(y)).select(x.differs(0).to(x.type), ratio)  # two zeros, or two infinities
    angle = ratio * _approximate(_arctangent_slope, ratio * ratio, 0, 1, 8 if x.type is f32 else 19)
    angle = steep.select(math.pi / 2 - angle, angle)
    return (x.view(i32 if x.type is f32 else i64) < 0).select(math.pi - angle, angle).apply("copysign", y)


def floor_divide(a: Vec, b: Vec) -> Vec:
    return floor(a.to(f64) / b.to(f64)).to(f32)


def floor_remainder(isa: Isa, a: Vec, b: Vec) -> Vec:
    """With the sign of b. Where `fma` rounds once, it is quick for the quotients that floats hold."""
    if not (isa.fma and isa.whole_fma is fma):
        return _any_remainder(a, b)
    magic, ratio = 1.5 * 2**23, a / b
    rest = fma(magic - (ratio + magic), b, a)  # exact, and less than |b| from zero
    moves = rest.differs(0) & ((rest.view(i32) ^ b.view(i32)) < 0)
    usual = (abs(ratio) < 2**21) & (abs(b) < math.inf)
    return except_where(~usual, moves.select(rest + b, rest).apply("copysign", b), lambda: _any_remainder(a, b))


def _any_remainder(a: Vec, b: Vec) -> Vec:
    """Each turn takes off up to 26 bits of the quotient, whose product with b is exact in f64."""
    rest, divisor = Var(abs(a).to(f64)), abs(b).to(f64)
    with a.k.forever() as leave_if:
        left = rest.value
        leave_if(~(left >= divisor).any())
        gap = maximum(((left.view(i64) - divisor.view(i64)) >> 52) - 24, 0)
        multiple = (divisor.view(i64) + (gap << 52)).view(f64)
        rest.value = (left >= divisor).select(left - floor(left / multiple) * multiple, left)
    remainder = rest.value.to(f32).apply("copysign", a)
    moves = remainder.differs(0) & ((a.view(i32) ^ b.view(i32)) < 0)
    return (moves | b.differs(b)).select(remainder + b, remainder).apply("copysign", b)


def clamp(x: Vec, low: float, high: float) -> Vec:
    """`x.clamp`, with no instruction for a bound that is infinite."""
    x = maximum(x, low) if low > -math.inf else x
    return minimum(x, high) if high < math.inf else x


def rsqrt(x: Vec) -> Vec:
    """Halving the bits gives 3%, a step of Newton's method 0.2%, and one of the third order all the rest."""
    y = (0x5F375A86 - (x.view(i32) >> 1)).view(f32)
    y = y * fma(x * y, y * -0.5, 1.5)
    error = fma(x * y, -y, 1)
    y = fma(y * error, fma(error, 0.375, 0.5), y)
    return except_where(_is_unusual(x), y, lambda: 1 / x.apply("sqrt"))


def rint(x: Vec) -> Vec:
    """The nearest whole number, with ties to even."""
    whole = 2.0 ** np.finfo(x.type.dtype).nmant  # from here on, floats have no fraction
    return (abs(x) < whole).select((abs(x) + whole - whole).apply("copysign", x), x)


def floor(x: Vec) -> Vec:
    nearest = rint(x)
    return (nearest > x).select(nearest - 1, nearest)


def round_away(x: Vec) -> Vec:
    """The nearest i32, which must exist, with ties away from zero. `x` may also be f64."""
    under_half = float(np.nextafter(*np.array([0.5, 0], x.type.dtype)))  # 0.5 would round up the float just below it
    return (x + x.like(under_half).apply("copysign", x)).to(i32)
