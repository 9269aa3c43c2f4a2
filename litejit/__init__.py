"""A fast, bit-exact runtime for .tflite models."""
