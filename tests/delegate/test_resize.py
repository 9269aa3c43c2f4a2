import pytest

from litejit import ops
from tests.delegate import sandwich

# The operator, the shape of its input, its type, and the new size.
RESIZES = {
    "long spans": (ops.ResizeBilinear(align_corners=True), (1, 3, 4, 21), "uint8", [33, 49]),
    "negative weights": (ops.ResizeBilinear(half_pixel_centers=True), (2, 5, 6, 37), "int8", [10, 13]),
    "from one pixel": (ops.ResizeBilinear(), (2, 1, 1, 70), "float32", [4, 5]),
    "rows are skipped": (ops.ResizeBilinear(), (2, 17, 19, 3), "float16", [4, 5]),
    "positions drift past the edge": (ops.ResizeBilinear(), (1, 1, 3, 1), "int16", [2, 2000]),
    "blocks of channels overlap": (ops.ResizeNearestNeighbor(), (2, 4, 5, 150), "int8", [9, 7]),
}


@pytest.mark.parametrize("case", RESIZES.values(), ids=RESIZES)
def test_resizes_match_the_reference(case, isa):
    op, shape, *rest = case
    sandwich.check(isa, op, [shape], *rest)
