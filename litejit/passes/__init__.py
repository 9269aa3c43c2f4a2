"""From graph to graph, for every back end: fixing shapes, folding constants, batching and rewriting."""
