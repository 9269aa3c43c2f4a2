"""Reading a .tflite file into a module. Whatever the bytes, the result is well-formed or a ValueError says why not.

What depends on an operator's meaning (its types, shapes and options) is checked later, by `passes.specialize`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from litejit.format import attachments, options, schema
from litejit.format.mistakes import check_identifier
from litejit.format.order import check_order
from litejit.format.table import Source, Table
from litejit.format.tensors import TensorReader, missing_feature
from litejit.graph import Graph, Module, Node, Signature, Tensor, limits
from litejit.ops import OPERATORS

Item = TypeVar("Item")

# Well past any operator's version today. A node is judged by its types and options, not by this number.
MAX_VERSION = 32


def read(source: bytes | bytearray | memoryview) -> Module:
    """Parse a file's bytes. The module's constants are views of `source`, which must not change afterwards."""
    data = memoryview(source).toreadonly().cast("B")
    check_identifier(data)
    model = Source(data).root("Model")
    if model.scalar("version") != schema.VERSION:
        raise ValueError(f"the file has schema version {model.scalar('version')}; litejit reads {schema.VERSION}")
    reader = _Reader(model)
    graphs = reader.graphs()
    return Module(
        graphs,
        _signatures(model, graphs),
        reader.metadata(),
        attachments.find(data),
        model.text("description"),
    )


class _Reader:
    def __init__(self, model: Table) -> None:
        self._model = model
        self._tensors = TensorReader(model)
        self._operators = [_operator_name(table) for table in model.tables("operator_codes", "OperatorCode")]
        self._nodes_left, self._tensors_left = limits.MAX_NODES, limits.MAX_TENSORS

    def graphs(self) -> tuple[Graph, ...]:
        tables = self._model.tables("subgraphs", "SubGraph", limits.MAX_GRAPHS)
        if not tables:
            raise ValueError("the file has no graph")
        parts = [self._parts(table) for table in tables]
        self._check_features(parts)
        graphs = []
        for index, (table, (tensors, nodes)) in enumerate(zip(tables, parts, strict=True)):
            try:
                graphs.append(self._graph(table, tensors, nodes))
            except ValueError as error:
                raise ValueError(f"graph {index}: {error}" if index else str(error)) from None
        return tuple(graphs)

    def metadata(self) -> dict[str, bytes]:
        found = {}
        for table in self._model.tables("metadata", "Metadata"):
            if (data := self._tensors.buffer(table.scalar("buffer"))) is not None:
                table.source.spend(len(data))
                found[table.text("name")] = bytes(data)
        return found

    def _parts(self, graph: Table) -> tuple[list[Table], list[Table]]:
        nodes = graph.tables("operators", "Operator", self._nodes_left)
        tensors = graph.tables("tensors", "Tensor", self._tensors_left)
        self._nodes_left -= len(nodes)
        self._tensors_left -= len(tensors)
        return tensors, nodes

    def _check_features(self, parts: list[tuple[list[Table], list[Table]]]) -> None:
        """A file that cannot be read at all is told of its unknown operators too, so that one message has it all."""
        missing = {feature for tensors, _ in parts for table in tensors if (feature := missing_feature(table))}
        if missing:
            used = {self._operator(table) for _, nodes in parts for table in nodes}
            missing |= {f"the operator {name}" for name in used - OPERATORS.keys()}
            raise ValueError(f"the model uses what litejit does not support: {', '.join(sorted(missing))}")

    def _operator(self, node: Table) -> str:
        return _pick(self._operators, node.scalar("opcode_index"), "operator code")

    def _graph(self, table: Table, tensor_tables: list[Table], node_tables: list[Table]) -> Graph:
        tensors = self._tensors.read(tensor_tables, set(table.integers("inputs")))
        graph = Graph(
            tuple(self._node(node, index, tensors) for index, node in enumerate(node_tables)),
            tuple(_pick(tensors, index, "input tensor") for index in table.integers("inputs")),
            tuple(_pick(tensors, index, "output tensor") for index in table.integers("outputs")),
            tuple(tensors),
            table.text("name"),
        )
        check_order(graph)
        return graph

    def _node(self, table: Table, index: int, tensors: list[Tensor]) -> Node:
        name = self._operator(table)
        try:
            return Node(
                options.read(name, table),
                tuple(
                    None if at == schema.LEFT_OUT else _pick(tensors, at, "tensor") for at in table.integers("inputs")
                ),
                tuple(_pick(tensors, at, "tensor") for at in table.integers("outputs")),
                index,
                tuple(_pick(tensors, at, "tensor") for at in table.integers("intermediates")),
            )
        except ValueError as error:
            raise ValueError(f"node {index} ({name}): {error}") from None


def _operator_name(table: Table) -> str:
    # Old files have only the one-byte field, and new ones cap it at 127.
    code = max(table.scalar("builtin_code"), table.scalar("deprecated_builtin_code"))
    name = schema.names("BuiltinOperator").get(code, f"BUILTIN_{code}")
    if code == schema.CUSTOM:
        name = table.text("custom_code")
        if name == "edgetpu-custom-op":
            raise ValueError("the model was compiled for an Edge TPU; use the .tflite that it was compiled from")
        if not name or not name.isprintable() or name in schema.numbers("BuiltinOperator"):
            raise ValueError(f"a custom operator cannot be named {name!r}")
    elif (version := table.scalar("version")) > MAX_VERSION:
        raise ValueError(f"the file asks for version {version} of {name}, which litejit does not know")
    return name


def _signatures(model: Table, graphs: Sequence[Graph]) -> dict[str, Signature]:
    """Tools that edit a graph often leave its signature as it was. The model still runs, so that is no error."""
    found = {}
    for table in model.tables("signature_defs", "SignatureDef"):
        if (index := table.scalar("subgraph_index")) < len(graphs):
            inputs, outputs = (_named_ends(table, end, getattr(graphs[index], end)) for end in ("inputs", "outputs"))
            found[table.text("signature_key")] = Signature(index, inputs, outputs)
    return found


def _named_ends(signature: Table, field: str, ends: Sequence[Tensor]) -> dict[str, int]:
    """A name for any other tensor goes to the one end that has none, if there is no doubt, and is otherwise dropped."""
    signature.source.spend(len(ends))
    named = {entry.text("name"): entry.scalar("tensor_index") for entry in signature.tables(field, "TensorMap")}
    indices = {tensor.index for tensor in ends}
    stale, unnamed = [name for name, index in named.items() if index not in indices], indices - set(named.values())
    if len(stale) == len(unnamed) == 1:
        named[stale[0]] = unnamed.pop()
    return {name: index for name, index in named.items() if index in indices}


def _pick(items: Sequence[Item], index: int, what: str) -> Item:
    if not 0 <= index < len(items):
        raise ValueError(f"{what} {index} does not exist; there are {len(items)}")
    return items[index]
