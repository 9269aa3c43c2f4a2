"""Operators that carry a state from one step of time to the next: LSTMs, plain RNNs and SVDF."""
