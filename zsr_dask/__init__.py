"""Predict hourly readings at a site that has never had a monitor."""

from zsr_dask.analysis.diagnosis import Diagnosis, diagnose
from zsr_dask.analysis.quality import QualityIndicator, quality_indicator
from zsr_dask.analysis.scores import scores
from zsr_dask.data.features import Calendar, Lags, Wind
from zsr_dask.data.network import NetworkReadings
from zsr_dask.data.problem import Problem
from zsr_dask.data.synthetic import artificial_problem, synthetic_network
from zsr_dask.evaluation.compare import compare
from zsr_dask.evaluation.comparison import Comparison
from zsr_dask.evaluation.results import (
    CrossValidationByOutput,
    CrossValidationResult,
    SearchByOutput,
    SearchResult,
    load_result,
)
from zsr_dask.evaluation.validation import cross_validate, search
from zsr_dask.io.export import write_predictions
from zsr_dask.io.grid import sample_grid
from zsr_dask.io.ingest import ingest
from zsr_dask.io.store import describe_store, open_store, prune_store, verify_store, write_store
from zsr_dask.kernels.gram import gram
from zsr_dask.models.auto import AutoDSIL
from zsr_dask.models.baseline import Baseline
from zsr_dask.models.conditional import ConditionalDSIL
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.idw import IDW
from zsr_dask.models.paper import paper_models
from zsr_dask.models.per_target import MPLC, SimilarityRegressor
from zsr_dask.models.saving import load_model
from zsr_dask.models.wrapper import SklearnRegressor
from zsr_dask.report.model_plots import plot_baselines, plot_importance, plot_tuning
from zsr_dask.report.reading_plots import plot_profile, plot_reliability, plot_scatter, plot_series
from zsr_dask.report.station_plots import (
    plot_coverage,
    plot_diagnosis,
    plot_error_map,
    plot_station_means,
    plot_target,
)
from zsr_dask.solvers.blocks import Pass
from zsr_dask.training.calibration import calibrate
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.folds import LeaveOneTargetOut, PredefinedFolds, SpatialKFold, ZeroShotKFold
from zsr_dask.training.predictor import Predictor

__version__ = "0.1.0"

__all__ = [
    "DSIL",
    "IDW",
    "MPLC",
    "AutoDSIL",
    "Baseline",
    "Calendar",
    "Comparison",
    "ConditionalDSIL",
    "CrossValidationByOutput",
    "CrossValidationResult",
    "Diagnosis",
    "Estimator",
    "Lags",
    "LeaveOneTargetOut",
    "NetworkReadings",
    "Pass",
    "PredefinedFolds",
    "Predictor",
    "Problem",
    "QualityIndicator",
    "SearchByOutput",
    "SearchResult",
    "SimilarityRegressor",
    "SklearnRegressor",
    "SpatialKFold",
    "Wind",
    "ZeroShotKFold",
    "artificial_problem",
    "calibrate",
    "compare",
    "cross_validate",
    "describe_store",
    "diagnose",
    "gram",
    "ingest",
    "load_model",
    "load_result",
    "open_store",
    "paper_models",
    "plot_baselines",
    "plot_coverage",
    "plot_diagnosis",
    "plot_error_map",
    "plot_importance",
    "plot_profile",
    "plot_reliability",
    "plot_scatter",
    "plot_series",
    "plot_station_means",
    "plot_target",
    "plot_tuning",
    "prune_store",
    "quality_indicator",
    "sample_grid",
    "scores",
    "search",
    "synthetic_network",
    "verify_store",
    "write_predictions",
    "write_store",
]
