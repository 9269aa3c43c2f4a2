"""From a float model to one with integer weights: calibration, rewriting, rounding and the report."""

from litejit.quant.measure import Accuracy
from litejit.quant.page import page
from litejit.quant.quantizer import Quantized, quantize
from litejit.quant.report import GraphReport, LayerNoise, Report

__all__ = ["Accuracy", "GraphReport", "LayerNoise", "Quantized", "Report", "page", "quantize"]
