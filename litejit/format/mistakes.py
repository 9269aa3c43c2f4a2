"""Saying what a file is when it is not a .tflite model."""

import re

from litejit.format import schema

# The first bytes of the files that people pass by mistake, and what to tell them.
_LOOKALIKES = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`, or download the file itself",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--)": "it is an HTML page; download the raw file instead",
    rb"\x89HDF": "it is a Keras (HDF5) model; convert it with tf.lite.TFLiteConverter",
    rb"PK\x03\x04.{26}(metadata\.json|config\.json)": "it is a Keras model; convert it with tf.lite.TFLiteConverter",
    rb"PK\x03\x04.{26}[^/]*/data\.pkl": "it is a PyTorch checkpoint; export the model to .tflite first",
    rb"(\0\0)?PK\x03\x04": "it is a zip archive (a MediaPipe .task bundle is one too); unpack the .tflite inside",
    rb"\x1f\x8b|.{257}ustar": "it is a gzip or tar archive; unpack the .tflite inside",
    rb"\x08\x01\x12": "it looks like a TensorFlow SavedModel; convert it with tf.lite.TFLiteConverter",
    rb"\x08[\x03-\x10][\x12\x1a\x22\x28\x32\x3a]": "it looks like an ONNX model; convert it to .tflite first",
    rb"\xff\xd8\xff|\x89PNG|BM.{4}\0{4}": "it is an image",
    rb"\x93NUMPY": "it is a NumPy array",
}


def check_identifier(data: memoryview) -> None:
    if data[4:8] == schema.IDENTIFIER:
        return
    head = bytes(data[:512])
    known = (reason for pattern, reason in _LOOKALIKES.items() if re.match(pattern, head, re.DOTALL))
    reason = next(known, f"bytes 4 to 8 are {head[4:8]!r}, where a model has {schema.IDENTIFIER!r}")
    raise ValueError(f"not a .tflite model: {reason}")
