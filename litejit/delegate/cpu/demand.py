"""The rows and columns of a chain's earlier steps that a part of its last step needs."""

from __future__ import annotations

from collections.abc import Sequence

from litejit.delegate.common.context import Context
from litejit.delegate.cpu.steps import Step
from litejit.graph import Tensor
from litejit.graph.sizes import ceil_div


class Demand:
    """The bytes of each tensor that some rows of a chain's later steps read."""

    def __init__(self, context: Context) -> None:
        self._home, self._span = context.home, context.span
        self.bytes: dict[Tensor, range] = {}  # by the tensor whose memory it is

    def add(self, step: Step, rows: range) -> None:
        for tensor in step.inputs if rows else ():
            if new := self._span(tensor, step.needs(tensor, rows)):
                old = self.bytes.get(self._home(tensor), new)
                self.bytes[self._home(tensor)] = range(min(old.start, new.start), max(old.stop, new.stop))

    def rows(self, producer: Step) -> range:
        """The rows of a banded step that hold them."""
        output = producer.outputs[0]
        wanted, size = self.bytes.get(self._home(output), range(0)), output.nbytes // producer.rows
        return range(wanted.start // size, ceil_div(wanted.stop, size))


def columns_needed(steps: Sequence[Step], columns: range, context: Context) -> list[range]:
    """Each step's columns, given the last one's: all of them, unless its one reader takes only some channels."""
    found = [*(range(step.columns) for step in steps[:-1]), columns]
    for at in reversed(range(1, len(steps))):
        producer, reader = steps[at - 1 : at + 1]
        if len(found[at]) == reader.columns or not (channels := reader.channels_read(found[at])):
            break
        output = context.home(producer.outputs[0])
        if [x for step in steps[at:] for x in step.inputs if context.home(x) is output] != [reader.inputs[0]]:
            break
        found[at - 1] = producer.columns_writing(channels)
    return found
