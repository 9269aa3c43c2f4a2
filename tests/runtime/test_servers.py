"""What a long-running service relies on. How fast and how flat it stays is measured by tools/servers.py."""

import copy
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from tests.runtime import graphs
from tests.runtime.graphs import inputs_for

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
LARGE = 256  # a side at which the classifier wakes workers, and its input is bound rather than copied

PRELUDE = """
import os, sys, threading, numpy as np, litejit
model = litejit.load("model.tflite", threads=2)
interpreter = litejit.Interpreter("model.tflite", num_threads=2)
interpreter.allocate_tensors()
x = np.random.default_rng(0).integers(-128, 128, model.inputs[0].shape, np.int8)
expected = model(x)

def invoke():
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    return interpreter.get_tensor(model.outputs[0].index)

def check():
    assert (model(x) == expected).all() and (invoke() == expected).all()

def keep_busy():
    def loop():
        while True:
            check()
    threading.Thread(target=loop, daemon=True).start()

check()
"""


@pytest.fixture
def start(tmp_path):
    """Start a program in a folder that has model.tflite."""
    (tmp_path / "model.tflite").write_bytes(graphs.classifier(LARGE))
    processes = []

    def popen(code):
        (tmp_path / "program.py").write_text(code)
        line, pipe = [sys.executable, "-W", "ignore:This process", "program.py"], subprocess.PIPE
        processes.append(subprocess.Popen(line, cwd=tmp_path, stdout=pipe, stderr=pipe, text=True))
        return processes[-1]

    yield popen
    for process in processes:
        process.kill()
        process.wait()


def finish(process):
    return (*process.communicate(timeout=120), process.returncode)


def test_compiling_running_and_exiting_during_a_call_are_silent(start, compiles):
    assert finish(start(PRELUDE + "keep_busy(); check()")) == ("", "", 0)


FORK = """
import signal
keep_busy()  # so that the forks also come in the middle of calls
for _ in range(5):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        check()
        assert (litejit.load("model.tflite", threads=2)(np.repeat(x, 2, 0)) == expected).all()
        del model, interpreter
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    check()
"""


@posix_only
def test_a_fork_after_threaded_inference_works_in_parent_and_child(start):
    assert finish(start(PRELUDE + FORK)) == ("", "", 0)


INTERRUPTED = """
batch = np.repeat(x, 50, 0)
try:
    print("ready", flush=True)
    while True:
        model(batch), invoke()
except KeyboardInterrupt:
    check()
    print("interrupted")
"""


@posix_only
def test_ctrl_c_interrupts_and_leaves_the_model_usable(start):
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a shell may have it ignored
    process = start(PRELUDE + handler + INTERRUPTED)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert finish(process) == ("interrupted\n", "", 0)


CLONES = {"pickle": lambda thing: pickle.loads(pickle.dumps(thing)), "deepcopy": copy.deepcopy}


@pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)
def test_a_model_clones_with_its_options_and_state(clone):
    model = litejit.load(graphs.classifier_module(), outputs=["logits"], threads=2)
    (x,) = inputs_for(model)
    assert clone(model).engine.options == model.engine.options
    assert_array_equal(clone(model)(x), model(x))

    counter, ones = litejit.load(graphs.accumulator()), np.ones((1, 4))
    counter(ones)
    twin = clone(counter)
    assert [twin(ones)[0, 0], twin(ones)[0, 0], counter(ones)[0, 0]] == [24, 26, 24]


@pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)
def test_an_interpreter_clones_with_its_tensors_and_state(clone):
    interpreter = clone(litejit.Interpreter(model_content=graphs.accumulator()))
    total, output = 3, 4
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.ones((1, 4), np.float32))
    interpreter.invoke()
    interpreter.set_tensor(0, np.full((1, 4), 5, np.float32))
    twin = clone(interpreter)
    assert [twin.get_tensor(index)[0, 0] for index in (0, total, output)] == [5, 11, 22]
    twin.invoke()
    assert [each.get_tensor(output)[0, 0] for each in (twin, interpreter)] == [32, 22]


@pytest.mark.parametrize("threads", [1, 2])
def test_one_model_gives_many_threads_the_serial_answers(threads):
    model = litejit.load(graphs.classifier(LARGE), threads=threads, outputs=["conv"])
    batches = [inputs_for(model, 1 + seed % 2, seed)[0] for seed in range(8)]
    serial = [model(x) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(model, batches * 5), serial * 5))


def test_calls_to_one_model_overlap():
    meeting = threading.Barrier(3, timeout=60)
    litejit.register_operator("Meet", lambda x, options: x + 0 * meeting.wait())
    model = litejit.load(graphs.with_custom("Meet"))
    with ThreadPoolExecutor(3) as pool:
        assert [y[0, 0] for y in pool.map(model, np.arange(12).reshape(3, 1, 4))] == [2, 10, 18]


def test_threads_that_load_at_once_compile_once(compiles):
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(litejit.load, [graphs.classifier()] * 4))
    assert len(compiles) == len({model.engine.file for model in models}) == 1


def test_a_stateful_model_takes_its_callers_in_turn():
    model = litejit.load(graphs.accumulator())
    with ThreadPoolExecutor(4) as pool:
        assert sorted(y[0, 0] for y in pool.map(model, np.ones((200, 1, 4)))) == list(range(22, 422, 2))


def test_overlapping_invokes_of_one_interpreter_take_turns(allocated):
    interpreter = allocated(graphs.accumulator())
    interpreter.set_tensor(0, np.ones((1, 4), np.float32))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: interpreter.invoke(), range(200)))
    assert interpreter.get_tensor(4)[0, 0] == 420

    runner = allocated(graphs.classifier(LARGE)).get_signature_runner()
    model = litejit.load(graphs.classifier(LARGE))
    batches = [inputs_for(model, 1 + seed % 2, seed)[0] // (1 + seed) for seed in range(8)] * 3
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda x: np.array_equal(runner(picture=x)["classes"], model(x)), batches))


def test_a_view_outlives_its_interpreter(allocated):
    interpreter = allocated(graphs.classifier(LARGE))
    view, gone = interpreter.tensor(0)()[0], weakref.ref(interpreter)
    view[...] = 7
    del interpreter
    assert gone() is None
    others = [np.zeros(view.nbytes + 64, np.int8) + 1 for _ in range(8)]  # these would reuse freed memory
    assert (view == 7).all()
    view[...] = 9
    assert all((other == 1).all() for other in others)


@pytest.mark.parametrize("content", [graphs.classifier, graphs.accumulator, graphs.branching])
def test_deleting_frees_buffers_at_once(content, allocated):
    gc.disable()
    try:
        model, interpreter = litejit.load(content()), allocated(content())
        model.run(inputs_for(model))
        interpreter.invoke()
        workspaces = weakref.WeakSet([model._idle[0]._workspace, interpreter._interpreter.main.workspace])
        del model, interpreter
        assert not workspaces
    finally:
        gc.enable()


def test_a_model_does_not_hold_on_to_its_inputs():
    model = litejit.load(graphs.classifier(LARGE))
    (x,) = inputs_for(model)
    held = weakref.ref(x)
    model(x)
    del x
    assert held() is None


def unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    moved[...] = x
    return moved


LAYOUTS = {
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[:, ::-1].copy()[:, ::-1],
    "Fortran": np.asfortranarray,
    "unaligned": unaligned,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
}


@pytest.mark.parametrize("length", [5, 50_000], ids=["copied", "bound"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_memory_layout_works_and_is_left_unchanged(layout, length, allocated):
    content = graphs.chain((1, length, 3), (ops.Relu(),))
    model, interpreter = litejit.load(content), allocated(content)
    (x,) = inputs_for(model)
    given = layout(x.copy())
    interpreter.set_tensor(0, given)
    interpreter.invoke()
    assert_array_equal([model(given), interpreter.get_tensor(1)], [np.maximum(x, 0)] * 2)
    assert_array_equal(given, x)


# At the top of the program, this also runs in each worker that the cluster spawns.
LOOPBACK_ONLY = """
import sys

def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and arguments[1][0] != "127.0.0.1":
        raise SystemExit(f"{event} to {arguments[1]}")

sys.addaudithook(refuse_other_hosts)
"""


def test_the_documented_dask_example(start, tmp_path):
    pytest.importorskip("distributed")
    page = (Path(__file__).parents[2] / "docs/servers.md").read_text(encoding="utf-8")
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "dask" in code)
    (tmp_path / "model.tflite").write_bytes(graphs.classifier())
    model = litejit.load(graphs.classifier())
    (images,) = inputs_for(model, 150)
    np.save(tmp_path / "images.npy", images)
    _, errors, status = finish(start(LOOPBACK_ONLY + example))
    assert status == 0, errors
    assert_array_equal(np.load(tmp_path / "scores.npy"), model(images))


FORK_WHILE_FREED = """
import collections, signal
from tests.runtime import graphs
files = [graphs.classifier(side) for side in range(3, 25)]

def serve():
    kept = collections.deque(maxlen=18)
    while True:
        kept.extend(map(litejit.load, files))

litejit.load(graphs.classifier(2))
threading.Thread(target=serve, daemon=True).start()
for _ in range(40):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        litejit.load(graphs.classifier(2))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@posix_only
def test_a_fork_while_another_thread_loads_and_frees_models(start, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    assert finish(start(PRELUDE + FORK_WHILE_FREED)) == ("", "", 0)


def test_one_slow_load_holds_up_no_other_model():
    entered, release = threading.Event(), threading.Event()

    def shapes(shape, options):
        entered.set()
        assert release.wait(60)
        return [shape]

    litejit.register_operator("SlowToPlan", lambda x, options: x, shapes)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(litejit.load, graphs.with_custom("SlowToPlan"))
        assert entered.wait(60)
        model = litejit.load(graphs.classifier(11), cache=False)
        assert model(*inputs_for(model, 2)).shape == (2, 5)
        release.set()
        assert slow.result()(np.zeros((1, 4), np.float32)).tolist() == [[2] * 4]
