"""How a recipe becomes a model and its inputs."""

import zlib
from functools import cached_property

import numpy as np

from litejit import format
from litejit.graph import Module, Quantization, Tensor
from tests import oracle

BYTES = ("uint8", "int8")
QUANTIZED = (*BYTES, "int16")
MAIN_TYPES = (*BYTES, "float32")
REALS = (*QUANTIZED, "float32")
TOLERANCE = 1e-4  # for floats, as a share of the largest output


def levels(dtype):
    """How many steps of its scale a tensor spans."""
    return 65536 if dtype == "int16" else 256


class Maker:
    """A graph builder that draws whatever a recipe leaves open."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.builder = format.Builder()
        self.arrays = []
        self.oracle = None  # where TFLite is no guide, a recipe sets a function that gives the right outputs

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def values(self, shape, dtype, span=(-4, 4)):
        """Quantized types cover their whole range, and the others `span`."""
        if dtype in QUANTIZED or dtype == "bool":
            span = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if np.dtype(dtype).kind in "fc":
            real, imaginary = self.random.uniform(*span, (2, *shape))
            return np.asarray(real + 1j * imaginary if dtype == "complex64" else real).astype(dtype)
        return np.asarray(self.random.integers(*span, shape, endpoint=True)).astype(dtype)

    def quantization(self, dtype, scale=None, zero_point=None):
        """By default the tensor spans 4 to 16, with its zero point in the middle half."""
        if dtype not in QUANTIZED:
            return None
        if zero_point is None:
            zero_point = 0 if dtype == "int16" else self.between(64, 192) + np.iinfo(dtype).min
        return Quantization.of(self.random.uniform(4, 16) / levels(dtype) if scale is None else scale, zero_point)

    def feed(self, values, scale=None, zero_point=None, like=None):
        """An input that takes these values."""
        self.arrays.append(values)
        quantization = like.quantization if like else self.quantization(values.dtype.name, scale, zero_point)
        return self.builder.input(values.shape, values.dtype, quantization)

    def input(self, shape, dtype, span=(-4, 4), **quantization):
        return self.feed(self.values(shape, dtype, span), **quantization)

    def constant(self, values, scale=None, zero_point=None):
        return self.builder.constant(values, self.quantization(values.dtype.name, scale, zero_point))

    def output(self, dtype, scale=None, zero_point=None):
        """The pattern of an output with a quantization of its own."""
        return Tensor("", np.dtype(dtype), (), self.quantization(dtype, scale, zero_point))

    def node(self, op, inputs, *outputs, intermediates=()):
        """Each output has the type and quantization of the tensor given for it."""
        patterns = [Tensor("", like.dtype, (), like.quantization, bits=like.bits) for like in outputs]
        return self.builder.node(op, inputs, patterns, intermediates)


class Case:
    """`recipe(maker, *arguments)` adds one node and returns its outputs. The name seeds every draw."""

    def __init__(self, name, recipe, *arguments):
        self.name, self._recipe, self._arguments = name, recipe, arguments

    @cached_property
    def _made(self):
        maker = Maker(zlib.crc32(self.name.encode()))
        return maker.builder.graph(self._recipe(maker, *self._arguments)), maker.arrays, maker.oracle

    @property
    def graph(self):
        return self._made[0]

    @property
    def module(self):
        return Module((self.graph,))

    @property
    def inputs(self):
        return self._made[1]

    @cached_property
    def model(self):
        """The .tflite file."""
        return format.write(self.graph)

    @cached_property
    def expected(self):
        """The oracle's outputs for a first call."""
        return self._made[2]() if self._made[2] else oracle.run(self.model, *self.inputs)

    def check(self, outputs):
        """Assert that an array, or a list of them, equals the oracle's."""
        assert_matches([outputs] if isinstance(outputs, np.ndarray) else outputs, self.expected)


def assert_matches(outputs, expected, tolerance=TOLERANCE):
    """Integers must be equal, and floats within `tolerance` of the largest finite value."""
    for actual, wanted in zip(outputs, expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype == "bfloat16":  # which has eight bits, and in which TFLite rounds each step
            assert_matches([actual.astype("float32")], [wanted.astype("float32")], max(tolerance, 2**-7))
        elif wanted.dtype.kind in "fc":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(actual, wanted)
