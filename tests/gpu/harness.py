"""Running a graph on the GPU's back end alone, with each input and output in an allocation of just its size."""

from unittest import mock

import numpy as np

from litejit.delegate import partition
from litejit.delegate.cuda import compiler, driver, lowering
from litejit.delegate.cuda.executable import CudaExecutable
from litejit.delegate.cuda.steps import Context
from tests.cases.case import assert_matches
from tests.delegate.harness import _module, random_inputs, specialize
from tests.gpu import device
from tests.reference import Reference


def refusals(model, inputs=None):
    graph = specialize(model, inputs)
    return [reason for node in graph.nodes if (reason := lowering.refusal(node))] + ["a cut"] * bool(graph.cut)


def check(model, inputs=None, expected=None, *, precision="float32", tolerance=1e-5, tiled_for=1, rows=2):
    """Assert that the GPU claims all of a graph and gives `expected`, or what the reference does. Gives its program.

    The inputs are the last of `rows` rows. The others are those reversed, so a kernel that mixes rows up is wrong.
    """
    inputs = random_inputs(model) if inputs is None else inputs
    expected = Reference(_module(model))(*inputs) if expected is None else expected
    graph = specialize(model, inputs)
    assert not refusals(model, inputs)
    values, program = dict(zip(graph.inputs, inputs, strict=True)), None
    for part in partition.split(graph, lowering.refusal):
        with mock.patch.object(compiler, "SCHEDULES", {1: tiled_for}):
            program = compiler.compile_graph(part, precision)
        batch = [np.stack([np.flip(values[x])] * (rows - 1) + [values[x]]) for x in part.inputs]
        results = execute(program, batch, rows)
        values |= {
            y: result[-1].view(y.dtype).reshape(y.shape) for y, result in zip(part.outputs, results, strict=True)
        }
    assert_matches([y.value if y.constant else values[y] for y in graph.outputs], expected, tolerance)
    return program


def execute(program, inputs, rows):
    """The bytes of each output, by rows."""
    executable = CudaExecutable(program, 0)
    outputs = [np.empty((rows, size), np.uint8) for size in program.output_sizes]
    with executable.device:
        owner = driver.Owner(executable.device)
        stream, addresses = owner.stream(), [owner.memory(array.nbytes) for array in (*inputs, *outputs)]
        for address, array in zip(addresses, inputs, strict=False):
            driver.upload(address, np.ascontiguousarray(array), stream)
        executable.run_on_device(addresses, rows, stream)
        for address, array in zip(addresses[len(inputs) :], outputs, strict=True):
            driver.download(array, address, stream)
        driver.call("cuStreamSynchronize", stream)
    return outputs


def assert_no_spills(program, architecture="sm_80"):
    for symbol, ptx in program.kernels.items() if device.PTXAS else ():
        report = device.assemble(ptx, architecture)
        assert " 0 bytes stack frame, 0 bytes spill stores" in report, (symbol, report)


def steps(model, rows):
    """Those that suit this many rows, with nothing compiled."""
    (part,) = partition.split(specialize(model), lowering.refusal)
    return lowering.lower(Context(part, "float32"), [rows])
