"""The StableHLO operators that LiteRT runs on a CPU. They work on stored values, and ignore any scale."""
