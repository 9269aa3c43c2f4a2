"""The thread pool in an export's header, which is C's counterpart of `pool` and `system`.

It gives the driver its table of workers, and a way to sleep and to wake. The words have 64 bits on every target.
One version's header may declare a pool that another's starts or stops, so the structs' layout may not change.
"""

from __future__ import annotations

from typing import NamedTuple

from litejit.delegate.aligned import LINE
from litejit.delegate.cpu import driver
from litejit.delegate.cpu.driver import Pool, Worker


class Threads(NamedTuple):
    """One system's threads, as C. Statements may use `worker`."""

    includes: tuple[str, ...]
    fields: str  # of a worker
    result: str  # of a thread's function
    wait: str
    post: str
    give_way: str
    start: str  # returns whether it did
    join: str
    exchange: str  # a pattern of the call that swaps a word and a value


POSIX = Threads(
    includes=("pthread.h", "sched.h"),
    fields="""pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    int posted;""",
    result="void *",
    wait="""pthread_mutex_lock(&worker->mutex);
    while (!worker->posted) pthread_cond_wait(&worker->condition, &worker->mutex);
    worker->posted = 0;
    return pthread_mutex_unlock(&worker->mutex);""",
    post="""pthread_mutex_lock(&worker->mutex);
    worker->posted = 1;
    pthread_cond_signal(&worker->condition);
    return pthread_mutex_unlock(&worker->mutex);""",
    give_way="sched_yield",
    start="""worker->posted = 0;
    pthread_mutex_init(&worker->mutex, NULL);
    pthread_cond_init(&worker->condition, NULL);
    return !pthread_create(&worker->thread, NULL, litejit_thread, worker);""",
    join="""pthread_join(worker->thread, NULL);
        pthread_cond_destroy(&worker->condition);
        pthread_mutex_destroy(&worker->mutex);""",
    exchange="__atomic_exchange_n({}, {}, __ATOMIC_ACQ_REL)",
)

WINDOWS = Threads(
    includes=("windows.h",),
    fields="HANDLE thread, event;",
    result="DWORD WINAPI ",
    wait="return (int)WaitForSingleObject(worker->event, INFINITE);",
    post="return SetEvent(worker->event);",
    give_way="SwitchToThread",
    start="""worker->event = CreateEventW(NULL, FALSE, FALSE, NULL);
    worker->thread = worker->event ? CreateThread(NULL, 0, litejit_thread, worker, 0, NULL) : NULL;
    if (worker->event && !worker->thread) CloseHandle(worker->event);
    return worker->thread != NULL;""",
    join="""WaitForSingleObject(worker->thread, INFINITE);
        CloseHandle(worker->thread);
        CloseHandle(worker->event);""",
    exchange="InterlockedExchange64({}, {})",
)


def pool(threads: Threads) -> str:
    return f"""\
#ifndef LITEJIT_POOL
#define LITEJIT_POOL
typedef struct {{
    int64_t words[{2 * LINE // 8}];
    int (*serve)(void *worker);
    {threads.fields}
}} litejit_worker;

struct litejit_pool {{
    int64_t words[{Pool.WORKERS + driver.MAX_THREADS}];
    litejit_worker workers[{driver.MAX_THREADS - 1}];
}};

static inline int litejit_wait(litejit_worker *worker, int64_t blocking) {{
    (void)blocking;
    {threads.wait}
}}

static inline int litejit_post(litejit_worker *worker) {{
    {threads.post}
}}

static inline {threads.result}litejit_thread(void *worker) {{
    ((litejit_worker *)worker)->serve(((litejit_worker *)worker)->words);
    return 0;
}}

static inline int litejit_start(litejit_worker *worker) {{
    {threads.start}
}}

static inline int litejit_pool_start(litejit_pool *pool, int threads, int (*serve)(void *)) {{
    int count = 0;
    pool->words[{Pool.WAIT}] = (int64_t)(uintptr_t)litejit_wait;
    pool->words[{Pool.POST}] = (int64_t)(uintptr_t)litejit_post;
    pool->words[{Pool.YIELD}] = (int64_t)(uintptr_t){threads.give_way};
    for (; count + 1 < threads && count + 1 < {driver.MAX_THREADS}; count++) {{
        litejit_worker *worker = &pool->workers[count];
        worker->words[{Worker.STATE}] = {driver.IDLE};
        worker->words[{Worker.SIGNAL}] = (int64_t)(uintptr_t)worker;
        worker->words[{Worker.POOL}] = (int64_t)(uintptr_t)pool->words;
        worker->serve = serve;
        if (!litejit_start(worker)) break;
        pool->words[{Pool.WORKERS} + count] = (int64_t)(uintptr_t)worker->words;
    }}
    pool->words[{Pool.COUNT}] = count;
    return count + 1;
}}

/* Ends the pool's threads. No run may be using it. */
static inline void litejit_pool_stop(litejit_pool *pool) {{
    while (pool->words[{Pool.COUNT}] > 0) {{
        litejit_worker *worker = &pool->workers[--pool->words[{Pool.COUNT}]];
        int64_t state = {threads.exchange.format(f"&worker->words[{Worker.STATE}]", driver.RETIRED)};
        if (state == {driver.ASLEEP}) litejit_post(worker);
        {threads.join}
    }}
}}
#endif
"""
