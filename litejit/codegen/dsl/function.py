"""A function under construction: constants, variables, control flow and calls.

It writes LLVM's text form directly, which is what llvmlite parses in any case; going through `llvmlite.ir` objects
first would add more time than the rest of the front end takes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import chain, count
from typing import Any

from litejit.codegen.dsl.memory import Cursor, Ptr
from litejit.codegen.dsl.symbolic import Symbolic
from litejit.codegen.dsl.types import Type, boolean, i32, i64
from litejit.codegen.dsl.values import Gap, Vec, select_extreme
from litejit.codegen.dsl.variables import Loop, Var


class Function:
    """`int32 name(void *, ...)`, which returns 0 unless it leaves earlier."""

    def __init__(self, name: str, parameters: int = 1, masks: bool = False) -> None:
        self.name = name
        self.masks = masks  # whether the target can mask loads and stores by the byte
        self.extreme: Callable[[Vec, Vec, bool], Vec] = select_extreme  # behind `maximum` and `minimum` of floats
        self.bound: Callable[[Vec, Vec, bool], Vec] = select_extreme  # and where the second is known not to be NaN
        self.blend: Callable[[Vec, Vec, Vec], Vec] | None = None  # behind `select` on vectors of floats
        self.parameters = [Ptr(self, f"%p{index}") for index in range(parameters)]
        self.declarations: dict[str, str] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._sections = [self._lines]  # all of the body, of which `_lines` is the part being written
        self._numbers = count(1)
        self._arguments = count(0, 8)
        self._supplied: list[Any] = []
        self._prefix = "%"  # LLVM parses numbers faster than names, but they must rise through the text
        self.blocks = 0  # that have been begun
        self.joins = 0  # those of them that may be entered from another than the block before
        self.loops: list[Loop] = []  # that are open

    # A kernel's one parameter points at its arguments, which it takes in the order of its `Call`.

    def pointer(self) -> Ptr:
        return self._supplied.pop() if self._supplied else (self.parameters[0] + next(self._arguments)).pointer()

    def integer(self) -> Vec:
        if self._supplied:
            return self.index(self._supplied.pop())
        return (self.parameters[0] + next(self._arguments)).load(i64)

    def supply(self, *arguments: Ptr | Vec | int) -> None:
        """The next arguments are these, ahead of the call's own. So one kernel can be written inside another."""
        self._supplied = list(reversed(arguments))

    def take_sizes(self, count: int) -> None:
        """The next arguments are those of the `Symbolic` sizes."""
        sizes, there = [self.integer() for _ in range(count)], self.bookmark()

        @cache
        def multiple(argument: int, factor: int) -> Vec:
            with there():
                return sizes[argument] * factor

        self._multiple = multiple

    def _evaluate(self, size: Symbolic) -> Vec:
        """Multiples are worked out once, at the start. Those that an address's scale can give share a register."""
        scale = min(size.factor & -size.factor, 8)
        value = self._multiple(size.argument, size.factor // scale)
        value = value * scale if scale > 1 else value
        return value + size.constant if size.constant else value

    def constant(self, type: Type, number: float | Symbolic, lanes: int | None = None) -> Vec:
        if isinstance(number, Symbolic):
            value = self._evaluate(number).to(type)
            return value if lanes is None else value.splat(lanes)
        literal = type.literal(number)
        return Vec(self, type, lanes, literal if lanes is None else f"splat ({type.llvm} {literal})")

    def vector(self, type: Type, numbers: Iterable[float]) -> Vec:
        elements = [f"{type.llvm} {type.literal(number)}" for number in numbers]
        return Vec(self, type, len(elements), f"<{', '.join(elements)}>")

    def index(self, number: int | Vec) -> Vec:
        return number.to(i64) if isinstance(number, Vec) else self.constant(i64, number)

    def stack(self, size: int) -> Ptr:
        """A few vectors' worth of private memory; anything larger belongs in the arena."""
        return Ptr(self, self.allocate(f"[{size} x i8], align {64 if size >= 64 else 16}"))

    @contextmanager
    def loop(self, stop: int | Vec, start: int | Vec = 0, step: int | Vec = 1) -> Iterator[Vec]:
        """Run the body for each index of `range(start, stop, step)`, with a positive step; yields the index."""
        entered = isinstance(stop, int) and isinstance(start, int) and start < stop
        if entered and isinstance(step, int) and stop <= start + step:
            yield self.index(start)
            return
        body, done = self._label(), self._label()
        counter = Var(self.index(start))
        if entered:
            self._jump(f"br label %{body}", body)
        else:
            self._branch(self.index(start) < self.index(stop), body, done)
        with self._loop_body():
            index = counter.value
            yield index
            counter.value = following = index + step
        self._jump(f"br {following < self.index(stop)}, label %{body}, label %{done}", done, joins=not entered)

    @contextmanager
    def cursors(self, count: int, *walks: tuple[Ptr, int]) -> Iterator[list[Ptr]]:
        """A loop with no index. Yields pointers that each move by their stride, of which the first is not 0."""
        if count == 1:
            yield [start for start, _ in walks]
            return
        (first, stride), slots = walks[0], [self.allocate("ptr") for _ in walks]
        body, done = self._label(), self._label()
        end = (first + count * stride).opaque()
        for slot, (start, _) in zip(slots, walks, strict=True):
            self.emit(f"store {start}, ptr {slot}")
        self._jump(f"br label %{body}", body)
        places: list[Ptr] = [Cursor(self, Ptr(self, slot).pointer().base) for slot in slots]
        with self._loop_body():
            yield places
        moved = [(place + stride).opaque() for place, (_, stride) in zip(places, walks, strict=True)]
        for slot, place in zip(slots, moved, strict=True):
            self.emit(f"store {place}, ptr {slot}")
        going = self.value(boolean, None, f"icmp ne {moved[0]}, {end.base}")
        self._jump(f"br {going}, label %{body}, label %{done}", done)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Vec], None]]:
        """Repeat the body; yields a function that leaves the loop if its condition holds."""
        body, done = self._label(), self._label()

        def leave_if(condition: Vec) -> None:
            self._branch(~condition, self._label(), done)

        self._jump(f"br label %{body}", body)
        with self._loop_body():
            yield leave_if
        self._jump(f"br label %{body}", done, joins=True)

    @contextmanager
    def when(self, condition: Vec) -> Iterator[None]:
        done = self._label()
        self._branch(condition, self._label(), done)
        yield
        self._jump(f"br label %{done}", done, joins=True)

    def keep_order(self, value: Vec) -> None:
        """LLVM's schedulers move no instruction across this place, which follows the making of `value`."""
        self.declarations["llvm.fake.use"] = "declare void @llvm.fake.use(...)"
        self.emit(f"call void (...) @llvm.fake.use({value})")

    def leave(self, status: int | Vec = 0) -> None:
        self._jump(f"ret {self.index(status).to(i32)}", self._label(), joins=True)

    def call(self, function: Ptr | str, *arguments: Vec | Ptr) -> Vec:
        """Call a function that returns an int32, by address or, if it is in this object, by name."""
        target = f"@{function}" if isinstance(function, str) else str(function).removeprefix("ptr ")
        return self.value(i32, None, f"call i32 {target}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, type: Type, lanes: int | None, *arguments: Vec | Ptr) -> Vec:
        return self.value(type, lanes, self._invocation(name, type.spell(lanes), arguments))

    def intrinsics(self, name: str, count: int, type: Type, lanes: int, *arguments: Vec | Ptr) -> list[Vec]:
        """An intrinsic with several results."""
        together = f"{{{', '.join([type.spell(lanes)] * count)}}}"
        results = self.assign(self._invocation(name, together, arguments))
        return [self.value(type, lanes, f"extractvalue {together} {results}, {number}") for number in range(count)]

    def procedure(self, name: str, *arguments: Vec | Ptr) -> None:
        """An intrinsic with no result."""
        self.emit(self._invocation(name, "void", arguments))

    def _invocation(self, name: str, result: str, arguments: tuple[Vec | Ptr, ...]) -> str:
        if name not in self.declarations:
            types = ", ".join(argument.spelling if isinstance(argument, Vec) else "ptr" for argument in arguments)
            self.declarations[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _branch(self, condition: Vec, onward: str, otherwise: str) -> None:
        self._jump(f"br {condition}, label %{onward}, label %{otherwise}", onward)

    def _jump(self, instruction: str, following: str, joins: bool = False) -> None:
        """End a block and begin the next, which `joins` unless this is the only way into it."""
        self.emit(f"{instruction}\n{following}:")
        self.blocks += 1
        self.joins += joins

    @contextmanager
    def _loop_body(self) -> Iterator[None]:
        """The body of a loop, which is also entered from its end."""
        self.joins += 1
        self.loops.append(Loop())
        yield
        for variable in self.loops.pop().carried:
            variable.write_stores()

    # The rest serves the DSL's own modules.

    def bookmark(self) -> Callable[[], AbstractContextManager[None]]:
        """Gives a context in which code is written at this place, whatever has followed it since."""
        section, self._lines = self._lines, []
        self._sections.append(self._lines)

        @contextmanager
        def there() -> Iterator[None]:
            current, self._lines, self._prefix = (self._lines, self._prefix), section, "%v"
            yield
            self._lines, self._prefix = current

        return there

    def alignment(self, type: Type, lanes: int | None) -> int:
        """What the address of a load or a store is a multiple of."""
        return 1

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def gap(self) -> Gap:
        """Room for a line that may turn out to be needed."""
        self._lines.append("")
        return self._lines, len(self._lines) - 1

    def fresh(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def assign(self, instruction: str) -> str:
        name = self.fresh()
        self._lines.append(f"{name} = {instruction}")
        return name

    def value(self, type: Type, lanes: int | None, instruction: str) -> Vec:
        return Vec(self, type, lanes, self.assign(instruction))

    def allocate(self, spelling: str) -> str:
        name = f"%s{next(self._numbers)}"
        self._slots.append(f"{name} = alloca {spelling}")
        return name

    def discard(self) -> None:
        """Free the text now. Values refer back to their function, so it would wait for the garbage collector."""
        for lines in self._slots, *self._sections:
            lines.clear()

    def text(self, linkage: str = "", attributes: str = "") -> str:
        parameters = ", ".join(map(str, self.parameters))
        head = f"define {linkage} i32 @{self.name}({parameters}) #0 {attributes} {{"
        return "\n".join([head, *self._slots, *chain(*self._sections), "ret i32 0", "}"])
