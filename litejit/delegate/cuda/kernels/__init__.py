"""The kernels, each with the rule that claims its operators. Importing this package fills in `RULES`."""

from litejit.delegate.cuda.kernels import dense, depthwise, elementwise, movement, pools, reduction, resize, softmax

__all__ = ["dense", "depthwise", "elementwise", "movement", "pools", "reduction", "resize", "softmax"]
