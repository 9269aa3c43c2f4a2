import numpy as np
import pytest
from numpy.testing import assert_array_equal

from litejit.format import Builder, read, write
from litejit.ops import dtypes
from tests.format.editing import unpack


def stored(value, **options):
    """A constant as it is read back, and its bytes in the file."""
    builder = Builder()
    content = write(builder.graph(builder.constant(value, **options)))
    return read(content).main.outputs[0], bytes(unpack(content).buffers[1].data)


@pytest.mark.parametrize("dtype", dtypes.FIXED_SIZE, ids=str)
def test_every_type_is_written_and_read(dtype):
    value = np.arange(6.0).reshape(2, 3).astype(dtype)
    assert_array_equal(stored(value)[0].value, value, strict=True)


def test_strings_keep_every_byte():
    tensor, content = stored([[b"ab\0", b""], ["é".encode(), b"\xff"]])
    assert tensor.value.tolist() == [[b"ab\0", b""], [b"\xc3\xa9", b"\xff"]]
    assert content == np.int32([4, 24, 27, 27, 29, 30]).tobytes() + b"ab\0\xc3\xa9\xff"


def test_any_byte_but_zero_is_true():
    tensor, content = stored(np.uint8([0, 1, 2, 255]).view(bool))
    assert (content, tensor.value.tobytes()) == (b"\0\1\2\xff", b"\0\1\1\1")


def test_text_becomes_utf8():
    assert stored("é")[0].value[()] == b"\xc3\xa9"


PACKED = {
    "int4": (np.int8([-8, 7, -1]), 4, b"\x78\x0f"),
    "uint4": (np.uint8([15, 8, 1]), 4, b"\x8f\x01"),
    "int2": (np.int8([-2, -1, 0, 1, -1]), 2, b"\x4e\x03"),
}


@pytest.mark.parametrize("name", PACKED)
def test_packed_integers_stay_packed(name):
    value, bits, expected = PACKED[name]
    tensor, content = stored(value, bits=bits)
    assert (tensor.type_name, content) == (name, expected)
    assert_array_equal(tensor.value, value, strict=True)


def test_a_value_that_does_not_fit_is_not_written():
    with pytest.raises(ValueError, match=r"outside \[-8, 7\]"):
        stored(np.int8([8]), bits=4)
