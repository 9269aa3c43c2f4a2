"""Seeded one-operator models, for comparing the references and every ISA with the oracle.

    @pytest.mark.parametrize("case", CASES.values(), ids=CASES)
    def test_matches_oracle(case):
        case.check(litejit.load(case.model)(*case.inputs))

Names start with the family and the type, as in "conv/int8/dilated", and `select` picks by pattern.

Each module of this folder may define:

    recipes()       yields a name, a recipe and its arguments for each case
    not_compiled()  yields the patterns of its cases that the delegate may leave to the references
    seeds()         yields a name and a .tflite file for each sound model that is no case, for the mutation test
"""

import importlib
import pkgutil
from fnmatch import fnmatchcase

from tests.cases.case import Case

_TABLES = [importlib.import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}.")]


def gather(function):
    """All that the functions of this name yield, over the modules that have one."""
    return [item for table in _TABLES for item in getattr(table, function, tuple)()]


CASES = {name: Case(name, *recipe) for name, *recipe in gather("recipes")}


def select(*patterns):
    """The cases whose names match any of these shell patterns, such as "max_pool/*" or "*/uint8/*"."""
    return {name: case for name, case in CASES.items() if any(fnmatchcase(name, pattern) for pattern in patterns)}
