"""Kernel mean embeddings: compare, weight and condition on distributions."""
