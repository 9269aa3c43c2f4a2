"""The C header of an export. It is C99 and C++, and its parts that name no model are shared by all exports."""

from __future__ import annotations

from collections.abc import Sequence

from litejit.codegen.isa.arm_host import ARM_FEATURES
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu import driver
from litejit.delegate.cpu.driver import Pool, Worker
from litejit.delegate.export.targets import Target
from litejit.graph import Graph, Tensor
from litejit.graph.limits import MAX_RANK

_TYPES = "float32 float16 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool complex64 complex128"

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
"""

# The counterpart of `pool` and `system`: it gives the driver its table of workers, and a way to sleep and to wake.
_SHARED_POOL = f"""\
#ifndef LITEJIT_POOL
#define LITEJIT_POOL
typedef struct {{
    intptr_t words[{2 * LINE // 8}];
    int (*serve)(void *worker);
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    int posted;
}} litejit_worker;

struct litejit_pool {{
    intptr_t words[{Pool.WORKERS + driver.MAX_THREADS}];
    litejit_worker workers[{driver.MAX_THREADS - 1}];
}};

static inline int litejit_wait(litejit_worker *worker, int64_t blocking) {{
    (void)blocking;
    pthread_mutex_lock(&worker->mutex);
    while (!worker->posted) pthread_cond_wait(&worker->condition, &worker->mutex);
    worker->posted = 0;
    return pthread_mutex_unlock(&worker->mutex);
}}

static inline int litejit_post(litejit_worker *worker) {{
    pthread_mutex_lock(&worker->mutex);
    worker->posted = 1;
    pthread_cond_signal(&worker->condition);
    return pthread_mutex_unlock(&worker->mutex);
}}

static inline void *litejit_thread(void *worker) {{
    ((litejit_worker *)worker)->serve(((litejit_worker *)worker)->words);
    return NULL;
}}

static inline int litejit_pool_start(litejit_pool *pool, int threads, int (*serve)(void *)) {{
    int count = 0;
    pool->words[{Pool.WAIT}] = (intptr_t)litejit_wait;
    pool->words[{Pool.POST}] = (intptr_t)litejit_post;
    pool->words[{Pool.YIELD}] = (intptr_t)sched_yield;
    for (; count + 1 < threads && count + 1 < {driver.MAX_THREADS}; count++) {{
        litejit_worker *worker = &pool->workers[count];
        worker->words[{Worker.STATE}] = {driver.IDLE};
        worker->words[{Worker.SIGNAL}] = (intptr_t)worker;
        worker->words[{Worker.POOL}] = (intptr_t)pool->words;
        worker->serve = serve;
        worker->posted = 0;
        pthread_mutex_init(&worker->mutex, NULL);
        pthread_cond_init(&worker->condition, NULL);
        if (pthread_create(&worker->thread, NULL, litejit_thread, worker)) break;
        pool->words[{Pool.WORKERS} + count] = (intptr_t)worker->words;
    }}
    pool->words[{Pool.COUNT}] = count;
    return count + 1;
}}

/* Ends the pool's threads. No run may be using it. */
static inline void litejit_pool_stop(litejit_pool *pool) {{
    while (pool->words[{Pool.COUNT}] > 0) {{
        litejit_worker *worker = &pool->workers[--pool->words[{Pool.COUNT}]];
        intptr_t state = __atomic_exchange_n(&worker->words[{Worker.STATE}], {driver.RETIRED}, __ATOMIC_ACQ_REL);
        if (state == {driver.ASLEEP}) litejit_post(worker);
        pthread_join(worker->thread, NULL);
        pthread_cond_destroy(&worker->condition);
        pthread_mutex_destroy(&worker->mutex);
    }}
}}
#endif
"""


def header(name: str, graph: Graph, target: Target, arena_size: int, threads: int) -> str:
    upper, (includes, check) = name.upper(), _cpu_check(target)
    return f"""\
/* Written by litejit for {target.triple}. Link with the object file of the same name. */
#ifndef LITEJIT_{upper}_H
#define LITEJIT_{upper}_H

#include <stddef.h>
#include <stdint.h>
{includes}#ifndef LITEJIT_NO_THREADS
#include <pthread.h>
#include <sched.h>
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
static inline int {name}_supported(void) {{
    {check}
}}

/* Sets the model's state, if it has any, to its first value. Call it before an arena's first run. Returns 0. */
int {name}_reset(void *arena);

/* Runs the model, on the calling thread alone if `pool` is NULL. Inputs and outputs may not overlap, and runs at the
   same time need an arena each. Returns 0, or another number if an index was out of range or a loop passed its
   limit of turns. */
int {name}_run(void *arena, const void *const inputs[], void *const outputs[], litejit_pool *pool);

#ifndef LITEJIT_NO_THREADS
{_SHARED_POOL}
int {name}_serve(void *worker);

/* Starts `threads` - 1 threads to help callers, and returns how many a run can then use. Any export may use them. */
static inline int {name}_pool_start(litejit_pool *pool, int threads) {{
    return litejit_pool_start(pool, threads, {name}_serve);
}}
#endif

#ifdef __cplusplus
}}
#endif
#endif
"""


def _details(name: str, kind: str, tensors: Sequence[Tensor]) -> str:
    prefix = f"{name}_{kind}".upper()
    lines = [f"#define {prefix}_COUNT {len(tensors)}"]
    lines += [f"#define {prefix}_{index}_SIZE {tensor.nbytes}" for index, tensor in enumerate(tensors)]
    if tensors:
        lines += [f"static const litejit_tensor {name}_{kind}s[] = {{", *map(_tensor, tensors), "};"]
    return "\n".join(lines) + "\n"


def _tensor(tensor: Tensor) -> str:
    quant = tensor.quantization
    scale, zero_point = (quant.scale, quant.zero_point) if quant and not quant.per_channel else (0, 0)
    shape = ", ".join(map(str, tensor.shape or (0,)))
    return (
        f"    {{{_string(tensor.name)}, LITEJIT_{tensor.dtype.name.upper()}, {len(tensor.shape)}, {{{shape}}}, "
        f"{tensor.nbytes}, {scale:.8e}f, {zero_point}}},"
    )


def _string(text: str) -> str:
    """A literal in which nothing can end the string, or form a trigraph, a comment or a new line."""
    plain = {byte for byte in range(0x20, 0x7F) if chr(byte) not in '"\\?*'}
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode()) + '"'


def _cpu_check(target: Target) -> tuple[str, str]:
    """The includes and the body of a function that looks for the ISA's features."""
    needs = sorted(target.isa.needs)
    arm = [ARM_FEATURES[name] for name in needs if name in ARM_FEATURES]
    includes, setup = "", ""
    if not arm:  # every 64-bit Arm has NEON and every CPU with AVX2 has F16C, which not all compilers can ask about
        tests = [f'__builtin_cpu_supports("{name}")' for name in needs if name not in ("neon", "f16c")]
    elif "apple" in target.triple:
        includes, setup = "#include <sys/sysctl.h>\n", "int has = 0;\n    size_t size = sizeof has;\n    "
        tests = [f'!sysctlbyname("{feature.apple}", &has, &size, NULL, 0) && has' for feature in arm]
    else:
        includes = "#include <sys/auxv.h>\n"
        tests = [f"(getauxval({feature.linux_word}) >> {feature.linux_bit} & 1)" for feature in arm]
    return includes, f"{setup}return " + ("\n        && ".join(tests) or "1") + ";"
