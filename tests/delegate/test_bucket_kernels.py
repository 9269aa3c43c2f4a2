"""A bucket's masks, counts and clips, against guard pages and with noise in all of the padding."""

from functools import partial

import numpy as np
import pytest

from litejit.delegate.cpu import compiler
from litejit.delegate.cpu.rounding import rounding
from litejit.graph import Module
from litejit.passes.masking import Bucket
from litejit.passes.specialize import specialize
from tests.cases.case import assert_matches
from tests.delegate import harness
from tests.reference import Reference
from tests.runtime.sequences import ANY_TYPE, CHANNELS, FLOAT_ONLY, graph_of, samples

CASES = {
    "shifted windows and a mean": (ANY_TYPE["strided"][1:] + ANY_TYPE["a pooled head"], np.int8),
    "attention": (ANY_TYPE["attention"], np.float32),
    "slices": (FLOAT_ONLY["slices from both ends"], np.float32),
}
CAPACITY = 64


@pytest.mark.two_isas
@pytest.mark.parametrize(("steps", "dtype"), CASES.values(), ids=CASES)
def test_a_bucket_stays_inside_its_buffers(steps, dtype, isa):
    module = Module((graph_of(steps, dtype),))
    graphs = (specialize(module, 0, [(1, 1, length, CHANNELS)]) for length in (CAPACITY, CAPACITY // 2))
    bucket = Bucket(*graphs, partial(rounding, isa))
    (part,) = compiler.split(bucket.graph)
    program = compiler.compile_graph(part, isa)

    def run(x, numbers, at_end):
        given = dict(zip(bucket.graph.inputs, (x, numbers), strict=True))
        arrays = [*(given[tensor] for tensor in part.inputs), np.zeros(part.outputs[0].shape, dtype)]
        return harness.execute(program, isa, arrays, at_end)[-1]

    padded = samples(CAPACITY, dtype)
    for length, at_end in (CAPACITY - 1, True), (33, False):
        x = padded[:, :, :length]
        (expected,), (numbers,) = Reference(module)(x), bucket.place([x.shape]).extras
        assert_matches([run(padded, numbers, at_end)[tuple(map(slice, expected.shape))]], [expected], 1e-4)
    for wild, at_end in (2**31 - 1, True), (-(2**31), False):
        run(padded, np.full_like(numbers, wild), at_end)
