"""Seeded one-operator models, for comparing the references and every ISA with the oracle.

    @pytest.mark.parametrize("case", CASES.values(), ids=CASES)
    def test_matches_oracle(case):
        case.check(litejit.load(case.model)(*case.inputs))

Names start with the family and the type, as in "conv/int8/dilated", and `select` picks by pattern.
"""

from fnmatch import fnmatchcase

from tests.cases import elementwise, movement, reductions, sequences, weighted
from tests.cases.case import Case

CASES = {
    name: Case(name, *recipe)
    for table in (weighted, reductions, elementwise, movement, sequences)
    for name, *recipe in table.recipes()
}


def select(*patterns):
    """The cases whose names match any of these shell patterns, such as "max_pool/*" or "*/uint8/*"."""
    return {name: case for name, case in CASES.items() if any(fnmatchcase(name, pattern) for pattern in patterns)}
