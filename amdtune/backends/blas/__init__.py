"""Bindings to the BLAS libraries, which the `hipblaslt` and `rocblas` backends turn into candidates."""
