"""Kernel mean embeddings: compare, weight and condition on distributions."""

from zsr_dask.embeddings.conditional import ConditionalEmbedding
from zsr_dask.embeddings.core import Embedding, JointEmbedding
from zsr_dask.embeddings.filtering import KernelFilter
from zsr_dask.embeddings.propagation import BeliefPropagation
from zsr_dask.embeddings.rules import bayes_rule, chain_rule, sum_rule

__all__ = [
    "BeliefPropagation",
    "ConditionalEmbedding",
    "Embedding",
    "JointEmbedding",
    "KernelFilter",
    "bayes_rule",
    "chain_rule",
    "sum_rule",
]
