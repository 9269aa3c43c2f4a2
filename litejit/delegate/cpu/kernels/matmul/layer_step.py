"""What the steps of all layers share: which rows they read, and the first arguments of their kernels."""

from __future__ import annotations

import math
from dataclasses import replace

from litejit.codegen.dsl import Type, f32, u8
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import EpilogueStep
from litejit.delegate.cpu.kernels.matmul.layouts import Plain
from litejit.delegate.cpu.kernels.matmul.packed import PackedWeights
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import Rows, RowStep
from litejit.delegate.cpu.steps import Address, Clip, Kernel, Locator, Step
from litejit.graph import Tensor


class LayerStep(RowStep, EpilogueStep):
    """Computes a layer from the rows `source` into the rows `target`. Its columns are blocks of channels."""

    packed: PackedWeights
    _kernel: Kernel

    def __init__(self, plan: LayerPlan, source: Rows, target: Rows, context: Context) -> None:
        layer, self._plan = plan.layer, plan
        super().__init__(target, layer.batch, layer.height, layer.period)
        self.layer, self.source, self.epilogue = layer, source, plan.epilogue(target.layout, context)
        self.nodes, self.inputs, self.macs = self.epilogue.nodes, (source.tensor, *self.epilogue.tensors), layer.macs
        y, self._extent = layer.node.output, context.extent
        self.clips = bool(layer.node.extent) and y.shape == layer.output.shape and y.size == layer.pixels * y.shape[-1]
        reach = sum((count - 1) * stride for count, stride in layer.taps(source))
        self._span = (reach // source.row_size + 1) * source.row_size  # the bytes that one row of the output reads

    @classmethod
    def lower(cls, plan: LayerPlan, context: Context) -> list[Step]:
        """All the steps of a layer that stands alone: packing and staging where they are needed, and its own."""
        source = plan.layer.source(plan.dot, context)
        step = cls(plan, source, plan.result(context), context)
        return [*step.packed.steps, *plan.layer.staging(source, context), step]

    @property
    def likely_kernel(self) -> Kernel:
        return self._kernel

    def storing(self, tensor: Tensor, type: Type, context: Context) -> Step | None:
        layout = self.target.layout
        if not self.layer.constant or not isinstance(layout, Plain) or layout.type not in (f32, u8):
            return None
        step = self.__class__(self._plan, self.source, Rows(tensor, replace(layout, type=type), self._height), context)
        step.nodes = self.nodes
        return step

    def reads(self, tensor: Tensor, first: tuple[int, int], last: tuple[int, int]) -> range:
        spans, packed = [], self.packed
        if tensor is self.source.tensor:
            spans.append((self.layer.start(self.source, *first), self.layer.start(self.source, *last) + self._span))
        if tensor in self.epilogue.tensors:
            start, end = (image * self._height + row for image, row in (first, last))
            spans.append((start * self._extent(tensor) // self.rows, (end + 1) * self._extent(tensor) // self.rows))
        if tensor is packed.place:
            once = packed.matrices == self.layer.batch
            spans.append((first[0] * packed.size, (last[0] + 1) * packed.size) if once else (0, tensor.nbytes))
        return range(min(start for start, _ in spans), max(stop for _, stop in spans))

    def _operands(self, image: int, row: int, columns: range, at: Locator) -> tuple[Address, Address, int]:
        """The first arguments of a kernel: the inputs, the entry of its first block, and the number of blocks."""
        x = at(self.source.tensor) + self.layer.start(self.source, image, row)
        return x, self.packed.entry(image % self.packed.matrices, columns.start, at), len(columns)

    def _clip(self, image: int, rows: range, unit: int, least: int, following: int, at: Locator) -> Clip | None:
        """For a call that counts its rows in `unit`s of pixels, and has so many arguments `following` the count."""
        layer, extent = self.layer, self.layer.node.extent
        if not self.clips or extent is None:
            return None
        length, *inner = layer.output.shape[extent.axis : -1]
        each = math.prod(inner)
        before = (image * self._height + rows.start) * layer.width % (length * each)
        if each % unit or before + len(rows) * layer.width > length * each:
            return None
        return Clip(at(extent.lengths) + 4 * extent.place, -1 - following, each // unit, before // unit, least)
