"""One-layer cases beyond the shared ones, and what the tests ask about their plans."""

from litejit.delegate.cpu import compiler
from tests import oracle
from tests.cases.case import TOLERANCE, Case
from tests.cases.weighted import weighted
from tests.delegate import harness


def layer_case(family, kind, layer):
    return Case(f"{family}/{kind}/{layer}", weighted, family, kind, layer)


def check(case, isa):
    """Against the oracle, or where that is missing, the reference."""
    expected = case.expected if oracle.HAS_TFLITE_RUNTIME else None
    harness.check(case.graph, isa, case.inputs, expected, tolerance=TOLERANCE)


def labels(graph, isa, precision="float32"):
    (part,) = compiler.split(harness.specialize(graph))
    return " / ".join(step.label for step in compiler.plan(part, isa, 1, precision)[0])
