"""Models with strings, and with shapes that depend on values."""

import numpy as np

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import STRING


def nonzero():
    builder = Builder()
    return write(builder.graph(builder.apply(ops.Where(), builder.input((6,)), dtype=np.int64, shape=(1, 1))))


def last_and_first_words():
    builder = Builder()
    words = builder.input((3,), STRING, name="words")
    return write(builder.graph(builder.apply(ops.Gather(), words, np.int32([2, 0]))))
