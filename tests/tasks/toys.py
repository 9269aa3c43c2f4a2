"""Models whose answers are known by construction."""

import io
import zipfile

import numpy as np
from click.testing import CliRunner

from litejit import cli, ops
from litejit.format import Builder, write
from litejit.graph import Module

COLOURS = ["red", "green", "blue"]


def says(*words, status=0):
    """Runs the command. A string is split at its spaces, and a list is taken as it is."""
    line = [word for part in words for word in (part.split() if isinstance(part, str) else part)]
    result = CliRunner().invoke(cli.main, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def colour_classifier(matrix=None, softmax=True):
    """Its logits are `matrix` times the picture's mean colour, and by default that colour itself."""
    builder = Builder()
    x = builder.apply(ops.Mean(), builder.input((1, 4, 4, 3), name="image"), np.int32([1, 2]))
    y = builder.apply(ops.FullyConnected(), x, np.float32(np.eye(3) if matrix is None else matrix), None)
    return write(builder.graph(builder.apply(ops.Softmax(beta=1.0), y) if softmax else y))


def copying(shape, dtype=np.float32, signature=None, quantization=None):
    builder = Builder()
    x = builder.input(shape, dtype, quantization, "x", signature)
    return write(builder.graph(builder.apply(ops.Maximum(), x, x, name="y")))


def answering(outputs, size=64, packed=None):
    """Takes a picture, and gives these arrays whatever it shows."""
    builder = Builder()
    x = builder.apply(ops.Mean(), builder.input((1, size, size, 3)), np.int32([0, 1, 2, 3]))
    nothing = builder.apply(ops.Mul(), x, np.float32([0]))
    graph = builder.graph([builder.apply(ops.Add(), nothing, np.float32(y)) for y in outputs])
    return write(Module((graph,), attachments=zipped(packed) if packed else b""))


def pixel_segmenter(planar=False):
    """A pixel's class is its strongest channel."""
    builder = Builder()
    x = builder.input((1, 3, 16, 16) if planar else (1, 16, 16, 3))
    return write(builder.graph(builder.apply(ops.Maximum(), x, x)))
