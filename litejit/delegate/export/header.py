"""The C header of an export. It is C99 and C++, and its parts that name no model are shared by all exports."""

from __future__ import annotations

from collections.abc import Sequence

from litejit.delegate.export import c_pool
from litejit.delegate.export.cpu_check import cpu_check
from litejit.delegate.export.entry import NOT_RESET, UNSUPPORTED_CPU
from litejit.delegate.export.targets import Target
from litejit.graph import Graph, Tensor
from litejit.graph.limits import MAX_RANK

_TYPES = "float32 float16 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool complex64 complex128"

# Another version's header may be included first, so anything new needs a guard of its own.
_SHARED_TYPES = f"""\
#ifndef LITEJIT_TYPES
#define LITEJIT_TYPES
typedef enum {{
    {", ".join(f"LITEJIT_{name}" for name in _TYPES.upper().split()[:7])},
    {", ".join(f"LITEJIT_{name}" for name in _TYPES.upper().split()[7:])}
}} litejit_type;

typedef struct {{
    const char *name; /* UTF-8 */
    litejit_type type;
    int rank;
    int64_t shape[{MAX_RANK}];
    size_t size; /* in bytes */
    float scale; /* real = scale * (stored - zero_point); 0 unless the whole tensor has one scale */
    int32_t zero_point;
}} litejit_tensor;

typedef struct litejit_pool litejit_pool;
#endif

#ifndef LITEJIT_STATUSES
#define LITEJIT_STATUSES
enum {{ LITEJIT_UNSUPPORTED_CPU = {UNSUPPORTED_CPU}, LITEJIT_NOT_RESET = {NOT_RESET} }};
#endif
"""


def header(name: str, graph: Graph, target: Target, arena_size: int, threads: int) -> str:
    upper, check = name.upper(), cpu_check(target)
    system = c_pool.WINDOWS if "windows" in target.triple else c_pool.POSIX
    return f"""\
/* Written by litejit for {target.triple}. Link with the object file of the same name. */
#ifndef LITEJIT_{upper}_H
#define LITEJIT_{upper}_H

{_includes(["stddef.h", "stdint.h", *check.includes])}
#ifndef LITEJIT_NO_THREADS
{_includes(system.includes)}
#endif

#ifdef __cplusplus
extern "C" {{
#endif

{_SHARED_TYPES}
#define {upper}_ISA "{target.isa.name}"
#define {upper}_THREADS {threads} /* the most that a run can keep busy */
#define {upper}_ARENA_SIZE {arena_size} /* in bytes, at any alignment */

{_details(name, "input", graph.inputs)}
{_details(name, "output", graph.outputs)}
/* Whether this CPU has the instructions that the code uses. */
{check.attribute}static inline int {name}_supported(void) {{
    {check.body}
}}

/* Makes an arena ready, with the model's state, if it has any, at its first value. Call it before the arena's first
   run, and again if anything else has used that memory. Returns 0 or LITEJIT_UNSUPPORTED_CPU. */
int {name}_reset(void *arena);

/* Runs the model, on the calling thread alone if `pool` is NULL. Inputs and outputs may not overlap, and runs at the
   same time need an arena each. Returns 0, LITEJIT_UNSUPPORTED_CPU, LITEJIT_NOT_RESET, or a positive number if an
   index was out of range or a loop passed its limit of iterations. */
int {name}_run(void *arena, const void *const inputs[], void *const outputs[], litejit_pool *pool);

/* The object file cannot ask the system about the CPU, so calls of those two pass through here. */
static inline int {name}_checked_reset(void *arena) {{
    return {name}_supported() ? {name}_reset(arena) : LITEJIT_UNSUPPORTED_CPU;
}}

static inline int {name}_checked_run(
    void *arena, const void *const inputs[], void *const outputs[], litejit_pool *pool
) {{
    return {name}_supported() ? {name}_run(arena, inputs, outputs, pool) : LITEJIT_UNSUPPORTED_CPU;
}}

#define {name}_reset {name}_checked_reset
#define {name}_run {name}_checked_run

#ifndef LITEJIT_NO_THREADS
{c_pool.pool(system)}
int {name}_serve(void *worker);

/* Starts `threads` - 1 threads to help callers, and returns how many a run can then use. Any export may use them. */
static inline int {name}_pool_start(litejit_pool *pool, int threads) {{
    return litejit_pool_start(pool, {name}_supported() ? threads : 1, {name}_serve);
}}
#endif

#ifdef __cplusplus
}}
#endif
#endif
"""


def _includes(names: Sequence[str]) -> str:
    return "\n".join(f"#include <{name}>" for name in names)


def _details(name: str, kind: str, tensors: Sequence[Tensor]) -> str:
    prefix = f"{name}_{kind}".upper()
    lines = [f"#define {prefix}_COUNT {len(tensors)}"]
    lines += [f"#define {prefix}_{index}_SIZE {tensor.nbytes}" for index, tensor in enumerate(tensors)]
    if tensors:
        lines += [f"static const litejit_tensor {name}_{kind}s[] = {{", *map(_tensor, tensors), "};"]
    return "\n".join(lines) + "\n"


def whole_scale(tensor: Tensor) -> tuple[float, int]:
    """Its scale and zero point, or zeros unless it has just one of each."""
    quant = tensor.quantization
    return (float(quant.scale), quant.zero_point) if quant and not quant.per_channel else (0, 0)


def _tensor(tensor: Tensor) -> str:
    scale, zero_point = whole_scale(tensor)
    shape = ", ".join(map(str, tensor.shape or (0,)))
    return (
        f"    {{{_string(tensor.name)}, LITEJIT_{tensor.dtype.name.upper()}, {len(tensor.shape)}, {{{shape}}}, "
        f"{tensor.nbytes}, {scale:.8e}f, {zero_point}}},"
    )


def _string(text: str) -> str:
    """A literal in which nothing can end the string, or form a trigraph, a comment or a new line."""
    plain = {byte for byte in range(0x20, 0x7F) if chr(byte) not in '"\\?*'}
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode()) + '"'
