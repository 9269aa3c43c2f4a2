"""Making graphs: reading, validating and writing .tflite files, and a builder."""

from litejit.format.builder import Builder
from litejit.format.reader import read
from litejit.format.writer import write

__all__ = ["Builder", "read", "write"]
