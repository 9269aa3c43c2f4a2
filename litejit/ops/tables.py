"""Hash tables. A table is filled once, so `passes.tables` makes it two constants: its sorted keys and their values."""

from __future__ import annotations

import numpy as np

from litejit.graph import RESOURCE, STRING, Node, Shape
from litejit.ops.base import Arrays, AxisMap, Operator, operator, same_axes
from litejit.ops.checks import (
    check_filled,
    check_outputs,
    check_rank,
    check_same_type,
    check_shape,
    check_type,
    require,
)
from litejit.ops.dtypes import HANDLES, INT64, STRINGS
from litejit.ops.searching import Searching, find

ENTRIES = (INT64, *STRINGS)  # the types of keys and of values


@operator("HASHTABLE")
class Hashtable(Operator):
    """Gives the handle of the table with this number."""

    arity = (0, 0)
    table_id: int = 0
    key_dtype: np.dtype = STRING
    value_dtype: np.dtype = INT64

    def shapes(self, node: Node) -> list[Shape]:
        check_outputs(node, RESOURCE)
        return [(1,)]


@operator("HASHTABLE_IMPORT")
class HashtableImport(Operator):
    """Takes a handle, keys and values. Only the first import into a table counts, and the first of equal keys."""

    types = HANDLES
    arity = (3, 3)
    pure = False

    def shapes(self, node: Node) -> list[Shape]:
        check_type(node.input(1), ENTRIES)
        check_type(node.input(2), ENTRIES)
        check_shape(node.input(2), node.input(1).shape)
        return []


@operator("HASHTABLE_SIZE")
class HashtableSize(Operator):
    """Takes a handle, or the table's keys."""

    types = (*HANDLES, *ENTRIES)

    def shapes(self, node: Node) -> list[Shape]:
        check_outputs(node, INT64)
        return [(1,)]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.array([arrays[0].size])

    def work(self, node: Node) -> int:
        return 1


@operator("HASHTABLE_FIND")
class HashtableFind(Searching):
    """Takes a handle, keys and a value for a miss; or the table's keys in place of the handle, and its values last."""

    types = ENTRIES
    arity = (3, 4)
    data_input = 1

    def shapes(self, node: Node) -> list[Shape]:
        table, wanted, default = map(node.input, range(3))
        check_type(default, ENTRIES)
        check_filled(default)
        check_outputs(node, default.dtype)
        if table.dtype != RESOURCE:
            check_same_type(table, wanted)
            check_same_type(node.input(3), default)
            check_rank(table, 1)
            check_shape(node.input(3), table.shape)
        return [wanted.shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        keys, wanted, default, values = arrays
        require(wanted.dtype != STRING or set(map(type, wanted.flat)) <= {bytes}, "its keys must be bytes")
        hits, places = find(keys, wanted.ravel())
        found = default.ravel()[:1].repeat(wanted.size)
        found[hits] = values[places]
        return found.reshape(wanted.shape)

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(range(len(node.output.shape)), 1)
