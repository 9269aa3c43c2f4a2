"""Replacing a module's hash tables by constants."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from litejit.graph import Graph, Module, Node, Tensor
from litejit.ops.base import blame
from litejit.ops.checks import require
from litejit.ops.control import CallOnce
from litejit.ops.dtypes import INT64
from litejit.ops.tables import Hashtable, HashtableFind, HashtableImport, HashtableSize

Table = tuple[Tensor, Tensor]  # the sorted keys, and their values
_USERS = HashtableImport, HashtableFind, HashtableSize


def freeze_tables(module: Module) -> Module:
    """The module without handles of tables or imports into them: the other nodes take the contents instead."""
    ops = [node.op for graph in module.graphs for node in graph.nodes]
    if not any(isinstance(op, (Hashtable, *_USERS)) for op in ops):
        return module
    setups = {op.init_subgraph_index for op in ops if isinstance(op, CallOnce)}  # these run before all others
    tables: dict[int, Table] = {}
    for _, graph in sorted(enumerate(module.graphs), key=lambda pair: pair[0] not in setups):
        for node, number in _uses(graph):
            if isinstance(node.op, HashtableImport) and number not in tables:
                tables[number] = _contents(node)
    return replace(module, graphs=tuple(_frozen(graph, tables) for graph in module.graphs))


def _uses(graph: Graph) -> Iterator[tuple[Node, int]]:
    """The nodes that fill or read a table, validated, each with the table's number."""
    for node in graph.nodes:
        if isinstance(node.op, (Hashtable, *_USERS)):
            node.op.infer(node)
        if isinstance(node.op, _USERS):
            source = graph.producers.get(node.input())
            if source is None or not isinstance(source.op, Hashtable):
                raise ValueError(f"{node}: its table must come from a HASHTABLE in the same graph")
            yield node, source.op.table_id


def _contents(node: Node) -> Table:
    with blame(node):
        keys, firsts = np.unique(node.input(1).value, return_index=True)
        return Tensor.of(keys, "table keys"), Tensor.of(node.input(2).value.ravel()[firsts], "table values")


def _frozen(graph: Graph, tables: Mapping[int, Table]) -> Graph:
    readers = {}
    for node, number in _uses(graph):
        if isinstance(node.op, HashtableSize):
            keys = tables[number][0] if number in tables else Tensor.of(np.empty(0, INT64), "table keys")
            readers[node] = replace(node, inputs=(keys,))
        elif isinstance(node.op, HashtableFind):
            require(number in tables, f"{node}: nothing fills table {number}")
            readers[node] = replace(node, inputs=(tables[number][0], *node.inputs[1:3], tables[number][1]))
    kept = (node for node in graph.nodes if not isinstance(node.op, Hashtable | HashtableImport))
    return replace(graph, nodes=tuple(readers.get(node, node) for node in kept))
