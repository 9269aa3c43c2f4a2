"""One call in the schedule for many equal ones, so that the time to plan does not grow with a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from litejit.codegen.dsl import Function, i64
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.steps import Address, Call, Kernel
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, share

MOST_SEPARATE = 16  # calls; so few are quicker to plan than one more kernel is to compile


@frozen
class Repeated(Kernel):
    """Runs `kernel` in a loop.

    It takes the kernel's own arguments, then the number of rounds, then the stride of each argument that moves.
    """

    kernel: Kernel
    arguments: int
    moving: tuple[int, ...]  # positions among them

    def emit(self, k: Function, isa: Isa) -> None:
        given = k.parameters[0]
        words = [(given + 8 * at).load(i64) for at in range(self.arguments + 1 + len(self.moving))]
        firsts, (rounds, *strides) = words[: self.arguments], words[self.arguments :]
        stride_of = dict(zip(self.moving, strides, strict=True))
        current = k.parameters[0] = k.stack(8 * self.arguments)
        with k.loop(rounds) as number:
            for at, first in enumerate(firsts):
                (current + 8 * at).store(first + number * stride_of[at] if at in stride_of else first)
            self.kernel.emit(k, isa)
        k.parameters[0] = given


def for_each(items: range, calls: Callable[[int], Iterable[Call]]) -> Iterator[Call]:
    """The calls of all items, in any order. They may differ only in arguments that move by equal strides."""
    if len(items) <= MOST_SEPARATE:
        for item in items:
            yield from calls(item)
        return
    for first, second in zip(calls(items[0]), calls(items[1]), strict=True):
        hidden = 2 if first.stream and first.stream.slots else 0  # the schedule puts those for prefetching in front
        pairs = enumerate(zip(first.arguments, second.arguments, strict=True), hidden)
        strides = {at: stride for at, (a, b) in pairs if (stride := _offset(b) - _offset(a))}
        kernel = Repeated(first.kernel, hidden + len(first.arguments), tuple(strides))
        yield first._replace(kernel=kernel, arguments=(*first.arguments, len(items), *strides.values()), clip=None)


def in_chunks(rows: range, size: int, calls: Callable[[range], Iterable[Call]]) -> Iterator[Call]:
    """Very many chunks all have `size` rows, so that they can be a loop. The last few share what is left."""
    looped = len(rows) // size - 1 if len(rows) > (MOST_SEPARATE + 2) * size else 0
    yield from for_each(range(looped), lambda number: calls(rows[number * size : (number + 1) * size]))
    rest = rows[looped * size :]
    for number in range(chunks := ceil_div(len(rest), size)):
        yield from calls(share(rest, number, chunks))


def by_image(rows: range, height: int, calls: Callable[[int, range], Iterable[Call]]) -> Iterator[Call]:
    """The calls for rows that are counted through a batch. `calls` takes an image and some of its own rows."""

    def part(image: int) -> Iterable[Call]:
        return calls(image, range(max(rows.start - image * height, 0), min(rows.stop - image * height, height)))

    touched = range(rows.start // height, ceil_div(rows.stop, height))
    for images in touched[:1], touched[1:-1], touched[1:][-1:]:
        yield from for_each(images, part)


def _offset(argument: Address | int) -> int:
    return argument.offset if isinstance(argument, Address) else argument
