"""Arrays that are on the GPU already. The simulator has a small stand-in for CuPy, with NumPy's own DLPack capsules."""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.delegate.cuda import driver as cuda
from litejit.delegate.cuda import executable
from litejit.delegate.cuda.dlpack import Header
from litejit.format import write
from tests.delegate.networks import Network
from tests.gpu.test_runtime import images, mixed, on_cpu, small


class FakeCupy:
    def __init__(self, stand_in):
        self.stream, library = 0, self
        self.cuda = SimpleNamespace(Device=nullcontext, get_current_stream=lambda: SimpleNamespace(ptr=self.stream))

        class Array:
            """`form` is a NumPy array of the same shape and strides, `offset` bytes into its base."""

            ordinal = 0

            def __init__(self, form, address=None):
                self.form, self.address = form, address or stand_in.memory.allocate(max(form.nbytes, 1))

            def __getitem__(self, index):
                return Array(self.form[index], self.address + self.form[index].ctypes.data - self.form.ctypes.data)

            def __dlpack_device__(self):
                return 2, self.ordinal

            def __dlpack__(self, stream):
                capsule = self.form.__dlpack__()
                Header.of(capsule).data = self.address
                return capsule

            def now(self):
                first = stand_in.memory.bytes(self.address, 1).ctypes.data
                interface = self.form.__array_interface__ | {"data": (first, False)}
                return np.asarray(SimpleNamespace(__array_interface__=interface))

            def copy(self, order):
                result = Array(np.empty(self.form.shape, self.form.dtype))
                library.queue(lambda: np.copyto(result.now(), self.now()))
                return result

        self.ndarray, self._stand_in = Array, stand_in

    def queue(self, work):
        self._stand_in.objects[self.stream].append(work)

    def empty(self, shape, dtype):
        return self.ndarray(np.empty(shape, dtype))

    def asarray(self, x):
        result = self.empty(x.shape, x.dtype)
        self.queue(lambda: np.copyto(result.now(), x))
        return result

    def asnumpy(self, array):
        self._stand_in.cuStreamSynchronize(self.stream)
        return array.now().copy()

    @contextmanager
    def new_stream(self):
        with (device := cuda.open_device(0)):
            self.stream = int((owner := cuda.Owner(device)).stream())
        yield owner
        self.stream = 0


@pytest.fixture(params=["cupy", "torch"])
def library(request, driver, monkeypatch):
    """How to put an array on the GPU, to get one back, and to work in a new stream."""
    if driver and request.param == "torch":
        pytest.skip("PyTorch's arrays need a real GPU")
    if driver:
        monkeypatch.setitem(sys.modules, "cupy", fake := FakeCupy(driver))
        return SimpleNamespace(put=fake.asarray, get=fake.asnumpy, new_stream=fake.new_stream)
    module = pytest.importorskip(request.param)
    if request.param == "cupy":
        return SimpleNamespace(
            put=module.asarray, get=module.asnumpy, new_stream=lambda: module.cuda.Stream(non_blocking=True)
        )
    return SimpleNamespace(
        put=lambda x: module.from_numpy(x).cuda(),
        get=lambda x: x.cpu().numpy(),
        new_stream=lambda: module.cuda.stream(module.cuda.Stream()),
    )


@pytest.mark.parametrize("rows", [0, 1, 11])
def test_they_come_back_as_they_went_in(monkeypatch, library, rows):
    monkeypatch.setattr(executable, "MOST_ROWS", 4)
    x = library.put(images(rows))
    y = litejit.load(small(30), device="cuda")(x)
    assert type(y) is type(x)
    assert_array_equal(library.get(y), on_cpu(small(30), images(rows)))


def test_a_call_copies_nothing_and_waits_for_nothing(stand_in, library):
    model, x = litejit.load(small(), device="cuda"), library.put(images(2))
    stand_in.calls.clear()
    y = model(x)
    assert not [name for name in stand_in.calls if "Memcpy" in name or "Synchronize" in name or name == "kernels"]
    assert_array_equal(library.get(y), on_cpu(small(), images(2)))


def test_calls_in_two_streams_take_turns_with_the_arena(driver, library):
    model, x = litejit.load(small(), device="cuda"), library.put(images(4))
    first = model(x)
    with library.new_stream():
        before = driver and driver.calls["kernels"]
        assert_array_equal(library.get(model(library.put(images(3)))), on_cpu(small(), images(3)))
        assert not driver or driver.calls["kernels"] == before + 8  # the first call's had to finish
    assert_array_equal(library.get(first), on_cpu(small(), images(4)))


def test_views_with_gaps_or_at_odd_addresses(library):
    wide = np.random.default_rng(0).integers(-128, 128, (3, 6, 6, 5), np.int8)
    assert_array_equal(
        library.get(litejit.load(small(), device="cuda")(library.put(wide)[..., 1:])), on_cpu(small(), wide[..., 1:])
    )
    content = write(Network((1, 12), "int8").apply(ops.HardSwish()).graph())
    rows = wide.reshape(-1, 12)[:5]
    assert_array_equal(
        library.get(litejit.load(content, device="cuda")(library.put(rows)[1:])), on_cpu(content, rows[1:])
    )


def test_a_model_that_needs_the_cpu_goes_through_the_host(library):
    x = np.random.default_rng(0).standard_normal((1, 4, 8), np.float32)
    np.testing.assert_allclose(
        library.get(litejit.load(mixed(), device="cuda")(library.put(x))), on_cpu(mixed(), x), atol=1e-4
    )


def test_a_wrong_type_or_rank_is_refused_as_for_numpy(library):
    model = litejit.load(small(), device="cuda")
    with pytest.raises(ValueError, match="was given float32"):
        model(library.put(images(1).astype(np.float32)))
    with pytest.raises(ValueError, match="add the batch dimension"):
        model(library.put(images(1)[0]))


def test_an_array_on_another_gpu(stand_in, library):
    with pytest.raises(ValueError, match="an input is on cuda:0, but the model is on cuda:1"):
        litejit.load(small(), device="cuda:1")(library.put(images(1)))
