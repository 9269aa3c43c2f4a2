"""The feature extractors of text models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache
from operator import itemgetter

import numpy as np

from litejit.graph import STRING, Node, Shape
from litejit.graph.limits import MAX_RANK
from litejit.ops.base import BAND, NUMPY_CALL, Arrays, Operator, Prepared, Runner, evaluate, operator
from litejit.ops.checks import check_filled, check_outputs, check_rank, check_shape, check_type, require
from litejit.ops.dtypes import FIXED_SIZE, FLOAT32, FLOAT64, INT32, INT64, STRINGS, UINT8
from litejit.ops.fingerprint import BLOCK, fingerprints

MAX_GRAM_BYTES = 2**22  # of all the phrases that SKIP_GRAM forms, whose number is exponential in its options
_SHORT_TEXT, _FEW_PHRASES = 512, 128  # bytes and phrases, within which no text comes near that


@operator("SKIP_GRAM")
class SkipGram(Operator):
    """Gives each phrase of `ngram_size` of a text's words, in order, that skips at most `max_skip_size` at a time."""

    types = STRINGS
    sizes_itself = True  # even for a constant text, since forming the phrases can be slow
    ngram_size: int = 1
    max_skip_size: int = 0
    include_all_ngrams: bool = False  # the shorter phrases too, each after those that start with it

    def phrases(self, text: bytes) -> list[bytes]:
        require(isinstance(text, bytes), f"its text must be bytes, not {type(text).__name__}")
        words, found, spent = text.split(), [], 0
        if len(words) < self.ngram_size:
            return []

        def followers(length: int, first: int, count: int) -> range:
            """The words that can be a phrase's next after `length`, and leave enough for it to be finished."""
            needed = 0 if self.include_all_ngrams else self.ngram_size - length - 1
            return range(first, min(first + count, len(words) - needed) if length < self.ngram_size else 0)

        growing = [(b"", iter(followers(0, 0, len(words))))]  # a phrase of each length, with the words left to try
        while growing:
            (phrase, untried), length = growing[-1], len(growing) - 1
            if (at := next(untried, None)) is None:
                growing.pop()
                if length == self.ngram_size or (length and self.include_all_ngrams):
                    found.append(phrase[1:])
                continue
            growing.append((phrase + b" " + words[at], iter(followers(length + 1, at + 1, self.max_skip_size + 1))))
            if (spent := spent + len(growing[-1][0])) > MAX_GRAM_BYTES:
                raise ValueError(f"its phrases pass the limit of {MAX_GRAM_BYTES:,} bytes")
        return found

    def shapes(self, node: Node) -> list[Shape]:
        check_filled(node.input())
        check_outputs(node, STRING)
        require(self.ngram_size > 0, f"its ngram_size is {self.ngram_size}, but must be positive")
        return [node.output.shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.array(self.phrases(arrays[0].item(0)), STRING)

    def prepare(self, node: Node) -> Prepared | None:
        @lru_cache(_SHORT_TEXT)
        def picker(count: int) -> Callable[[list[bytes]], Sequence[bytes]] | None:
            """From that many words, a space and a newline to the pieces of all phrases, each ending a line."""
            numbers = np.full(node.input().shape, b" ".join(b"%d" % number for number in range(count)), STRING)
            phrases = evaluate(node, [numbers])[0]
            lines = ([place for word in phrase.split() for place in (int(word), count)] for phrase in phrases)
            places = [place for line in lines for place in (*line[:-1], count + 1)]
            return itemgetter(*places) if 0 < len(phrases) <= _FEW_PHRASES else None

        def run(arrays: Arrays) -> Sequence[np.ndarray]:
            if len(text := arrays[0].item(0)) > _SHORT_TEXT or (pick := picker(len(words := text.split()))) is None:
                return evaluate(node, arrays)
            return [np.array(b"".join(pick([*words, b" ", b"\n"])).splitlines(), STRING)]

        return run if node.input().size == 1 else None

    def work(self, node: Node) -> int:
        return 128 * MAX_GRAM_BYTES


class ProjectionType(IntEnum):
    UNKNOWN = 0
    SPARSE = 1  # a row of bits makes one number, to which the row's index is added in the bits above
    DENSE = 2  # each bit is an output


@operator("LSH_PROJECTION")
class LshProjection(Operator):
    """Takes a matrix of seeds, features and perhaps a weight for each.

    A seed's bit is the sign of the weighted sum, over the features, of the fingerprint of the seed's bytes and theirs.
    """

    types = FIXED_SIZE
    arity = (2, 3)
    data_input = 1
    type: ProjectionType = ProjectionType.DENSE

    def shapes(self, node: Node) -> list[Shape]:
        seeds, features, weights = node.input(0), node.input(1), node.optional(2)
        check_type(seeds, [FLOAT32])
        check_rank(seeds, 2)
        check_rank(features, 1, MAX_RANK)
        check_filled(features)
        if weights:
            check_type(weights, [FLOAT32])
            check_shape(weights, features.shape[:1])
        check_outputs(node, INT32)
        require(seeds.shape[1] <= 32, f"seeds {seeds!r} give more than 32 bits to a row")
        require(self.type != ProjectionType.UNKNOWN, "its type must be SPARSE or DENSE")
        return [(seeds.size,) if self.type == ProjectionType.DENSE else seeds.shape[:1]]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> list[np.ndarray]:
        (rows, bits), features = arrays[0].shape, arrays[1].ravel().view(UINT8).reshape(len(arrays[1]), -1)
        weights = arrays[2] if node.optional(2) else np.ones(len(features))
        seeds, scores = arrays[0].reshape(-1, 1).astype("<f4").view(UINT8), np.empty(rows * bits)
        step = max(1, 32 * BAND // (features.size + 4 * len(features)))
        for start in range(0, len(seeds), step):
            some = seeds[start : start + step]
            keys = np.hstack([some.repeat(len(features), 0), np.tile(features, (len(some), 1))])
            hashes = fingerprints(keys).view(INT64).reshape(len(some), -1)
            scores[start : start + step] = hashes.astype(FLOAT64) @ weights
        if self.type == ProjectionType.DENSE:
            return [scores > 0]
        numbers = (scores > 0).reshape(rows, bits) @ 2 ** np.arange(bits, dtype=INT64)[::-1]
        return [numbers + (np.arange(rows, dtype=INT64) << bits)]

    def work(self, node: Node) -> int:
        features = node.input(1)
        blocks = 1 + features.nbytes // features.shape[0] // BLOCK
        return node.input().size * blocks * BLOCK * (features.shape[0] + NUMPY_CALL)
