"""Running a graph: compiled partitions and reference nodes in order, profiling, and the public classes."""
