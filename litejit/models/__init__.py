"""MobileNet v1, v2, v3 large, v3 small and v4 small, at any width and size."""

from litejit.models.building import build, build_pretrained
from litejit.models.classifier import Classifier
from litejit.models.names import NAMES, is_name

__all__ = ["NAMES", "Classifier", "build", "build_pretrained", "is_name"]
