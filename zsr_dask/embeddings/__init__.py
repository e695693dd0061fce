"""Kernel mean embeddings: compare, weight and condition on distributions."""

# This tells Problem and the models what to make of four of the estimators inside a fold.
from zsr_dask.embeddings import in_folds  # noqa: F401
from zsr_dask.embeddings.bags import JointEmbedder, MeanEmbedder
from zsr_dask.embeddings.conditional import ConditionalEmbedding
from zsr_dask.embeddings.core import Embedding, JointEmbedding, bayes_rule, chain_rule, sum_rule
from zsr_dask.embeddings.dependence import BAHSIC, hsic
from zsr_dask.embeddings.dica import DICA
from zsr_dask.embeddings.filtering import KernelFilter
from zsr_dask.embeddings.gaussians import DensityEstimate, Gaussians
from zsr_dask.embeddings.learning import DistributionRegressor, SupportMeasureMachine
from zsr_dask.embeddings.mmd import distributional_variance, mmd_matrix, mmd_squared
from zsr_dask.embeddings.permutations import dhsic_test, hsic_test, mmd_test
from zsr_dask.embeddings.propagation import BeliefPropagation
from zsr_dask.embeddings.shifts import KMM, LocationScaleShift, TargetShift
from zsr_dask.embeddings.structure import CLUHSIC, MUHSIC

__all__ = [
    "BAHSIC",
    "CLUHSIC",
    "DICA",
    "KMM",
    "MUHSIC",
    "BeliefPropagation",
    "ConditionalEmbedding",
    "DensityEstimate",
    "DistributionRegressor",
    "Embedding",
    "Gaussians",
    "JointEmbedder",
    "JointEmbedding",
    "KernelFilter",
    "LocationScaleShift",
    "MeanEmbedder",
    "SupportMeasureMachine",
    "TargetShift",
    "bayes_rule",
    "chain_rule",
    "dhsic_test",
    "distributional_variance",
    "hsic",
    "hsic_test",
    "mmd_matrix",
    "mmd_squared",
    "mmd_test",
    "sum_rule",
]
