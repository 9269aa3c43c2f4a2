"""What kernels may ask of an instruction set, with answers in plain LLVM vectors that hold for any CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from litejit.delegate.dsl import Function, Ptr, Type, Vec, concat, f32, fma, i8, i16, i32, i64, u8
from litejit.delegate.dsl.machine import Machine, host_triple


@dataclass(frozen=True)
class Dot:
    """A multiply-add that sums `depth` adjacent products into each lane of an accumulator."""

    inputs: Type
    weights: Type
    accumulator: Type
    depth: int
    accumulate: Callable[[Vec, Vec, Vec], Vec]  # (accumulator, inputs, weights)
    cycles: float = 0.5  # per instruction, back to back
    temporaries: int = 0  # registers that `accumulate` needs for itself

    @property
    def group_size(self) -> int:
        """Bytes of input that go into one lane."""
        return self.depth * self.inputs.size

    def broadcast(self, source: Ptr, lanes: int) -> Vec:
        """The `depth` inputs at `source`, for every lane."""
        return source.load(self.accumulator).splat(lanes).view(self.inputs)


def _multiply_add(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return fma(x, w, accumulator)


def _pairwise_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    products = x.to(i32) * w.to(i32)
    return accumulator + (products.shuffle(range(0, len(x), 2)) + products.shuffle(range(1, len(x), 2)))


def _narrow(vectors: Sequence[Vec]) -> tuple[Vec, list[int]]:
    result = concat([vector.to(i16) for vector in vectors]).clamp(0, 255).to(u8)
    return result, list(range(len(result)))


def _high_multiply(a: Vec, b: Vec) -> Vec:
    return ((a.to(i64) * b.to(i64) + (1 << 30)) >> 31).to(i32)


def _lookup(table: Ptr, indices: Vec) -> Vec:
    k = indices.k
    spare = k.stack(len(indices))
    spare.store(indices)
    with k.loop(len(indices), step=4) as start:
        for byte in (spare + start + offset for offset in range(4)):
            byte.store((table + byte.load(u8)).load(u8))
    return spare.load(u8, len(indices))


def _no_pause(k: Function) -> None:
    """A spinning thread simply looks again."""


@contextmanager
def _keep_float_mode(k: Function) -> Iterator[None]:
    yield


FLOAT_DOT = Dot(f32, f32, f32, 1, _multiply_add)


@dataclass(frozen=True, eq=False)
class Isa:
    name: str
    needs: frozenset[str] = frozenset()  # LLVM's names of the CPU features
    vector_size: int = 16  # bytes
    registers: int = 16
    masks: bool = False  # loads and stores can be masked by the byte
    fma: bool = False  # float multiply-adds round once
    dot: Dot = Dot(i16, i16, i32, 2, _pairwise_dot, cycles=0.7, temporaries=1)  # noqa: RUF009
    float_dot: Dot = FLOAT_DOT

    # Four i32 vectors to one of u8, with saturation. Each value is the low half of its lane, as an i16, and the high
    # half is zero or negative. Also gives, for each byte, which of the lanes, counted through all four, it came from.
    narrow: Callable[[Sequence[Vec]], tuple[Vec, list[int]]] = _narrow
    # (a * b + 2^30) >> 31 on i32 lanes, which are never both -2^31.
    high_multiply: Callable[[Vec, Vec], Vec] = _high_multiply
    # table[index] for a whole vector of u8 indices into 256 bytes.
    lookup: Callable[[Ptr, Vec], Vec] = _lookup
    # One step of a spin-wait.
    pause: Callable[[Function], None] = _no_pause
    # Inside it, floats round to nearest and denormals cost no time.
    float_mode: Callable[[Function], AbstractContextManager[None]] = _keep_float_mode

    @property
    def lanes(self) -> int:
        """32-bit lanes in a vector."""
        return self.vector_size // 4

    @property
    def byte(self) -> Type:
        """The type in which 8-bit tensors lie between kernels, which is the one that `dot` takes as it is."""
        return i8 if self.dot.inputs is i8 else u8

    def machine(self, triple: str | None = None) -> Machine:
        return Machine(triple or host_triple(), self.needs)

    def __repr__(self) -> str:
        return self.name


PORTABLE = Isa("portable")
