"""Damaged files give a result, a ValueError or a RuntimeError. tools/fuzz.py searches longer in the same way."""

import random

import pytest

from tests.format import mutations, seeds

SHARDS = 4


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize(("mutate", "count"), [(mutations.mutate_bytes, 150), (mutations.mutate_structure, 150)])
def test_mutated_models_run_or_are_refused(mutate, count, shard):
    rng, files = random.Random(shard), list(seeds.models().values())
    ran = [mutations.exercise(mutate(rng.choice(files), rng)) for _ in range(count)]
    assert 0 < sum(ran) < count  # the mutations reach both the checks and the kernels


@pytest.mark.parametrize("name", ["block_qs8", "block_fp16", "branches", "variable", "described", "weights_int4"])
def test_the_seeds_are_sound(name):
    assert mutations.exercise(seeds.models()[name])
