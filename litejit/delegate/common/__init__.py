"""What the back ends share of lowering: groups of nodes, views, moves, broadcasts, buffers and the arena."""
