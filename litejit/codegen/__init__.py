"""Machine code: a vector language over LLVM, and the instruction sets. Only this folder imports llvmlite."""
