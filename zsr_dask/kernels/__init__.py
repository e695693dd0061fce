"""Kernels, feature maps, and the blockwise Gram matrix."""
