"""Checking that a graph's nodes can run in the order given."""

from litejit.graph import Graph, Node, Tensor


def check_order(graph: Graph) -> None:
    """Every tensor gets its value in one way only, and before it is read. That rules out cycles too."""
    origins: dict[Tensor, Node | str] = {}

    def define(tensor: Tensor, origin: Node | str) -> None:
        if tensor.constant:
            raise ValueError(f"tensor {tensor!r} is a constant, but is also set by {origin}")
        if tensor in origins:
            raise ValueError(f"tensor {tensor!r} is set twice, by {origins[tensor]} and by {origin}")
        origins[tensor] = origin

    def use(tensor: Tensor, reader: Node | str) -> None:
        if tensor in origins or tensor.stored is not None or tensor.variable:
            return
        if tensor in graph.producers:
            raise ValueError(
                f"{reader} reads tensor {tensor!r} before {graph.producers[tensor]} writes it: "
                "the nodes are out of order or form a cycle"
            )
        if tensor.size:  # a constant with no elements has no data to show
            raise ValueError(f"{reader} reads tensor {tensor!r}, which has no data and which nothing writes")

    for position, tensor in enumerate(graph.inputs):
        define(tensor, f"input {position}")
    for node in graph.nodes:
        for operand in filter(None, node.inputs):
            use(operand, node)
        for tensor in node.outputs:
            define(tensor, node)
    for position, tensor in enumerate(graph.outputs):
        use(tensor, f"output {position}")
