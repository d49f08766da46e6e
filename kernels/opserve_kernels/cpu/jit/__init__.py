"""This package is a small language for vector code, and LLVM, which compiles it. It knows nothing of operators."""
