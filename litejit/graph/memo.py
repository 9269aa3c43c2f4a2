"""Slow results, such as packed weights and proofs, kept from one resize of a model to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_KEPT_RESULTS = 8  # for each owner

_remembered: WeakKeyDictionary[object, dict[Hashable, Any]] = WeakKeyDictionary()


def remember(owner: object, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, computed once for as long as `owner`, a constant or a quantization, lives.

    Both keep their identity when a model is resized, so new shapes reuse packed weights and proofs. Neither the key
    nor the result may refer to the owner.
    """
    results = _remembered.setdefault(owner, {})
    try:
        return results[key]
    except KeyError:
        if len(results) >= _KEPT_RESULTS:
            results.clear()
    return results.setdefault(key, make())
