"""Frozen dataclasses that are quick to declare.

`dataclass(frozen=True)` compiles six methods for each class, and a cold start declares hundreds of classes. Here the
methods are closures instead. `dataclasses.field`, `fields` and `replace` work as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@overload
def frozen(cls: type[T], /) -> type[T]: ...
@overload
def frozen(*, eq: bool = True, kw_only: bool = False) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, eq: bool = True, kw_only: bool = False) -> Any:
    """As `dataclass(frozen=True)`. The two cannot be mixed among a class's bases."""
    if cls is None:
        return partial(frozen, eq=eq, kw_only=kw_only)
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would take its time to write one
    dataclass(cls, init=False, repr=False, eq=False, kw_only=kw_only)
    cls.__init__, cls.__setattr__, cls.__delattr__ = _initializer(cls), _refuse, _refuse
    if cls.__repr__ is object.__repr__:
        cls.__repr__ = _represent
    if eq and "__eq__" not in vars(cls):
        key = attrgetter("__class__", *(each.name for each in fields(cls) if each.compare))
        cls.__eq__ = lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented
        cls.__hash__ = vars(cls).get("__hash__") or (lambda self: hash(key(self)))
    return cls


def _initializer(cls: type) -> Callable[..., None]:
    declared, finish = fields(cls), getattr(cls, "__post_init__", None)
    defaults = {each.name: each.default for each in declared}
    positional = [each.name for each in declared if not each.kw_only]
    lacking: list[tuple[str, Any]] = [(each.name, each.default_factory) for each in declared if each.default is MISSING]

    def initialize(self: object, /, *arguments: object, **named: object) -> None:
        values = vars(self)
        values.update(defaults)
        values.update(zip(positional, arguments, strict=False))
        values.update(named)
        if len(arguments) > len(positional) or len(values) > len(defaults):
            raise TypeError(f"{cls.__name__} has only the fields {', '.join(defaults)}")
        if arguments and named and not named.keys().isdisjoint(positional[: len(arguments)]):
            raise TypeError(f"{cls.__name__} got a field twice")
        for name, factory in lacking:
            if values[name] is MISSING:
                if factory is MISSING:
                    raise TypeError(f"{cls.__name__} needs the field {name}")
                values[name] = factory()
        if finish:
            finish(self)

    return initialize


def _refuse(self: object, name: str, *_value: object) -> None:
    raise FrozenInstanceError(f"cannot change the field {name!r} of {type(self).__name__}")


def _represent(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
