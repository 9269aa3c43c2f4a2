import numpy as np
import pytest
from numpy.testing import assert_array_equal

from litejit.codegen import isa as isas
from litejit.codegen.dsl import Function, f16, f32, i8, i32, u8
from litejit.codegen.isa import arm_host, x86
from litejit.delegate.cpu import ceiling
from tests.delegate import harness, snippets
from tests.delegate.targets import TESTABLE

pytestmark = pytest.mark.every_isa

NEHALEM = {"sse2", "ssse3", "sse4.1", "sse4.2"}
HASWELL = NEHALEM | {"avx", "avx2", "fma", "f16c"}
SKYLAKE = HASWELL | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
CASCADE_LAKE = SKYLAKE | {"avx512vnni"}
ZEN_4 = CASCADE_LAKE | {"avx512vbmi", "avx512vbmi2", "avx512bf16"}

CPUS = {
    "Nehalem": (NEHALEM, "portable", False),
    "Haswell": (HASWELL, "avx2", False),
    "Alder Lake": (HASWELL | {"avxvnni"}, "avx-vnni", False),
    "Skylake": (SKYLAKE, "avx512", False),
    "Cascade Lake": (CASCADE_LAKE, "avx512-vnni", False),
    "Zen 4": (ZEN_4, "avx512-vnni", True),
    "Cortex-A53": ({"neon"}, "neon", False),
    "Cortex-A76": ({"neon", "dotprod", "fullfp16"}, "neon-dotprod", True),
    "Neoverse V1": ({"neon", "dotprod", "fullfp16", "i8mm"}, "neon-i8mm", True),
}


@pytest.fixture
def host(monkeypatch):
    monkeypatch.delenv("LITEJIT_ISA", raising=False)
    return lambda features: monkeypatch.setattr(isas, "host_features", lambda: frozenset(features))


@pytest.mark.parametrize(("features", "name", "half"), CPUS.values(), ids=CPUS)
def test_each_cpu_gets_its_best(host, features, name, half):
    host(features)
    chosen = isas.select()
    assert (chosen.name, chosen.half_dot is not None) == (name, half)
    assert chosen.needs <= features
    assert chosen is isas.select(name)


def test_the_environment_lowers_the_choice(host, monkeypatch):
    host(ZEN_4)
    monkeypatch.setenv("LITEJIT_ISA", "avx2")
    assert isas.select().name == "avx2"
    assert isas.select("portable").name == "portable"


@pytest.mark.parametrize(
    ("name", "message"),
    [("avx-vnni", "lacks avxvnni; it can run portable, avx2"), ("neon", "lacks neon"), ("sse", "choose from portable")],
)
def test_what_the_cpu_lacks_is_refused(host, name, message):
    host(HASWELL)
    with pytest.raises(ValueError, match=message):
        isas.select(name)


def test_arm_features_are_those_that_the_isas_name():
    named = {name for isa in isas.ISAS.values() if isa.architecture == "aarch64" for name in (*isa.needs, *isa.options)}
    assert named == {"neon", *arm_host.ARM_FEATURES}


def lanewise(isa, function, result_dtype, *operands):
    """`function` over arrays that each hold the same number of its operands, given as (type, lanes, array)."""
    _, lanes, first = operands[0]
    count = first.size // lanes

    def write(k, result, *sources):
        with k.loop(count) as index:
            value = function(
                *((at + index * (n * t.size)).load(t, n) for at, (t, n, _) in zip(sources, operands, strict=True))
            )
            (result + index * (len(value) * value.type.size)).store(value)

    return snippets.run(isa, write, np.zeros(first.size, result_dtype), *(array for *_, array in operands))[0]


def extremes(dtype, size, seed):
    """Random integers, half of them at the ends of their range."""
    generator, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = generator.integers(limits.min, limits.max, size, dtype, endpoint=True)
    return np.where(generator.random(size) < 0.5, values, generator.choice([limits.min, limits.max], size)).astype(
        dtype
    )


def test_dot_never_saturates(isa):
    dot, size = isa.dot, 4096
    x = extremes(isa.byte.dtype, size * dot.depth, 1).astype(dot.inputs.dtype)
    w = extremes(np.int8, size * dot.depth, 2).astype(dot.weights.dtype)
    start, wide = extremes(np.int32, size, 3), isa.lanes * dot.depth
    actual = lanewise(
        isa, dot.accumulate, np.int32, (i32, isa.lanes, start), (dot.inputs, wide, x), (dot.weights, wide, w)
    )
    assert_array_equal(actual, start + (x.astype(np.int32) * w).reshape(size, -1).sum(1, np.int32))


@pytest.mark.parametrize("share", [1, 2, 4])
def test_high_multiply(isa, share):
    a, b = extremes(np.int32, 4096, 1), extremes(np.int32, 4096, 2).clip(1 - 2**31)
    actual = lanewise(isa, isa.high_multiply, np.int32, (i32, isa.lanes // share, a), (i32, isa.lanes // share, b))
    assert_array_equal(actual, (a.astype(np.int64) * b + 2**30) >> 31)


def test_narrow_saturates_and_says_where_lanes_go(isa):
    values = np.random.default_rng(0).permutation(np.arange(-(2**15), 2**15))
    lanes = (values & 0xFFFF | np.resize([0, -1, -(2**15)], values.size) << 16).astype(np.int32)
    order = []

    def narrow(whole):
        result, order[:] = isa.narrow([whole.part(at, isa.lanes) for at in range(0, len(whole), isa.lanes)])
        return result

    actual = lanewise(isa, narrow, np.uint8, (i32, isa.vector_size, lanes))
    assert_array_equal(actual, values.reshape(-1, isa.vector_size)[:, order].clip(0, 255).ravel())


@pytest.mark.parametrize("alternating", [1, 2])
@pytest.mark.parametrize("name", [name for name, isa in TESTABLE.items() if isa.narrow_to])
def test_narrowing_to_signed_bytes(name, alternating):
    isa = TESTABLE[name]
    values, order = np.random.default_rng(0).permutation(np.arange(-(2**15), 2**15)), []

    def narrow(whole):
        quarters = [whole.part(at, isa.lanes) for at in range(0, len(whole), isa.lanes)]
        result, order[:] = isa.narrow_to(quarters, i8, alternating)
        return result

    actual = lanewise(isa, narrow, np.int8, (i32, isa.vector_size, (values | -(2**16)).astype(np.int32)))
    assert_array_equal(actual, values.reshape(-1, isa.vector_size)[:, order].clip(-128, 127).ravel())


def test_a_clamp_to_numbers_keeps_nan_and_the_sign_of_zero(isa):
    values = np.resize(np.float32([np.nan, -0.0, 0, -np.inf, np.inf, 7, -7, 1e-30]), 64)
    actual = lanewise(isa, lambda x: x.clamp(-1, 6).clamp(0, 5), np.float32, (f32, isa.lanes, values))
    assert_same_floats(actual, np.resize(np.float32([np.nan, -0.0, 0, 0, 5, 5, 0, 1e-30]), 64))


def test_lookup(isa):
    generator = np.random.default_rng(0)
    table, indices = (generator.permutation(size).astype(np.uint8) for size in (256, 4096))

    def write(k, entries, data):
        with k.loop(indices.size, step=isa.vector_size) as at:
            (data + at).store(isa.lookup(entries, (data + at).load(u8, isa.vector_size)))

    assert_array_equal(snippets.run(isa, write, table, indices)[1], table[indices])


def assert_same_floats(actual, expected):
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual), np.signbit(expected))


def test_every_float16_widens_exactly(isa):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        assert_same_floats(lanewise(isa, isa.from_half, np.float32, (f16, isa.lanes, halves)), np.float32(halves))


def test_float32_rounds_to_the_nearest_float16(isa):
    # Every tie between two float16s is among the multiples of 2^12; each comes with both its neighbours.
    floats = (np.arange(0, 2**32, 2**12)[:, None] + [-1, 0, 1]).astype(np.uint32).ravel().view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        assert_same_floats(lanewise(isa, isa.to_half, np.float16, (f32, isa.lanes, floats)), np.float16(floats))


def test_half_dot(isa):
    dot = isa.half_dot
    if dot is None:
        pytest.skip("it has no 16-bit float arithmetic")
    lanes = isa.vector_size // dot.accumulator.size
    start, x, w = (np.random.default_rng(n).integers(-9, 9, 64 * size) for n, size in enumerate([1, *[dot.depth] * 2]))

    def stored(values):
        return np.float16(values) if dot.inputs is f16 else np.float32(values).view(np.uint16)[1::2]

    operands = ((dot.inputs, lanes * dot.depth, stored(values)) for values in (x, w))
    paired = dot.inputs is f16  # each lane is two float16 sums
    first = np.float16([start, 0 * start]).T.ravel().view(np.float32) if paired else np.float32(start)
    actual = lanewise(isa, dot.accumulate, np.float32, (dot.accumulator, lanes, first), *operands)
    actual = actual.view(np.float16).reshape(-1, 2).sum(1) if paired else actual
    assert_array_equal(actual, start + (x * w).reshape(64, -1).sum(1))


# Neither qemu nor most CPUs can run these, so the choice of instruction is what is checked.
@pytest.mark.parametrize(
    ("target", "field", "instruction"),
    [(x86.AVX_VNNI, "dot", "{vex}\tvpdpbusd"), (x86.AVX512_VNNI.using(frozenset(ZEN_4)), "half_dot", "vdpbf16ps")],
)
def test_rare_instructions_are_emitted(target, field, instruction):
    k, dot = Function("one"), getattr(target, field)
    at, wide = k.parameters[0], target.lanes * dot.depth
    x, w = dot.broadcast(at + 64, target.lanes), (at + 128).load(dot.weights, wide)
    at.store(dot.accumulate(at.load(dot.accumulator, target.lanes), x, w))
    assert instruction in target.machine().assembly([k])
    assert harness.undefined_symbols(target.machine().object([k])) == []


@pytest.mark.parametrize("integer", [True, False])
def test_the_ceiling_is_a_rate_that_a_core_could_have(integer):
    assert 0 < ceiling.measure(isas.select(), integer) < 5000
