"""Stands in for `ai_edge_litert`. Where that is installed, its other modules still import."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)
__version__ = "2.4.1"  # the release whose interface this follows
