"""Check that loading takes time and memory in proportion to the number of nodes.

Each model is loaded and called once in a new process with an empty cache. A linear cost shows as a figure per added
node that does not rise from one size to the next.
"""

import click
from harness import arguments, process, report
from harness.layers import RELU, Layers

from litejit import ops


def chain(net, x, nodes):
    for place in range(nodes):
        x = net.depthwise(x) if place % 2 else net.conv(x, 16, activation=RELU)
    return x


def elementwise(net, x, nodes):
    for place in range(nodes):
        x = net.apply(ops.Mul() if place % 2 else ops.Add(), x, net.noise(16))
    return x


def fan(net, x, nodes):
    """Half of the tensors are alive at once, which is the hard case for a memory planner."""
    total, *branches = (net.conv(x, 16) for _ in range(nodes // 2))
    for branch in branches:
        total = net.apply(ops.Add(), total, branch)
    return total


def varied(net, x, nodes):
    """Operators and channel counts are drawn at random, which is the hard case for a compiler: few layers are alike."""

    def channels():
        return int(net.rng.integers(8, 129))

    layers = [
        lambda x: net.conv(x, channels(), activation=RELU),
        lambda x: net.conv(x, channels()),
        lambda x: net.conv(x, channels(), 3, activation=RELU),
        lambda x: net.depthwise(x, activation=RELU),
        lambda x: net.depthwise(x, 5),
        lambda x: net.pool(x, 3, 1),
        lambda x: net.pool(x, 2, 1, ops.AveragePool2D),
        lambda x: net.apply(ops.Add(), x, net.noise(x.shape[3])),
        lambda x: net.apply(ops.Mul(), x, net.noise(x.shape[3])),
        lambda x: net.apply(ops.HardSwish(), x),
    ]
    for choice in net.rng.integers(len(layers), size=nodes):
        x = layers[choice](x)
    return x


GRAPHS = {graph.__name__: graph for graph in (chain, elementwise, fan, varied)}


def measure(graph: str, kind: str, nodes: int) -> process.Start:
    net = Layers()
    with process.scratch_model(net.file(GRAPHS[graph](net, net.input((1, 8, 8, 16)), nodes), kind)) as path:
        return process.first_result(process.LITEJIT, path)


@click.command(help=__doc__)
@click.option("--graph", "graphs", type=click.Choice(list(GRAPHS)), multiple=True, default=list(GRAPHS))
@click.option("--type", "kinds", type=click.Choice(["qs8", "fp32"]), multiple=True, default=["qs8", "fp32"])
@click.option("--nodes", "sizes", type=click.IntRange(11), multiple=True, default=[100, 1000, 10_000])
@arguments.quick
def main(graphs, kinds, sizes, quick):
    report.header("graph", "nodes", "time", "per added node", "peak memory", "per added node")
    for graph in graphs:
        for kind in kinds:
            fewer, before = 10, measure(graph, kind, 10)
            for nodes in sorted(set(sizes))[: 2 if quick else None]:
                start, added = measure(graph, kind, nodes), nodes - fewer
                time = report.duration(start.seconds), f"{(start.seconds - before.seconds) / added * 1e3:.2f} ms"
                memory = report.megabytes(start.peak), f"{(start.peak - before.peak) / added / 1e3:.1f} kB"
                report.row(f"{graph} {kind}", f"{nodes:,}", *time, *memory)
                fewer, before = nodes, start


if __name__ == "__main__":
    main()
