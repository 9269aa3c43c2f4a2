"""Operators that search a tensor's values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.graph import STRING, Node, Shape
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_RANK
from litejit.graph.memo import remember
from litejit.ops.base import Arrays, AxisMap, Elementwise, Operator, Prepared, Runner, elements, operator, same_axes
from litejit.ops.checks import check_outputs, check_rank, check_shape, check_type, require
from litejit.ops.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INDICES, INT32, INT64, NUMBERS, UINT8, UINT32, VALUES


def find(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `wanted` are among the sorted keys, and the places of those that are."""
    places = np.searchsorted(keys, wanted)
    hits = keys[np.minimum(places, len(keys) - 1)] == wanted if len(keys) else np.zeros(wanted.shape, bool)
    return hits, places[hits]


@frozen
class Searching(Operator):
    """Sorts, or bisects what is sorted."""

    def work(self, node: Node) -> int:
        count = elements((*node.inputs, *node.outputs))
        return count * count.bit_length()


@operator("WHERE")
class Where(Searching):
    """Gives a row of coordinates for each element that is not 0."""

    types = (*NUMBERS, UINT32, BOOL)
    parameters = (0,)
    versions = dict.fromkeys((*NUMBERS, UINT32), 2)

    def shapes(self, node: Node) -> list[Shape]:
        check_outputs(node, INT64)
        return [(np.count_nonzero(node.input().value), len(node.input().shape))]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.argwhere(arrays[0])


@operator("UNIQUE")
class Unique(Searching):
    """Gives a vector's values in the order in which each first comes, and each element's place among those."""

    types = NUMBERS
    parameters = (0,)
    idx_out_type: np.dtype = INT32

    def shapes(self, node: Node) -> list[Shape]:
        x = node.input()
        check_rank(x, 1)
        require(self.idx_out_type in INDICES, f"its indices cannot be {self.idx_out_type}")
        check_outputs(node, x.dtype, self.idx_out_type)
        # Many nodes may read one large constant.
        return [remember(x, "unique", lambda: np.unique(x.value, equal_nan=False).shape), x.shape]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        _, firsts, ranks = np.unique(arrays[0], return_index=True, return_inverse=True, equal_nan=False)
        order = np.argsort(firsts)
        return arrays[0][firsts[order]], np.argsort(order)[ranks]


@operator("BUCKETIZE")
class Bucketize(Elementwise):
    """Gives the number of boundaries that each element reaches."""

    types = (*FLOATS, FLOAT64, *INDICES)
    boundaries: tuple[float, ...] = ()

    def shapes(self, node: Node) -> list[Shape]:
        check_outputs(node, INT32)
        boundaries = np.array(self.boundaries)
        require((boundaries[:-1] <= boundaries[1:]).all(), "its boundaries are not in order")
        return [node.input().shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0] if arrays[0].dtype == FLOAT64 else arrays[0].astype(FLOAT32)
        return np.asarray(np.searchsorted(np.array(self.boundaries, FLOAT32), x, "right"))

    def work(self, node: Node) -> int:
        return len(self.boundaries) + super().work(node) * (1 + len(self.boundaries).bit_length())


@operator("HASHTABLE_LOOKUP")
class HashtableLookup(Searching):
    """Takes the keys to look for, a table's keys and its rows. Gives rows, with zeros for a miss, and the hits."""

    types = VALUES
    arity = (3, 3)
    data_input = 2

    def shapes(self, node: Node) -> list[Shape]:
        wanted, keys, rows = map(node.input, range(3))
        check_type(wanted, [INT32])
        check_type(keys, [INT32])
        check_rank(wanted, 1)
        check_rank(rows, 1, MAX_RANK)
        check_shape(keys, rows.shape[:1])
        check_outputs(node, rows.dtype, UINT8)
        return [wanted.shape + rows.shape[1:], wanted.shape]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        wanted, keys, rows = arrays
        order = np.argsort(keys, kind="stable")
        hits, places = find(keys[order], wanted)
        found = np.full(node.output.shape, b"" if rows.dtype == STRING else 0, rows.dtype)
        found[hits] = rows[order[places]]
        return found, hits

    def prepare(self, node: Node) -> Prepared | None:
        keys, rows = node.input(1), node.input(2)
        if rows.dtype != STRING or not (keys.constant and rows.constant and keys.size):
            return None
        # A wanted key falls among these edges at an odd place if it is there. Even places have a blank row.
        distinct, firsts = np.unique(keys.value.astype(INT64), return_index=True)
        edges, hits = np.stack([distinct, distinct + 1], 1).ravel(), np.arange(2 * len(firsts) + 1).astype(UINT8) % 2
        table = np.full((len(hits), *rows.shape[1:]), b"", STRING)
        table[1::2] = rows.value[firsts]

        def run(arrays: Arrays) -> Sequence[np.ndarray]:
            places = edges.searchsorted(arrays[0], "right")
            return table.take(places, 0), hits.take(places)

        return run

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes([0])
