"""Float to QS8 or QU8: calibration, range choice and the accuracy report."""

from litejit.quant.measure import Accuracy
from litejit.quant.page import page
from litejit.quant.quantizer import Quantized, quantize
from litejit.quant.report import LayerNoise, Report

__all__ = ["Accuracy", "LayerNoise", "Quantized", "Report", "page", "quantize"]
