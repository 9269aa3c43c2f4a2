"""Float to QS8 or QU8: calibration, range choice and the accuracy report."""
