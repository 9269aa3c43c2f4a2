"""The check of a node's outputs, for operators that fix their types."""

from __future__ import annotations

import numpy as np

from litejit.graph import Node
from litejit.ops.checks import check_type


def check_outputs(node: Node, *dtypes: np.dtype) -> None:
    """Each output has the type in its place. `Operator.infer` checks their number."""
    for tensor, dtype in zip(node.outputs, dtypes, strict=False):
        check_type(tensor, [dtype])
