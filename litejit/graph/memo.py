"""Slow results, such as packed weights and proofs, kept from one resize of a model to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import finalize

T = TypeVar("T")

_KEPT_RESULTS = 8  # for each owner

_remembered: dict[int, dict[Hashable, Any]] = {}  # by the identity of the owner, which may be an array


def remember(owner: object, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, computed once for as long as `owner`, a constant, its data or a quantization, lives.

    All keep their identity when a model is resized, so new shapes reuse packed weights and proofs. Neither the key
    nor the result may refer to the owner.
    """
    if (results := _remembered.get(id(owner))) is None:
        finalize(owner, _remembered.pop, id(owner), None).atexit = False
        results = _remembered.setdefault(id(owner), {})
    try:
        return results[key]
    except KeyError:
        if len(results) >= _KEPT_RESULTS:
            results.clear()
    return results.setdefault(key, make())
