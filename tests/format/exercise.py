"""The check that litejit takes a file well, whatever is in it. The fuzzer and the quick tests share it."""

import traceback
import zlib
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from pathlib import Path
from unittest import mock

import numpy as np

import litejit
from litejit.codegen.isa import runnable
from litejit.format import read
from litejit.graph import STRING, limits
from litejit.media import labels
from litejit.ops import control
from litejit.ops.sampling import Sampling
from litejit.passes.specialize import specialize
from litejit.runtime.engine import open_engine
from litejit.runtime.file import open_file
from litejit.runtime.options import Options
from litejit.runtime.plan import Request
from tests.delegate import harness

# A valid model may be as large as the limits allow, and slow for that reason alone. One with a larger tensor than this
# is only planned, and a shape that depends on values is refused past it.
_RUN_BYTES = 2**18
_RUN_WORK, _REFERENCE_WORK = 2**29, 2**25  # in the units of `Operator.work`
_TURNS = 100  # since a damaged loop may never end
_WORDS = np.array([b"", b"a", b"b a c d", b"apple", b"\xff\0"], STRING)
_ODD_REALS = np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 2.0**31


class Outcome(IntEnum):
    """How far a file got."""

    UNREADABLE = 0
    INVALID = 1
    PLANNED = 2  # but too large to run, or each call was refused
    INTERPRETED = 3  # it ran on the references alone
    COMPILED = 4


@mock.patch.object(control, "MAX_ITERATIONS", _TURNS)
def exercise(content, general=None, **options):
    """Load the file and call it a few times. Any exception but litejit's own refusals is a fault, and gets out.

    Compiled code runs twice, with guard pages after its buffers and then before them, and must give the same bits with
    other noise in its arena. A model of integers must give those of the references too. The file's bytes decide the
    inputs, the threads, the instruction set and whether kernels are `general`, so a fault recurs.
    """
    rng, outcome = np.random.default_rng(zlib.crc32(content)), Outcome.UNREADABLE
    isa = runnable()[-1] if rng.random() < 0.5 else rng.choice(runnable())
    options = {"isa": isa.name, "threads": int(rng.choice((1, 1, 3))), "cache": False} | options
    general = rng.random() < 0.25 if general is None else general
    with _refusals(), harness.eager_threads(), harness.general_kernels() if general else nullcontext():
        labels.packed(module := read(content))
        outcome = Outcome.INVALID
        graph = specialize(module)
        engine = open_engine(open_file(content), Options(**options))  # while it lives, the models share its plans
        plan, outcome = engine.plan(Request(0, tuple(x.shape for x in graph.inputs))), Outcome.PLANNED
        graphs = list(_with_subgraphs(graph))
        work = sum(node.op.work(node) for part in graphs for node in part.nodes)
        if work > _RUN_WORK or any(tensor.nbytes > _RUN_BYTES for part in graphs for tensor in _tensors(part)):
            return outcome
        calls = _calls(graph.inputs, rng)
        with harness.guarded_frames(at_end=True):
            results = _run(content, calls, **options)
        if not (plan.cut or any(part.compiled for part in plan.partitions)):
            return Outcome.INTERPRETED if any(results) else outcome
        with harness.guarded_frames(at_end=False):
            again = _run(content, calls, **options)
        if any(isinstance(node.op, Sampling) and not node.op.seeded for part in module.graphs for node in part.nodes):
            return Outcome.COMPILED
        assert _bits(again) == _bits(results), "the results depend on memory's noise"
        if work < _REFERENCE_WORK:
            compare(module, results, lambda: _run(content, calls, reference=True))
        return Outcome.COMPILED if any(results) else outcome
    return outcome


def compare(module, results, references):
    """Floats have no bound on their error where the values may be anything."""
    if not any(x.dtype.kind in "fcV" and not x.constant for graph in module.graphs for x in graph.tensors):
        for ours, theirs in zip(_bits(results), _bits(references()), strict=True):
            if ours is None or theirs is None:  # a call that fails may leave the variables in any state
                break
            assert ours == theirs, "the results differ from the references'"


def _run(content, calls, **options):
    """The outputs of each call, or None where it is refused."""
    model, results = litejit.load(content, **options), [None] * len(calls)
    with mock.patch.object(limits, "MAX_TENSOR_BYTES", 8 * _RUN_BYTES):
        for number, inputs in enumerate(calls):
            with _refusals():
                results[number] = model.run(inputs)
    return results


def _bits(results):
    def bits(y):
        if y.dtype.kind == "f":  # a NaN's sign and payload mean nothing
            y = np.where(np.isnan(y), y.dtype.type(np.nan), y)
        return y.shape, y.tolist() if y.dtype == STRING else y.tobytes()

    return [outputs and list(map(bits, outputs)) for outputs in results]


def _calls(tensors, rng):
    """At the file's shapes, with tame values and then odd ones. Then at other lengths, or sometimes as a batch."""
    calls = [[_values(x, x.shape, rng, *kind) for x in tensors] for kind in ((0, 0), (1, 0), (0, 1), (0, 3))]
    if any(-1 in (x.signature or ()) for x in tensors):
        for length in rng.integers(33, 64, 3).tolist():  # later ones get a bucket
            shapes = [np.where(np.equal(x.signature or x.shape, -1), length, x.shape).astype(int) for x in tensors]
            if all(np.prod(shape, dtype=float) <= _RUN_BYTES for shape in shapes):
                calls.append([_values(x, shape, rng) for x, shape in zip(tensors, shapes, strict=True)])
    elif tensors and all(x.shape[:1] == (1,) for x in tensors) and rng.random() < 0.3:
        calls.append([_values(x, (3, *x.shape[1:]), rng) for x in tensors])
    return calls


def _values(tensor, shape, rng, least=0, odd=0):
    """Integers that may be indices or sizes are small, from `least` up, but for `odd` of them."""
    if tensor.dtype == STRING:
        return np.array(rng.choice(_WORDS, shape), STRING)
    if tensor.dtype.kind in "iu":
        low, high = tensor.limits
        span = (low, high) if tensor.quantization or tensor.bits else (least, int(rng.integers(1, 4)))
        values = rng.integers(*span, shape, tensor.dtype, endpoint=True)
        extremes = [np.clip(n, low, high) for n in (-1, int(rng.integers(4, 20)))] + [low, high, high // 2 + 1]
    else:
        reals = rng.standard_normal(shape)
        values, extremes = np.asarray(reals > 0 if tensor.dtype == bool else reals).astype(tensor.dtype), _ODD_REALS
    with np.errstate(all="ignore"):
        for _ in range(odd if values.size else 0):
            values.flat[rng.integers(values.size)] = extremes[rng.integers(len(extremes))]
    return values


def _with_subgraphs(graph):
    yield graph
    for inner in {inner for node in graph.nodes for inner in node.subgraphs}:
        yield from _with_subgraphs(inner)


def _tensors(graph):
    nodes = (*graph.nodes, *graph.cut.sizing.nodes, *graph.cut.rest.nodes) if graph.cut else graph.nodes
    return [*graph.inputs, *graph.outputs, *(tensor for node in nodes for tensor in (*node.operands, *node.outputs))]


@contextmanager
def _refusals():
    """NumPy, LLVM and Python raise these types too, but with messages that name no cause in the model."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        cause = error
        while cause.__cause__ and _passes_on(cause):
            cause = cause.__cause__
        origin = traceback.extract_tb(cause.__traceback__)[-1]
        ours = Path(origin.filename).is_relative_to(Path(litejit.__file__).parent)
        if not (ours and origin.line.startswith("raise ")) or isinstance(error, NotImplementedError | RecursionError):
            raise


def _passes_on(error):
    """Whether it was raised where a node's name is added to any error, or where one from a call changes type."""
    return traceback.extract_tb(error.__traceback__)[-1].name in ("__exit__", "run")
