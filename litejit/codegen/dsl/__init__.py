"""A typed vector language over LLVM. Python's `for` unrolls; `with k.loop(...)` is a loop in the machine code."""

from litejit.codegen.dsl.function import Function
from litejit.codegen.dsl.memory import Ptr
from litejit.codegen.dsl.symbolic import Sizes, Symbolic
from litejit.codegen.dsl.types import Type, bf16, boolean, f16, f32, f64, i8, i16, i32, i64, type_of, u8, u16, u32, u64
from litejit.codegen.dsl.values import Vec, concat, fma, maximum, minimum
from litejit.codegen.dsl.variables import Var

__all__ = [
    "Function", "Ptr", "Sizes", "Symbolic", "Type", "Var", "Vec", "bf16", "boolean", "concat", "f16", "f32", "f64",
    "fma", "i8", "i16", "i32", "i64", "maximum", "minimum", "type_of", "u8", "u16", "u32", "u64",
]  # fmt: skip
