import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from litejit.codegen.dsl import Function, Var, concat, f32, i8, i16, i32, i64, maximum, minimum, type_of, u8
from litejit.codegen.isa import PORTABLE
from tests.delegate import emulator, snippets
from tests.delegate.targets import TESTABLE

# Each is the DSL's function, with NumPy's if that is another.
ARITHMETIC = {
    "add": [operator.add],
    "subtract from a number": [lambda a, b: 5 - a - b],
    "multiply": [operator.mul],
    "negate": [lambda a, b: -a],
    "absolute": [lambda a, b: abs(a) if a.type.signed else a, lambda a, b: abs(a)],
    "maximum": [maximum, np.maximum],
    "minimum": [minimum, np.minimum],
    "less": [lambda a, b: (a < b).select(a, 3), lambda a, b: np.where(a < b, a, a.dtype.type(3))],
    "reverse": [lambda a, b: a.shuffle(range(15, -1, -1)), lambda a, b: a[::-1]],
    "join": [lambda a, b: concat([a.part(3, 5), b.part(1, 11)]), lambda a, b: np.concatenate([a[3:8], b[1:12]])],
    "reduce": [lambda a, b: a.reduce(maximum).splat(16), lambda a, b: np.full_like(a, a.max())],
}
BITWISE = {"shift right": [lambda a, b: a >> 3], "shift left": [lambda a, b: a << 2], "mix": [lambda a, b: ~a ^ b & a]}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "float32"])
def test_arithmetic_follows_the_type(isa, dtype):
    table = ARITHMETIC if dtype == "float32" else ARITHMETIC | BITWISE
    a, b = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 16)).astype(dtype)

    def write(k, first, second, results):
        x, y = (source.load(type_of(dtype), 16) for source in (first, second))
        for row, functions in enumerate(table.values()):
            (results + row * a.nbytes).store(functions[0](x, y))

    results = snippets.run(isa, write, a, b, np.zeros((len(table), 16), dtype))[2]
    for (name, functions), result in zip(table.items(), results, strict=True):
        assert_array_equal(result, functions[-1](a, b), name)


@pytest.mark.parametrize(("source", "target"), [(i8, i32), (u8, i32), (i32, u8), (u8, f32), (i16, f32), (f32, i32)])
def test_conversions_keep_the_number(source, target):
    values = np.array([-128, -1.5, 0, 127.9]).astype(f32.dtype if source is f32 else int).astype(source.dtype)
    results = snippets.run(
        PORTABLE, lambda k, a, b: b.store(a.load(source, 4).to(target)), values, np.zeros(4, target.dtype)
    )
    assert_array_equal(results[1], values.astype(target.dtype))


def test_nan_survives_a_clamp(isa):
    [result] = snippets.run(isa, lambda k, a: a.store(a.load(f32, 4).clamp(0, 6)), np.float32([np.nan, -1, 3, np.inf]))
    assert_array_equal(result, [np.nan, 0, 3, 6])


@pytest.mark.every_isa
def test_a_choice_between_compared_floats_keeps_its_meaning_for_nan(isa):
    def write(k, first, second):
        a, b = first.load(f32, 4), second.load(f32, 4)
        first.store((a > b).select(a, b))
        second.store((a < b).select(a, b))

    results = snippets.run(isa, write, np.float32([np.nan, 1, 2, 5]), np.float32([0, np.nan, 3, 4]))
    assert_array_equal(results, [[0, np.nan, 3, 5], [0, np.nan, 2, 4]])


@pytest.mark.parametrize("type", [u8, f32])
@pytest.mark.parametrize("known", [True, False], ids=["constant", "at run time"])
def test_partial_accesses_touch_nothing_past_their_count(isa, type, known):
    lanes = isa.vector_size // type.size
    counts = sorted({1, 2, 3, lanes - 1, lanes})
    values = np.arange(1, lanes + 1).astype(type.dtype)

    def write(k, source, numbers, loaded, *targets):
        for row, (count, target) in enumerate(zip(counts, targets, strict=True)):
            given = count if known else (numbers + 8 * row).load(i64)
            (loaded + row * isa.vector_size).store((source + (lanes - count) * type.size).load(type, lanes, given))
            target.store(source.load(type, lanes), given)

    blank = [np.full((len(counts), lanes), 99, type.dtype), *(np.zeros(count, type.dtype) for count in counts)]
    _, _, loaded, *stored = snippets.run(isa, write, values, np.int64(counts), *blank)
    for count, row, target in zip(counts, loaded, stored, strict=True):
        assert_array_equal(row, np.pad(values[lanes - count :], (0, lanes - count)))
        assert_array_equal(target, values[:count])


@pytest.mark.parametrize("known", [True, False], ids=["constant", "at run time"])
@pytest.mark.parametrize("bounds", [(0, 0, 1), (5, 2, 1), (0, 1, 1), (0, 10, 3), (-4, 3, 7), (-4, 4, 7)])
def test_a_loop_is_a_range(bounds, known):
    def write(k, numbers):
        start, stop, step = bounds if known else ((numbers + 8 * n).load(i64) for n in range(3))
        total = Var(k.index(0))
        with k.loop(stop, start, step) as index, k.when(index.differs(3)):
            total.value += index + 100
        numbers.store(total.value)

    assert snippets.run(PORTABLE, write, np.int64(bounds))[0][0] == sum(n + 100 for n in range(*bounds) if n != 3)


def test_leaving_reports_a_status():
    with pytest.raises(IndexError, match="step 0"):
        snippets.run(PORTABLE, lambda k: k.leave(1))


MISTAKES = {
    "signedness": lambda k: k.constant(i8, 1, 4) + k.constant(u8, 1, 4),
    "lanes": lambda k: k.constant(i32, 1, 4) + k.constant(i32, 1, 8),
    "shift of a float": lambda k: k.constant(f32, 1) >> 1,
    "Python's if": lambda k: bool(k.index(1) > 0),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_mistakes_raise_while_the_kernel_is_built(mistake):
    with pytest.raises(TypeError):
        mistake(Function("wrong"))


@pytest.mark.parametrize("name", ["portable", "neon"])
def test_cursors_keep_their_offsets_as_they_move_and_held_loads_come_first(name):
    if name not in TESTABLE:
        pytest.skip(emulator.MISSING)

    def write(k, source, target):
        first = target.held()
        with k.cursors(4, (source, 12), (target, 4)) as (x, y):
            middle = (x + 4).reached().load(i32)
            y.store(first.load(i32) + x.load(i32) * 100 + middle * 10 + (x + 8).load(i32))

    _, result = snippets.run(TESTABLE[name], write, np.arange(12, dtype=np.int32), np.full(4, 5000, np.int32))
    assert result.tolist() == [5012, 5345, 5678, 6011]
