"""How a scatter or a window combines two values."""

from __future__ import annotations

from enum import IntEnum

import numpy as np


class Combiner(IntEnum):
    """Numbered as the schema's ReduceWindowFunction."""

    ADD = 1
    MUL = 2
    MINIMUM = 3
    MAXIMUM = 4
    ALL = 5
    ANY = 6

    @property
    def function(self) -> np.ufunc:
        return (np.add, np.multiply, np.minimum, np.maximum, np.logical_and, np.logical_or)[self - 1]
