"""Plain RNNs: state = activation(weights @ x + recurrent weights @ state + bias), and the state is the output."""

from __future__ import annotations

from typing import Any

from litejit.ops.base import Arrays, operator
from litejit.ops.recurrent.base import Recurrent, both_ways
from litejit.ops.recurrent.parts import Gate, Parts


def _parts(x: Any, layer: Arrays, auxiliary_weights: Any = None) -> Parts:
    weights, recurrent, bias, state = layer
    gate = Gate(weights, recurrent, bias=bias, auxiliary=auxiliary_weights)
    return Parts(x, (Gate(), Gate(), gate, Gate()), None, None, state, None)


@operator("RNN")
class Rnn(Recurrent):
    """One step. It takes the input, the weights, the recurrent weights, the bias and the state."""

    arity = (5, 5)
    rank = 2

    def arrange(self, inputs: Arrays) -> list[Parts]:
        return [_parts(inputs[0], inputs[1:5])]


@operator("UNIDIRECTIONAL_SEQUENCE_RNN")
class UnidirectionalSequenceRnn(Rnn):
    options_table = "SequenceRNNOptions"
    rank = 3
    time_major: bool = False


@operator("BIDIRECTIONAL_SEQUENCE_RNN")
class BidirectionalSequenceRnn(Recurrent):
    """Takes the input, RNN's other four for each direction, and perhaps an auxiliary input with weights for each."""

    arity = (9, 12)
    time_major: bool = False
    merge_outputs: bool = False

    def arrange(self, inputs: Arrays) -> list[Parts]:
        x = inputs[0]
        return both_ways(_parts(x, inputs[1:5], inputs[10]), _parts(x, inputs[5:9], inputs[11]), inputs[9])
