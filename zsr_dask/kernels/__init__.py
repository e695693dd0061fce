"""Kernels on arrays, and the blockwise Gram matrix."""
