"""Sizes that are known only at run time, which stand in for integers so that one source gives both kinds of kernel."""

from __future__ import annotations

from typing import Any, cast

from litejit.graph.frozen import frozen


@frozen
class Symbolic:
    """`factor * argument + constant`, where the argument is one of `Function.take_sizes` and is not negative.

    The DSL takes it wherever it takes an int. Any operation whose result would depend on the argument in another way,
    such as a comparison that could go either way, raises TypeError. It equals no int.
    """

    argument: int
    factor: int = 1
    constant: int = 0

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int):
            return Symbolic(self.argument, self.factor, self.constant + other)
        if isinstance(other, Symbolic) and other.argument == self.argument:
            return self._with(self.factor + other.factor, self.constant + other.constant)
        return NotImplemented

    def __mul__(self, other: Any) -> Any:
        return self._with(self.factor * other, self.constant * other) if isinstance(other, int) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __divmod__(self, divisor: int) -> tuple[Any, int]:
        if self.factor % divisor:
            raise TypeError(f"{self} has no fixed remainder by {divisor}")
        return self._with(self.factor // divisor, self.constant // divisor), self.constant % divisor

    def __floordiv__(self, divisor: int) -> Any:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> int:
        return divmod(self, divisor)[1]

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __lt__(self, other: int) -> bool:
        return _is_negative(self - other)

    def __gt__(self, other: int) -> bool:
        return _is_negative(other - self)

    def __le__(self, other: int) -> bool:
        return not self > other

    def __ge__(self, other: int) -> bool:
        return not self < other

    def _with(self, factor: int, constant: int) -> Symbolic | int:
        return Symbolic(self.argument, factor, constant) if factor else constant


def _is_negative(size: Symbolic | int) -> bool:
    factor, constant = terms(cast(int, size))
    if factor and (factor < 0) != (constant < 0):
        raise TypeError(f"the sign of {size} is known only at run time")
    return constant < 0


def terms(size: int) -> tuple[int, int]:
    """The factor and the constant of a size that may be symbolic."""
    return (size.factor, size.constant) if isinstance(size, Symbolic) else (0, size)


class Sizes:
    """Makes symbolic sizes, and keeps the arguments that give them their values."""

    def __init__(self) -> None:
        self.arguments: list[int] = []

    def __call__(self, value: int, least: int = 1, step: int = 1) -> int:
        """One that ranges in steps from `least`, or from just above it. A value below `least` stays as it is."""
        if value < least:
            return value
        argument, rest = divmod(value - least, step)
        self.arguments.append(argument)
        return cast(int, Symbolic(len(self.arguments) - 1, step, least + rest))
