"""Kernel mean embeddings: compare, weight and condition on distributions."""

# These tell Problem what its `features` and `side` and `weights` make of four of the estimators.
from zsr_dask.embeddings import aiming, climates, invariants, side_selection  # noqa: F401
from zsr_dask.embeddings.bahsic import BAHSIC
from zsr_dask.embeddings.cluhsic import CLUHSIC
from zsr_dask.embeddings.conditional import ConditionalEmbedding
from zsr_dask.embeddings.core import Embedding, JointEmbedding
from zsr_dask.embeddings.density import DensityEstimate
from zsr_dask.embeddings.dependence import hsic
from zsr_dask.embeddings.dica import DICA
from zsr_dask.embeddings.embedders import JointEmbedder, MeanEmbedder
from zsr_dask.embeddings.filtering import KernelFilter
from zsr_dask.embeddings.gaussians import Gaussians
from zsr_dask.embeddings.independence import dhsic_test, hsic_test
from zsr_dask.embeddings.learning import DistributionRegressor, SupportMeasureMachine
from zsr_dask.embeddings.location_scale import LocationScaleShift
from zsr_dask.embeddings.matching import KMM, TargetShift
from zsr_dask.embeddings.mmd import distributional_variance, mmd_matrix, mmd_squared
from zsr_dask.embeddings.muhsic import MUHSIC
from zsr_dask.embeddings.propagation import BeliefPropagation
from zsr_dask.embeddings.rules import bayes_rule, chain_rule, sum_rule
from zsr_dask.embeddings.two_sample import mmd_test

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
