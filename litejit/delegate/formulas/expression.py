"""An expression is a list of formulas, each applied to its inputs and to the results of earlier ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from litejit.codegen.dsl import Ptr, Type, Vec, concat, f32, type_of
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.formulas.storage import restore, shift
from litejit.graph import Tensor, is_8_bit
from litejit.graph.frozen import frozen
from litejit.graph.sizes import round_up


class Formula(ABC):
    """A frozen dataclass whose fields are all that its code depends on."""

    @property
    def cost(self) -> float:
        """Instructions per vector, roughly."""
        return 1

    @abstractmethod
    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        """The result, lane for lane. `constants` are this formula's own."""


class ByteFormula(Formula):
    """A formula that is written for whole vectors of bytes."""

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        lanes, size = len(values[0]), isa.vector_size
        parts = [[value.part(start, size) for value in values] for start in range(0, lanes, size)]
        return concat([self.apply_whole(isa, constants, part) for part in parts]).part(0, lanes)

    @abstractmethod
    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec: ...


class Words:
    """A formula's 32-bit constants, each loaded where it is used."""

    def __init__(self, constants: Ptr, lanes: int) -> None:
        self._constants, self._lanes = constants, lanes

    def __call__(self, index: int, type: Type) -> Vec:
        return (self._constants + 4 * index).broadcast(type, self._lanes)


@frozen
class Scalar(Formula):
    """A constant, in as many lanes as its argument has."""

    type: Type

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return constants.broadcast(self.type, len(values[0]))


@frozen
class Restore(Formula):
    """Converts between a tensor's storage types: u8 and i8, or f32 and a 16-bit float."""

    type: Type

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return restore(values[0], self.type) if self.type.size == 1 else isa.convert(values[0], self.type)


@frozen
class Instruction:
    """One use of a formula."""

    formula: Formula
    arguments: tuple[int, ...]  # positions among the inputs, followed by the results of the instructions
    offset: int  # of its constants


@frozen
class Expression:
    instructions: tuple[Instruction, ...]
    result: int  # a position

    @property
    def cost(self) -> float:
        """Instructions per vector, roughly."""
        return sum(instruction.formula.cost for instruction in self.instructions)

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        """The result for a vector of each input, lane for lane."""
        known = list(values)
        for instruction in self.instructions:
            arguments = [known[at] for at in instruction.arguments]
            known.append(instruction.formula.apply(isa, constants + instruction.offset, arguments))
        return known[self.result]


class Value(NamedTuple):
    position: int
    type: Type


class ExpressionBuilder:
    """An expression under construction, with its constants."""

    def __init__(self, isa: Isa, inputs: Mapping[Tensor, Type], coarse: bool = False) -> None:
        self.isa = isa
        self.coarse = coarse  # its floats were made from 8-bit values, and so have errors far above 1e-4 already
        self.values = {tensor: Value(position, type) for position, (tensor, type) in enumerate(inputs.items())}
        self.instructions: list[Instruction] = []
        self.constants = bytearray()
        self._inputs = len(inputs)

    def add(self, formula: Formula, type: Type, arguments: Sequence[Value], constants: bytes = b"") -> Value:
        """Apply a formula whose result is of `type`."""
        offset = (
            round_up(len(self.constants), LINE if len(constants) >= LINE else max(type.size, 4)) if constants else 0
        )
        self.constants = self.constants.ljust(offset, b"\0") + constants
        self.instructions.append(Instruction(formula, tuple(argument.position for argument in arguments), offset))
        return Value(self._inputs + len(self.instructions) - 1, type)

    def read(self, tensor: Tensor, type: Type) -> Value:
        """A tensor's values as `type`: either signedness for an 8-bit one, and either width for a float."""
        if tensor not in self.values:
            number = tensor.value.astype(np.int64) + shift(tensor, type) if is_8_bit(tensor) else tensor.value
            return self.add(Scalar(type), type, [Value(0, type)], number.astype(type.dtype).tobytes())
        value = self.values[tensor]
        return value if value.type is type else self.add(Restore(type), type, [value])

    def write(self, tensor: Tensor, value: Value) -> None:
        short = type_of(tensor.dtype) if tensor.dtype.itemsize == 2 and value.type is f32 else None
        self.values[tensor] = self.add(Restore(short), short, [value]) if short else value
