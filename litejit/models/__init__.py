"""MobileNet v1, v2, v3 large and v3 small, at any width and size."""

from litejit.format import write
from litejit.graph import Module
from litejit.models.names import NAMES, is_name, parse
from litejit.models.seeded import seeded
from litejit.quant.convert import Recipe, convert
from litejit.quant.half import halve_weights
from litejit.quant.scales import SCHEMES

__all__ = ["NAMES", "build", "is_name"]


def build(name: str) -> bytes:
    """The .tflite file of a model such as `mobilenet_v2_qs8` or `mobilenet_v2_0.35_96_fp16`, with seeded weights."""
    variant = parse(name)
    graph, ranges = seeded(variant)
    if variant.type == "fp16":
        graph = halve_weights(graph)
    elif variant.type in SCHEMES:
        graph = convert(graph, Recipe(SCHEMES[variant.type], ranges)).graph
    return write(Module((graph,), description=f"{variant} with seeded weights"))
