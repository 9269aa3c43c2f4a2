"""`Feedback`: outputs that stay inside, as the next call's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from litejit.delegate import aligned
from litejit.runtime.locks import Locked


class Feedback(Locked, MutableMapping[str, np.ndarray]):
    """The values, by their inputs' names, that the models loaded with it pass on from call to call.

    `pairs` gives the input for each output, by name. By default each output goes to the input of its own name.
    Calls update `arrays` in place, so reading or setting an item makes a copy.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, pairs: Mapping[str, str] | None = None) -> None:
        self.pairs = None if pairs is None else dict(pairs)
        self.arrays: dict[str, np.ndarray] = {}
        self.renew_lock()

    def __getitem__(self, name: str) -> np.ndarray:
        with self.lock:
            return self.arrays[name].copy()

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        with self.lock:
            self.arrays[name] = aligned.copy(np.asarray(value))

    def __delitem__(self, name: str) -> None:
        with self.lock:
            del self.arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.arrays))

    def __len__(self) -> int:
        return len(self.arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Feedback, (self.pairs,), None, None, iter(self.items())
