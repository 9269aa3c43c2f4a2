"""What the runtime asks of a back end: to claim nodes, compile them, allocate a frame, and run it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from litejit.graph import Graph, Node

if TYPE_CHECKING:
    from litejit.ops import Runner


@dataclass(frozen=True)
class StepInfo:
    """What a profile, a listing or an error says about one step."""

    nodes: tuple[int, ...]  # the file's indices of the nodes that it covers
    operators: tuple[str, ...]  # their names
    kernel: str  # the kernel and its schedule, in words
    traffic: int  # bytes read and written
    symbols: tuple[str, ...] = ()  # the functions that it calls
    macs: int = 0
    integer: bool = False  # whether its multiply-adds are 8-bit
    failure: str = "an index is out of range"  # what it means if the step fails
    cycles: float = 0  # an estimate of its time
    clipped: float = 0  # the share of that which follows the true length, in a bucket's plan


def ranges(numbers: Sequence[int]) -> str:
    """1, 2, 3 and 7 as "1-3 7"."""
    present = set(numbers)
    starts, ends = (sorted(number for number in present if number + side not in present) for side in (-1, 1))
    return " ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def fused(operators: Sequence[str]) -> str:
    """A step's operators as "CONV_2D + 2 ADD"."""
    return " + ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(operators).items())


class Frame(Protocol):
    """The working memory in which one caller runs an executable. One thread at a time may use it."""

    @property
    def run(self) -> Callable[[], int]:
        """A function that gives 0, or 1 + the number of the step that failed."""

    def bind(self, arrays: Sequence[np.ndarray], rows: int = 1) -> None:
        """Run on these contiguous arrays, the partition's inputs and then its outputs, once for each of their rows."""

    def unbind(self) -> None:
        """Let go of the arrays."""

    def profile(self) -> Sequence[tuple[float, int]]:
        """Run, and give the seconds that each step took and how many times it ran, over all rows and turns."""


class Executable(Protocol):
    """A compiled partition. It holds no state, so threads share it, and it pickles, so the disk cache holds it."""

    steps: tuple[StepInfo, ...]
    arena_size: int  # the bytes that a frame takes
    max_rows: int  # the most that a frame should be bound to at once
    # The positions of an input and an output that may be bound to one array, which is then updated and not copied.
    in_place: tuple[tuple[int, int], ...]

    def allocate(self, runner: Runner | None = None) -> Frame: ...


class DiskCache(Protocol):
    """Where a back end may keep code for other models and processes. Any entry may go at any time."""

    def load(self, key: str) -> Any: ...

    def store(self, key: str, value: Any) -> None: ...


class Backend(Protocol):
    """One way to run the nodes of one model. Its `repr` has all the settings that its executables depend on."""

    is_cpu: ClassVar[bool]  # only there can a bucket stand in for a plan, or threads take whole rows

    @property
    def isa(self) -> str:
        """What it runs on, in words."""

    @property
    def threads(self) -> int: ...

    def refusal(self, node: Node) -> str | None:
        """Why it leaves a specialized node, or None if it claims it."""

    def rounding(self, graph: Graph, node: Node, axes: Sequence[int]) -> Callable[[Node], Hashable] | None:
        """A function of this node at any size, with equal values for the sizes at which it rounds floats alike.

        `axes` are the open ones of its first input. None says that all sizes round alike, and a ValueError that masks
        would change the rounding even at the same size.
        """

    def split(self, graph: Graph) -> list[Graph]:
        """Partitions in running order. It claims all the nodes of each, or none."""

    def compile(self, partition: Graph) -> Executable: ...

    def assembly(self, partition: Graph) -> dict[str, str]:
        """The text of each kernel, by its symbol."""

    def ceiling(self, integer: bool) -> float:
        """The GMAC/s that it reaches in a loop of nothing but 8-bit, or float, multiply-adds."""

    @property
    def call_on_device(self) -> Callable[[Any, Sequence[Any]], list[Any] | None] | None:
        """With memory of its own: a function that gives a `Model`'s outputs for inputs there, and None for others."""

    def restored(self, executable: Executable) -> None:
        """Take note of an executable from the disk cache, so that later ones share its weights."""
