"""Predict hourly readings at a site that has never had a monitor."""

from zsr_dask.data.artificial import artificial_problem
from zsr_dask.data.features import Calendar, Wind
from zsr_dask.data.lags import Lags
from zsr_dask.data.network import NetworkReadings
from zsr_dask.data.problem import Problem
from zsr_dask.data.synthetic import synthetic_network
from zsr_dask.io.export import write_predictions
from zsr_dask.io.grid import sample_grid
from zsr_dask.io.ingest import ingest
from zsr_dask.io.store import describe_store, open_store, prune_store, verify_store, write_store
from zsr_dask.kernels.gram import gram
from zsr_dask.models.baseline import Baseline
from zsr_dask.models.conditional import ConditionalDSIL
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.estimator import load_model
from zsr_dask.models.idw import IDW
from zsr_dask.models.mplc import MPLC
from zsr_dask.models.paper import paper_models
from zsr_dask.models.similarity import SimilarityRegressor
from zsr_dask.models.wrapper import SklearnRegressor
from zsr_dask.report.exceedances import plot_reliability
from zsr_dask.report.model_plots import plot_baselines, plot_importance, plot_tuning
from zsr_dask.report.new_sites import plot_diagnosis
from zsr_dask.report.reading_plots import plot_profile, plot_scatter, plot_series
from zsr_dask.report.station_plots import plot_coverage, plot_error_map, plot_station_means
from zsr_dask.selection.agreement import scores
from zsr_dask.selection.auto import AutoDSIL
from zsr_dask.selection.calibration import calibrate
from zsr_dask.selection.compare import compare
from zsr_dask.selection.comparison import Comparison
from zsr_dask.selection.diagnosis import diagnose
from zsr_dask.selection.folds import LeaveOneTargetOut, PredefinedFolds, ZeroShotKFold
from zsr_dask.selection.reloading import load_result
from zsr_dask.selection.search import search
from zsr_dask.selection.spatial import SpatialKFold
from zsr_dask.selection.validation import cross_validate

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
    "Lags",
    "LeaveOneTargetOut",
    "NetworkReadings",
    "PredefinedFolds",
    "Problem",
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
    "plot_tuning",
    "prune_store",
    "sample_grid",
    "scores",
    "search",
    "synthetic_network",
    "verify_store",
    "write_predictions",
    "write_store",
]
