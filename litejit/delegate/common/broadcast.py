"""Broadcasting as arithmetic on shapes: the axes that matter, and boxes of work."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from litejit.graph import Shape
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div

Pattern = tuple[bool, ...]  # for each axis, whether a tensor varies along it


def strides(sizes: Sequence[int], pattern: Pattern) -> list[int]:
    """In elements; 0 along the axes on which the tensor is repeated."""
    own = [size if varies else 1 for size, varies in zip(sizes, pattern, strict=True)]
    return [math.prod(own[axis + 1 :]) * varies for axis, varies in enumerate(pattern)]


def positions(sizes: Sequence[int], pattern: Pattern) -> np.ndarray:
    """For each element of an output of these sizes, which of the tensor's elements it takes."""
    return np.array(strides(sizes, pattern)) @ np.indices(sizes).reshape(len(sizes), -1)


@frozen
class Broadcasting:
    """The output's axes, with neighbours merged wherever every input treats them alike, and each input's pattern."""

    sizes: Shape
    patterns: tuple[Pattern, ...]

    @classmethod
    def of(cls, output: Shape, inputs: Sequence[Shape]) -> Broadcasting:
        whole = math.prod(output)
        padded = [
            output if math.prod(shape) == whole else (1,) * (len(output) - len(shape)) + shape for shape in inputs
        ]
        sizes: list[int] = []
        columns: list[Pattern] = []
        for axis, size in enumerate(output):
            column = tuple(shape[axis] > 1 for shape in padded)
            if columns and column == columns[-1]:
                sizes[-1] *= size
            elif size > 1:
                sizes.append(size)
                columns.append(column)
        return cls(tuple(sizes or [1]), tuple(zip(*(columns or [(True,) * len(inputs)]), strict=True)))

    def offset(self, number: int, element: int) -> int:
        """Which of an input's elements this one of the output takes."""
        index = np.unravel_index(element, self.sizes)
        return int(np.dot(index, strides(self.sizes, self.patterns[number])))

    def span(self, number: int, elements: range) -> range:
        """A range of an input's elements that holds all that these of the output take, and moves on as they do."""
        pattern = self.patterns[number]
        first_repeated = (*pattern, False).index(False)
        block = math.prod(self.sizes[first_repeated:])
        own = math.prod(size for size, varies in list(zip(self.sizes, pattern, strict=True))[first_repeated:] if varies)
        return range(elements.start // block * own, ceil_div(elements.stop, block) * own)

    def boxes(self, elements: range) -> Iterator[tuple[int, Shape]]:
        """Cut a range of the output into boxes: the first element of each, and its sizes along the last few axes."""
        start = elements.start
        while start < elements.stop:
            for axis, size in enumerate(self.sizes):
                block = math.prod(self.sizes[axis + 1 :])
                count = min((elements.stop - start) // block, size - start // block % size)
                if count and start % block == 0:
                    yield start, (count, *self.sizes[axis + 1 :])
                    start += count * block
                    break
