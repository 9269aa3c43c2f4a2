"""The native driver and its pool, on schedules of kernels that only count."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from litejit import ops
from litejit.codegen.dsl import i32
from litejit.delegate.cpu import batches, compiler, driver, pool
from litejit.delegate.cpu.executable import CpuExecutable, CpuFrame
from litejit.delegate.cpu.kernels.rules import RULES
from litejit.delegate.cpu.steps import Call, Kernel, Step
from litejit.format import Builder
from tests.delegate import harness
from tests.delegate.targets import BEST

ROWS = 37


@dataclass(frozen=True)
class Mirror(Kernel):
    """y[r] = x[ROWS - 1 - r] + 1, so that each thread reads what the others wrote. It reports a negative x."""

    def emit(self, k, isa):
        x, y, start, stop = k.pointer(), k.pointer(), k.integer(), k.integer()
        with k.loop(stop, start) as row:
            value = (x + (ROWS - 1 - row) * 4).load(i32)
            with k.when(value < 0):
                k.leave(1)
            (y + row * 4).store(value + 1)


class MirrorStep(Step):
    label, rows, cycles = "mirror", ROWS, 1e8  # a cost at which there are more tasks than threads

    def __init__(self, node):
        self.nodes, self.inputs, self.outputs = (node,), (node.input(),), node.outputs

    def calls(self, rows, columns, at):
        return [Call(Mirror(), (at(self.inputs[0]), at(self.outputs[0]), rows.start, rows.stop))]


def mirrors(count, threads):
    builder = Builder()
    x = builder.input((ROWS,), np.int32)
    for _ in range(count):
        x = builder.apply(ops.Neg(), x)
    rule = replace(RULES[ops.Neg], lower=lambda group, context: [MirrorStep(group[0])], absorbs=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RULES, ops.Neg, rule)
        program = compiler.compile_graph(builder.graph(x), BEST, threads)
    assert program.threads == min(threads, ROWS)
    return CpuExecutable(program)


def frame_of(executable):
    x, y = np.arange(ROWS, dtype=np.int32), np.zeros(ROWS, np.int32)
    return harness.bound_frame(executable, [x, y]), x, y


@pytest.mark.parametrize("threads", [1, 2, 3, 64])
def test_each_phase_sees_all_of_the_one_before(threads):
    frame, x, y = frame_of(mirrors(20, threads))
    for _ in range(300):
        x += 1
        assert frame.run() == 0
        assert_array_equal(y, x + 20)


def test_callers_share_the_workers():
    executable = mirrors(6, 2)

    def call(start):
        frame, x, y = frame_of(executable)
        for number in range(500):
            x[:] = np.arange(ROWS) + start + number
            frame.run()
            assert_array_equal(y, x + 6)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(call, range(0, 4000, 1000)))


def test_workers_sleep_and_wake_again():
    if pool.available_threads() < 2:
        pytest.skip("one core has no workers")
    frame, x, y = frame_of(mirrors(2, 2))
    for _ in range(3):
        x += 1
        frame.run()
        assert_array_equal(y, x + 2)
        deadline = time.monotonic() + 30
        while pool._workers[0, driver.Worker.STATE] != driver.ASLEEP:
            assert time.monotonic() < deadline
            time.sleep(0.001)


@pytest.mark.parametrize("threads", [1, 2])
def test_one_call_repeats_over_rows(threads):
    frame, _, _ = frame_of(mirrors(3, threads))
    x = np.arange(5 * ROWS, dtype=np.int32).reshape(5, ROWS)
    frame.bind([x, y := np.zeros_like(x)], rows=5)
    frame.run()
    assert_array_equal(y, x[:, ::-1] + 3)


@pytest.mark.parametrize("rows", [1, 2, 7, 1001])
@pytest.mark.parametrize("threads", [2, 5])
def test_rows_dealt_to_threads_stay_in_their_arenas_and_report_a_failure(rows, threads):
    executable = batches.DealtExecutable(mirrors(3, 1).program, threads)
    x = harness.guarded(np.arange(rows * ROWS, dtype=np.int32).reshape(rows, ROWS))
    y, arena = harness.guarded(np.zeros_like(x)), harness.guarded(np.full(executable.arena_size, 0xA5, np.uint8))
    frame = CpuFrame(executable, arena)
    frame.bind([x, y], rows)
    x[-1, 5] = -1
    assert frame.run() == 1
    for _ in range(50):
        x += 1
        assert frame.run() == 0
        assert_array_equal(y, x[:, ::-1] + 3)


@pytest.mark.parametrize(("rows", "is_dealt"), [(3, False), (4, True), (63, True)])
def test_rows_are_dealt_where_that_leaves_no_thread_idle_for_long(rows, is_dealt):
    executable = batches.for_batch(mirrors(2, 2), rows, 2, lambda: mirrors(2, 1))
    assert isinstance(executable, batches.DealtExecutable) == is_dealt


@pytest.mark.parametrize("threads", [1, 2])
def test_the_status_names_the_first_step_that_failed_and_does_not_last(threads):
    frame, x, _ = frame_of(mirrors(3, threads))
    x[5] = -1
    assert frame.run() == 1
    x[5] = 0
    assert frame.run() == 0


def test_a_profile_has_a_time_for_each_step():
    seconds, runs = np.transpose(frame_of(mirrors(4, 2))[0].profile())
    assert runs.tolist() == [1] * 4
    assert (seconds >= 0).all()
    assert seconds.sum() > 0


@pytest.mark.parametrize("wrong", [np.zeros(ROWS - 1, np.int32), np.zeros(2 * ROWS, np.int32)[::2]])
def test_arrays_that_do_not_fit_are_refused(wrong):
    frame, x, _ = frame_of(mirrors(1, 1))
    with pytest.raises(ValueError, match="contiguous bytes"):
        frame.bind([x, wrong])
