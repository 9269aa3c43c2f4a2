"""`CompiledModel`, beside LiteRT's."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import compiled_model as theirs
from numpy.testing import assert_array_equal, assert_equal

import litejit
from litejit import ops
from litejit.api import compiled_model as ours
from litejit.format import read, write
from tests.runtime import graphs
from tests.runtime.dynamic_graphs import nonzero

F = np.float32

# Each line is one call, or a few, on the model `m` of the module `api`. Later lines see what earlier ones left.
SCRIPTS = {
    "signatures": (
        graphs.calculator,
        """
        m.get_signature_list(), m.get_num_signatures(), m.get_signature_by_index(1)
        [m.get_signature_index(key) for key in ("multiply", "other", "")]
        m.get_input_tensor_details("multiply"), m.get_output_tensor_details("")
        m.get_output_tensor_details("other")
        m.get_delegation_metrics(), m.is_non_cpu_fully_accelerated()
        m.get_input_buffer_requirements(1), m.get_output_buffer_requirements(1, 1)
        m.get_output_buffer_requirements(2)
        m.get_output_buffer_requirements(0, 2)
        m.create_input_buffers(2)
        m.create_input_buffer_by_name("multiply", "other")
        m.create_output_buffer_by_name("multiply", "result").get_tensor_details()
        """,
    ),
    "no signature, and a bad index": (
        graphs.lookup,
        """
        m.get_signature_list(), m.get_signature_by_index(0), m.get_input_tensor_details("")
        i[0].write(np.int32([1, 2, 9])), m.run_by_index(0, i, o), o[0].read(48, F)
        i[0].write(np.int32([1, 2, 99])), m.run_by_index(0, i, o)
        """,
    ),
    "buffers": (
        graphs.calculator,
        """
        i[0].get_tensor_details(), i[0].write(F([[1, 2], [3, 4]]).T), i[0].read(4, F)
        i[0].write(F([7])), i[0].read(2, "float32"), i[0].read(16, np.uint8), i[0].read(0, F)
        i[0].write(np.zeros(5, F))
        i[0].write(np.zeros(2))
        i[0].write([1, 2])
        i[0].read(5, F)
        api.TensorBuffer.create_from_host_memory(np.ones((2, 3), np.int8)).get_tensor_details()
        api.TensorBuffer.create_from_host_memory(np.ones((2, 3), F).T)
        i[0].destroy(), m.run_by_index(0, i, o)
        """,
    ),
    "runs": (
        graphs.calculator,
        """
        i[0].write(F([1, 2, 3, 4])), i[1].write(F([4, 3, 2, 1]))
        m.run_by_index(0, i, o), [y.read(4, F) for y in o]
        i[0].write(F([9])), m.run_by_index(0, i, o), [y.read(4, F) for y in o]
        m.run_by_index(0, i[::-1], o[::-1]), [y.read(4, F) for y in o]
        m.run_by_name("multiply", dict(y=i[0], x=i[1]), dict(positive=o[0], result=o[1])), o[1].read(4, F)
        m.run_by_name("multiply", dict(x=i[0]), dict(positive=o[0], result=o[1])), o[1].read(4, F)
        m.run_by_name("multiply", dict(x=i[0], y=i[1]), dict(result=o[1]))
        m.run_by_name("other", {}, {})
        m.run_by_index(0, i[:1], o)
        m.run_by_index(0, i, o[:1])
        m.run_by_index(0, i, [y := api.TensorBuffer.create_from_host_memory(np.ones(8, F)), o[1]]), y.read(8, F)
        m.run_by_index(0, i, [api.TensorBuffer.create_from_host_memory(np.ones(2, F)), o[1]])
        """,
    ),
    "resizes": (
        graphs.calculator,
        """
        m.resize_input_tensor(0, [3, 4]), m.resize_input_tensor_by_name("subtract", "y", [3, 4])
        m.get_input_tensor_details(""), m.get_output_tensor_details(""), m.get_output_buffer_requirements(0)
        (wide := m.create_input_buffers(0))[0].write(np.arange(12, dtype=F)), wide[1].write(np.ones(12, F))
        m.run_by_index(0, wide, y := m.create_output_buffers(0)), y[0].read(12, F), y[0].get_tensor_details()
        m.run_by_index(0, i, o), m.get_output_tensor_details("")
        m.resize_input_tensor(0, [3, 5])
        m.resize_input_tensor(0, [-1, 4])
        m.resize_input_tensor(2, [3, 4])
        m.resize_input_tensor_by_name("other", "x", [3, 4])
        m.resize_input_tensor_by_name("subtract", "other", [3, 4])
        m.resize_input_tensor(0, [1, 5], strict=False), m.get_input_tensor_details("")
        m.create_output_buffers(0)
        """,
    ),
    "state": (
        graphs.accumulator,
        "i[0].write(F([1, 2, 3, 4])), [(m.run_by_index(0, i, o), o[0].read(4, F)) for _ in range(3)]",
    ),
    "opening": (
        graphs.calculator,
        """
        api.CompiledModel.from_file("nowhere.tflite")
        api.CompiledModel.from_buffer(b"not a model at all")
        api.CompiledModel.from_buffer(content, api.HardwareAccelerator.CPU, options=api.Options())
        api.CompiledModel.from_buffer(content, options=api.Options(cpu_options=api.CpuOptions(2))).get_num_signatures()
        api.CompiledModel.from_buffer(content, environment=(e := api.Environment.create())).environment is e
        {name: int(x) for kind in (api.HardwareAccelerator, api.CpuKernelMode) for name, x in kind.__members__.items()}
        vars(api.Options.create().cpu_options)
        """,
    ),
}


def outcomes(api, content, lines):
    with api.CompiledModel.from_buffer(content) as m:
        names = {"api": api, "content": content, "m": m, "np": np, "F": F}
        names |= {"i": m.create_input_buffers(0), "o": m.create_output_buffers(0)}
        for line in lines:
            try:
                yield eval(line, names)
            except (ValueError, RuntimeError) as error:
                yield type(error)


@pytest.mark.parametrize(("build", "script"), SCRIPTS.values(), ids=SCRIPTS)
def test_the_same_calls_give_the_same_outcomes(build, script):
    lines = [line.strip() for line in script.strip().splitlines()]
    for line, found, wanted in zip(lines, *(outcomes(api, build(), lines) for api in (ours, theirs)), strict=True):
        assert_equal(found, wanted, line)


def test_it_has_all_of_literts_names():
    classes = [name for name, value in vars(theirs).items() if getattr(value, "__module__", "").startswith("ai_edge")]
    assert {name for name in classes if name[0].isupper()} == set(ours.__all__)
    model = ours.CompiledModel.from_buffer(graphs.calculator())
    assert {name for name in vars(theirs.CompiledModel) if name[0] != "_"} <= set(dir(model))


def test_host_memory_is_used_in_place_and_a_batch_runs():
    x, y = graphs.inputs_for(litejit.load(graphs.classifier()), rows=3)[0], np.zeros((3, 5), np.int8)
    model = litejit.CompiledModel.from_buffer(graphs.classifier())
    model.resize_input_tensor(0, x.shape, strict=False)
    inputs, outputs = ([litejit.TensorBuffer.create_from_host_memory(array)] for array in (x, y))
    for _ in range(2):
        x //= 2
        model.run_by_index(0, inputs, outputs)
        assert_array_equal(y, litejit.load(graphs.classifier())(x))
    assert model.is_fully_accelerated()


@pytest.mark.parametrize("wrong", [np.zeros(192, np.uint8), np.zeros(191, np.int8), np.zeros(384, np.int8)])
def test_an_input_buffer_of_another_type_or_size_is_refused(wrong):
    model = litejit.CompiledModel.from_buffer(graphs.classifier())
    with pytest.raises(RuntimeError, match="was given a buffer of"):
        model.run_by_index(0, [litejit.TensorBuffer.create_from_host_memory(wrong)], model.create_output_buffers(0))


def test_one_buffer_can_be_both_input_and_output():
    model = litejit.CompiledModel.from_buffer(graphs.chain((40, 40), (ops.Transpose(), np.int32([1, 0]))))
    x, buffers = np.arange(1600, dtype=F).reshape(40, 40), model.create_input_buffers(0)
    buffers[0].write(x)
    model.run_by_index(0, buffers, buffers)
    assert_array_equal(buffers[0].read(1600, F), x.T.ravel())


def test_two_signatures_of_one_graph_keep_their_own_buffers():
    module = read(graphs.calculator())
    model = litejit.CompiledModel.from_buffer(
        write(replace(module, signatures=dict.fromkeys("ab", module.signatures["subtract"])))
    )
    buffers = [(model.create_input_buffers(at), model.create_output_buffers(at)) for at in range(2)]
    for value, at in enumerate([0, 1, 0], 1):
        inputs, outputs = buffers[at]
        inputs[0].write(F([value]))
        model.run_by_index(at, inputs, outputs)
        assert outputs[0].read(1, F) == value


def test_an_output_whose_shape_depends_on_values_takes_any_buffer_that_is_large_enough():
    model = litejit.CompiledModel.from_buffer(nonzero())
    inputs, places = model.create_input_buffers(0), np.zeros(6, np.int64)
    inputs[0].write(F([0, 1, 0, 1, 1, 0]))
    model.run_by_index(0, inputs, [litejit.TensorBuffer.create_from_host_memory(places)])
    assert places.tolist() == [1, 3, 4, 0, 0, 0]
    assert [details["shape"] for details in model.get_output_tensor_details("").values()] == [[3, 1]]
    with pytest.raises(RuntimeError, match="takes 24 bytes, but the buffer has 16"):
        model.run_by_index(0, inputs, [litejit.TensorBuffer.create_from_host_memory(places[:2])])


def test_options_choose_the_accelerator_and_the_kernels():
    gpu, cpu = ours.HardwareAccelerator.GPU, ours.HardwareAccelerator.CPU
    with pytest.raises(RuntimeError, match="to the accelerators"):
        ours.CompiledModel.from_buffer(graphs.calculator(), gpu)
    options = theirs.Options(gpu | cpu, theirs.CpuOptions(kernel_mode=theirs.CpuKernelMode.REFERENCE))
    with ours.CompiledModel.from_buffer(graphs.calculator(), options=options) as model:
        assert not model.is_fully_accelerated()
        assert model.get_delegation_metrics()["accelerators"][0]["delegated_node_count"] == 0
    with pytest.raises(RuntimeError, match="closed"):
        model.create_input_buffers(0)
