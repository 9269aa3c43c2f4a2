"""Stands in for `tflite_runtime`. Where that is installed, its other modules still import."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)
__version__ = "2.14.0"  # the release whose interface this follows
