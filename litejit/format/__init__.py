"""Making graphs: reading, validating and writing .tflite files, and a builder."""

from litejit.format.builder import Builder
from litejit.format.reader import read
from litejit.format.writer import write
from litejit.graph import Graph, Module

__all__ = ["Builder", "Graph", "Module", "read", "write"]
