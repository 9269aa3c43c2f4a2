"""What the tools share: the peers and the timing method, generated models, tables and the chart."""
