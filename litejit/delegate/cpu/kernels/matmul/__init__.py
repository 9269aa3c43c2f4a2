"""Matrix multiplication: FULLY_CONNECTED, BATCH_MATMUL, and the products that convolutions are made of.

A `Layer` says what is multiplied, and `methods` chooses the arithmetic, which makes it a `LayerPlan`. Its `GemmStep`
picks a tile, has the weights packed for it, and calls `Gemm`, whose epilogue turns each tile of sums into results.
"""

from litejit.delegate.cpu.kernels.matmul import operators

__all__ = ["operators"]
