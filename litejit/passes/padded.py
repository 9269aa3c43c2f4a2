"""Convolutions with any windows, which no file can express. Rewrites make them, and back ends lower them as usual."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields

from litejit import ops
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops import Window


@frozen
class _Padded(ops.Convolution):
    given: tuple[Window, ...] = ()  # the vertical and the horizontal window, in place of those that the options imply

    def windows(self, node: Node) -> tuple[Window, Window]:
        return self.given[0], self.given[1]


@frozen
class PaddedConv2D(_Padded, ops.Conv2D):
    """CONV_2D with any padding."""


@frozen
class PaddedDepthwiseConv2D(_Padded, ops.DepthwiseConv2D):
    """DEPTHWISE_CONV_2D with any padding."""


def with_windows(op: ops.Convolution, windows: Iterable[Window]) -> _Padded:
    options = {field.name: getattr(op, field.name) for field in fields(op)}
    options["given"] = tuple(windows)
    return (PaddedConv2D if isinstance(op, ops.Conv2D) else PaddedDepthwiseConv2D)(**options)
