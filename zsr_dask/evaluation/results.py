"""What `cross_validate` and `search` return, and reading those from a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from sklearn.base import clone

from zsr_dask._archive import PathLike, read_archive, write_archive, write_whole
from zsr_dask._checks import check_level, unknown_name, warn
from zsr_dask.analysis import exceedance, summaries
from zsr_dask.analysis.assessment import with_tubes
from zsr_dask.analysis.importance import importance
from zsr_dask.analysis.quality import QualityIndicator, run_quality
from zsr_dask.analysis.record import LoadedSetup, plain
from zsr_dask.analysis.run import (
    LEVEL,
    CrossValidationRun,
    Run,
    SearchRun,
    out_of_fold_intervals,
    with_capture,
)
from zsr_dask.analysis.scores import public_scores
from zsr_dask.data.law import find_pollutant
from zsr_dask.data.periods import Limit, Thresholds, check_period, limits_of
from zsr_dask.data.problem import SiteInput, as_dataset
from zsr_dask.evaluation.saving import Table, pack_folds, pack_models, unpack_folds, unpack_models
from zsr_dask.models.wrapper import SklearnRegressor
from zsr_dask.report.page import Options, informative, notes_on
from zsr_dask.training.estimator import ESTIMATORS, Estimator
from zsr_dask.training.outputs import intervals_together, together
from zsr_dask.training.search import describe
from zsr_dask.training.supplying import with_layers

_KIND = "result"
_TERMINAL_WIDTH = 100
# These classes keep a notebook from reading $…$ in a name as mathematics.
_NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"


class Result(ABC):
    """What every result can do: save itself, and write its report."""

    def save(self, path: PathLike, *, client: Client | None = None) -> None:
        """Write the result to a file, as JSON and arrays. `load_result` reads it.

        The data is read once, for the digests by which it is known again. Models of your own
        class are kept as their values. scikit-learn models are left out, and what the report shows
        of them is worked out and kept instead.

        Parameters
        ----------
        path : a file or an s3:// URL
        client : the cluster; by default the current client, or else this process
        """
        write_archive(path, _KIND, self._content(client))

    def report(
        self,
        path: PathLike,
        *,
        level: float = LEVEL,
        coordinates: Sequence[str] | None = None,
        new_sites: SiteInput | None = None,
        threshold: Thresholds = None,
        period: str = "hour",
        units: str | None = None,
        tubes: pd.DataFrame | PathLike | None = None,
        tube_sites: SiteInput | None = None,
        dayfirst: bool | None = None,
        encoding: str = "utf-8",
        client: Client | None = None,
    ) -> None:
        """Write one self-contained HTML page, for the person who decides.

        It opens with the error of the annual mean, the quality objective, and any new sites
        against their limits. The evidence hour by hour follows.

        Parameters
        ----------
        path : a file or an s3:// URL
        level : the share of true values that the intervals should hold
        coordinates : two names of variables over `target`, for the map
            By default lon and lat, longitude and latitude, or easting and northing.
        new_sites : the features and side information of sites to assess
            The model is trained on every station to predict them.
        threshold : a limit in the output's units, or a list of limits
            With several outputs, a dict of those by the output's name. Unless a limit is for the
            year, new sites are also held to the EU's annual limit values.
        period : what is held to the limit: "hour", "day", "max8h", "month" or "year"
        units : those of an output whose data does not state them, such as "ppb"
        tubes : a table of means, as for `model.update`
            The page says what they are worth and how biased, and new sites are predicted with them.
        tube_sites : the tubes' side information, unless their table has it
        dayfirst, encoding : how to read a file of tubes
        client : the cluster; by default the current client, or else this process
        """
        check_level(level)
        limits = limits_of([run._record.output for run in self._runs()], threshold, period)
        if tubes is None and tube_sites is not None:
            raise ValueError("tube_sites describes the sites of some tubes. Give tubes too.")
        reading = {"dayfirst": dayfirst, "encoding": encoding}
        runs = [] if tubes is None else self._runs()
        taught = with_tubes(runs, tubes, tube_sites, level, client, **reading)
        inputs = self._runs()[0]._record.inputs
        sites = None if new_sites is None else with_layers(as_dataset(new_sites), inputs)
        options = Options(level, coordinates, client, sites, limits, units, taught)
        write_whole(path, _report_page(self._runs(), options).encode(errors="replace"))

    def _runs(self) -> Sequence[Run]:
        """The runs of one output each that the result holds."""
        assert isinstance(self, Run)
        return [self]

    @abstractmethod
    def _content(self, client: Client | None) -> dict[str, Any]:
        """What its file holds."""

    @abstractmethod
    def _repr_html_(self) -> str:
        """How a notebook shows it."""


@dataclass(frozen=True, repr=False)
class CrossValidationResult(CrossValidationRun, Result):
    """What `cross_validate` found: how well the model predicts stations that it never saw.

    Attributes
    ----------
    folds : DataFrame with a row per outer fold: its chosen parameters, scores and sizes
    tuning : DataFrame with a row per outer fold and grid point: its mean inner scores, or `error`
    models : list of each outer fold's fitted model; empty if scikit-learn's were saved and loaded

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=4, days=21)
    >>> result = zsr.cross_validate(zsr.MPLC(loss="squared"), zsr.Problem(data, "NO2", ["rain"]))
    >>> result.scores("day").index[-1], list(result.importance().index)
    ('overall', ['rain'])
    >>> list(result.quality_indicator().years)
    ['stations', 'short_term', 'annual']
    """

    def scores(
        self,
        period: str | None = None,
        *,
        min_coverage: float | None = None,
        client: Client | None = None,
    ) -> pd.DataFrame:
        """Score the out-of-fold predictions against the readings.

        Folds test each station in only some weeks. So a year needs its data capture only of that
        share of its times, and its two means are over those times alone.

        Parameters
        ----------
        period, min_coverage, client : as for `zsr.scores`

        Returns
        -------
        The table of `zsr.scores`: a row for each station, and a last one, "overall".
        """
        check_period(period, min_coverage)
        period = None if self._timeless else period
        (table,) = summaries.agreements(self, [period], min_coverage, client)
        return public_scores(table, period, min_coverage)

    def intervals(
        self, level: float = LEVEL, period: str | None = None, *, client: Client | None = None
    ) -> xr.Dataset:
        """Prediction intervals at the held-out stations, to check against their readings.

        A model that has no distribution of its own is calibrated inside each fold's training set,
        and then has intervals for single times only.

        Parameters
        ----------
        level : the share of true values that the intervals should hold
        period : None for each time, or "day", "max8h", "month" or "year"
            As in `scores`, a period's value is that of its times which the folds test.
        client : the cluster; by default the current client, or else this process

        Returns
        -------
        A lazy Dataset of `prediction`, `lower` and `upper` over (target, time), where `time` is
        the UTC time at which each period begins. It is NaN outside the folds' test blocks.
        With one value for each site, it is over `target` alone.
        """
        check_period(period, None)
        bounds = with_capture(self, out_of_fold_intervals(self, level, period, client), period)
        return bounds.isel(time=0, drop=True) if self._timeless else bounds

    def quality_indicator(
        self,
        pollutant: str | None = None,
        *,
        period: str | None = None,
        units: str | None = None,
        client: Client | None = None,
    ) -> QualityIndicator:
        """Judge the out-of-fold predictions by FAIRMODE's modelling quality objective.

        Parameters
        ----------
        pollutant : one that the law lists, in any usual spelling; by default the output's name
        period : what the short-term indicator compares, as for `zsr.quality_indicator`
        units : such as "µg/m³" or "ppb"; by default those that the data states
        client : the cluster; by default the current client, or else this process

        Returns
        -------
        A `QualityIndicator`, as from `zsr.quality_indicator`, of the times that the folds test.
        """
        return run_quality(self, pollutant, units, client, period)

    def importance(self, *, client: Client | None = None) -> pd.DataFrame:
        """Measure what the model relies on, by scrambling each input at the held-out stations.

        Parameters
        ----------
        client : the cluster; by default the current client, or else this process

        Returns
        -------
        A row for each input, the most important first: its `kind` ("feature" or "side"), its
        `importance`, which is the rise of the MSE in per cent, and the `spread` of that over folds.
        """
        return importance(self, client)

    def exceedance_scores(
        self, threshold: float, period: str = "hour", *, client: Client | None = None
    ) -> pd.DataFrame:
        """Score the chances of exceeding a limit at the held-out stations.

        The chances are the model's own if it has a distribution for this period. If not, they come
        from its predictions and its errors at other held-out stations.

        Parameters
        ----------
        threshold : the limit, in the output's units
        period : what is held to it: "hour", "day", "max8h", "month" or "year"
        client : the cluster; by default the current client, or else this process

        Returns
        -------
        A row for each tested station, and a last one, "overall". Of `n` periods, `observed` were
        above the limit and `expected` were foreseen. `skill` is the share by which the `brier`
        score is below `base_brier`, that of always giving training's share of exceedances.
        """
        return exceedance.scores_of(exceedance.tallies(self, Limit(threshold, period), client))

    def _content(self, client: Client | None) -> dict[str, Any]:
        record, models = self._setup.sealed(client), _packed(self.models)
        if self.models and not (models["models"] and type(self.models[0]) in ESTIMATORS.values()):
            # The last chance to learn what a report needs of these models.
            _report_page([self], Options(LEVEL, None, client))
        return {
            "of": "cross_validate",
            "record": record,
            **models,
            "folds": Table.of(self.folds),
            "tuning": Table.of(self.tuning),
            "positions": pack_folds(self._folds, record),
            "summaries": {key: Table.of(own) for key, own in self._summaries.items()},
        }

    def _headline(self) -> str:
        return f"Relative MSE {self.relative_mse:.1f}% (100% is no skill)"

    def __repr__(self) -> str:
        note = notes_on(self._record)
        return "\n".join([self._headline(), *note, terminal_text(self.folds.reset_index(), 60)])

    def _repr_html_(self) -> str:
        tables = {"Outer folds": self.folds, "Tuning": self.tuning}
        return _notebook_html(self._headline(), notes_on(self._record), tables)


@dataclass(frozen=True, repr=False)
class SearchResult(SearchRun, Result):
    """What `search` found: the best parameters, and the model that has them.

    Attributes
    ----------
    best_params : dict of the chosen values
    on_edge : list of the parameters whose best value is at an end of the grid
    tuning : DataFrame with a row per grid point: its mean scores, or the `error` that it raised

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=4, days=21)
    >>> problem = zsr.Problem(data, "NO2", ["wind_speed"])
    >>> found = zsr.search(zsr.MPLC(loss="squared"), problem, {"C": [1e-9, 1]})
    >>> found.best_params, found.best_model.predict(data).shape
    ({'C': 1}, (4, 504))
    """

    def _content(self, client: Client | None) -> dict[str, Any]:
        return {
            "of": "search",
            "record": self._record,
            **_packed([] if self._best_model is None else [self._best_model]),
            "best_params": {name: plain(value) for name, value in self.best_params.items()},
            "on_edge": self.on_edge,
            "tuning": Table.of(self.tuning),
        }

    def _headline(self) -> str:
        return f"Best: {describe(self.best_params)}"

    def __repr__(self) -> str:
        note = notes_on(self._record)
        return "\n".join([self._headline(), *note, terminal_text(self.tuning, 60)])

    def _repr_html_(self) -> str:
        return _notebook_html(self._headline(), notes_on(self._record), {"Tuning": self.tuning})


One = TypeVar("One", CrossValidationResult, SearchResult)


class ByOutput(Result, Mapping[str, One], Generic[One]):
    """Each output's own result, by the output's name."""

    def __init__(self, results: Mapping[str, One]) -> None:
        self._results: dict[str, One] = dict(results)

    def __getitem__(self, output: str) -> One:
        if output not in self._results:
            raise KeyError(str(unknown_name("output", output, self._results)))
        return self._results[output]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def tuning(self) -> pd.DataFrame:
        """Every output's tuning table, one below the other."""
        tables = pd.concat({y: own.tuning for y, own in self.items()}, names=["output"])
        return tables.reset_index("output").reset_index(drop=True)

    def _runs(self) -> Sequence[Run]:
        return list(self.values())

    def _content(self, client: Client | None) -> dict[str, Any]:
        return {"of": "outputs", "results": {y: own._content(client) for y, own in self.items()}}

    def _repr_html_(self) -> str:
        return "".join(
            f'<h4 class="{_NO_MATHEMATICS}">{escape(output)}</h4>{result._repr_html_()}'
            for output, result in self.items()
        )

    def __repr__(self) -> str:
        return "\n\n".join(f"{output}: {result!r}" for output, result in self.items())


class CrossValidationByOutput(ByOutput[CrossValidationResult]):
    """What `cross_validate` found for several outputs: a `CrossValidationResult` by each name.

    Its methods take the arguments of those results, and put their answers together.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=4, days=21)
    >>> problem = zsr.Problem(data, ["NO2", "temperature"], ["rain"])
    >>> result = zsr.cross_validate(zsr.MPLC(loss="squared"), problem)
    >>> list(result), len(result["NO2"].folds), len(result.folds)
    (['NO2', 'temperature'], 3, 6)
    """

    @property
    def relative_mse(self) -> float:
        """The mean of the outputs' relative MSE, in per cent."""
        return float(np.mean([own.relative_mse for own in self.values()]))

    @property
    def folds(self) -> pd.DataFrame:
        """A row for each output and outer fold."""
        tables = {y: own.folds for y, own in self.items()}
        return pd.concat(tables, names=["output"]).reset_index("output")

    @property
    def predictions(self) -> xr.Dataset:
        """The lazy out-of-fold predictions, with a variable for each output."""
        return together({y: own.predictions for y, own in self.items()})

    def scores(
        self,
        period: str | None = None,
        *,
        min_coverage: float | None = None,
        client: Client | None = None,
    ) -> pd.DataFrame:
        """Return every output's scores, by (output, target)."""
        options: Any = {"min_coverage": min_coverage, "client": client}
        tables = {y: own.scores(period, **options) for y, own in self.items()}
        return pd.concat(tables, names=["output"])

    def intervals(
        self, level: float = LEVEL, period: str | None = None, *, client: Client | None = None
    ) -> xr.Dataset:
        """Return a lazy Dataset of the out-of-fold `NO2`, `NO2_lower`, `NO2_upper` and so on."""
        each = {y: own.intervals(level, period, client=client) for y, own in self.items()}
        return intervals_together(each)

    def quality_indicator(
        self, *, units: str | None = None, client: Client | None = None
    ) -> dict[str, QualityIndicator]:
        """Return the indicator of each output that has one. `units` is for any that states none."""
        return {
            y: own.quality_indicator(units=own._record.units or units, client=client)
            for y, own in self.items()
            if find_pollutant(y)
        }

    def exceedance_scores(
        self, threshold: Thresholds, period: str = "hour", *, client: Client | None = None
    ) -> pd.DataFrame:
        """Return the scores by (output, threshold, target), for a dict of thresholds by output."""
        tables = {
            (y, limit.threshold): self[y].exceedance_scores(limit.threshold, period, client=client)
            for y, limits in limits_of(list(self), threshold, period).items()
            for limit in limits
        }
        return pd.concat(tables, names=["output", "threshold"])

    def importance(self, *, client: Client | None = None) -> pd.DataFrame:
        """Return every output's permutation importance, by (output, input)."""
        tables = {output: result.importance(client=client) for output, result in self.items()}
        return pd.concat(tables, names=["output"])


class SearchByOutput(ByOutput[SearchResult]):
    """What `search` found for several outputs: a `SearchResult` by each one's name.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=4, days=21)
    >>> problem = zsr.Problem(data, ["NO2", "temperature"], ["rain"])
    >>> list(zsr.search(zsr.MPLC(loss="squared"), problem).best_model.predict(data))
    ['NO2', 'temperature']
    """

    @property
    def best_params(self) -> dict[str, dict[str, Any]]:
        """Each output's chosen parameters."""
        return {y: own.best_params for y, own in self.items()}

    @property
    def best_model(self) -> Estimator:
        """One model that predicts every output, each with its own parameters."""
        models = [own.best_model for own in self.values()]
        return clone(models[0])._adopt_all(models)


def load_result(
    path: PathLike, data: xr.Dataset | pd.DataFrame | None = None
) -> CrossValidationResult | SearchResult | CrossValidationByOutput | SearchByOutput:
    """Read what `result.save` wrote, in this or any earlier release. No code in the file is run.

    Parameters
    ----------
    path : a file or an s3:// URL
    data : the Dataset that the result was made from; by default the store that it came from
        Tables need no data. It is read only for what needs rows, after a check that their values
        are unchanged. Targets and times that were added since are passed over. A result with one
        value for each site holds its own table.

    Returns
    -------
    A result of the class that was saved.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=4, days=21)
    >>> from tempfile import TemporaryDirectory
    >>> result = zsr.cross_validate(zsr.MPLC(loss="squared"), zsr.Problem(data, "NO2", ["rain"]))
    >>> with TemporaryDirectory() as folder:
    ...     result.save(f"{folder}/no2-result.zsr")
    ...     load_result(f"{folder}/no2-result.zsr", data).predictions.shape
    (4, 504)
    """
    return _restored(read_archive(path, _KIND), data)


def _packed(models: Sequence[Estimator]) -> dict[str, Any]:
    packed = pack_models(models)
    if models and not packed["models"] and not isinstance(models[0], SklearnRegressor):
        warn(
            f"The result is saved without its {type(models[0]).__name__} models, whose predictors "
            "hold more than numbers, text and arrays. It keeps its tables and its report."
        )
    return packed


def _report_page(runs: Sequence[Run], options: Options) -> str:
    # Matplotlib is slow to import, so that waits until something is drawn.
    from zsr_dask.report.sections import report_page

    return report_page(runs, options)


def _restored(content: dict[str, Any], data: xr.Dataset | pd.DataFrame | None) -> Any:
    if content["of"] == "outputs":
        each = {output: _restored(own, data) for output, own in content["results"].items()}
        searched = all(isinstance(own, SearchResult) for own in each.values())
        return SearchByOutput(each) if searched else CrossValidationByOutput(each)
    if content["of"] not in ("search", "cross_validate"):
        raise ValueError(f"The file holds a result of {content['of']}. Upgrade zsr-dask.")
    setup, tuning = LoadedSetup(content["record"], data), content["tuning"].frame()
    models = unpack_models(content)
    if content["of"] == "search":
        return SearchResult(
            best_params=content["best_params"],
            on_edge=list(content["on_edge"]),
            tuning=tuning,
            _best_model=next(iter(models), None),
            _setup=setup,
        )
    return CrossValidationResult(
        folds=content["folds"].frame(),
        tuning=tuning,
        models=models,
        _setup=setup,
        _folds=unpack_folds(content["positions"]),
        _summaries={key: table.frame() for key, table in content["summaries"].items()},
    )


def terminal_text(table: pd.DataFrame, max_rows: int | None = None) -> str:
    """A table as text, with all its scores. Pandas would hide the middle columns to make it fit."""
    sizes = ["train_targets", "train_rows", "dropped_rows"]
    shown = informative(table).drop(columns=sizes, errors="ignore")
    options: Any = {"index": False, "max_rows": max_rows, "float_format": "{:.4g}".format}
    text = shown.to_string(**options)
    if text.find("\n") <= _TERMINAL_WIDTH or "relative_mse" not in shown or len(shown) < 2:
        return text
    # Parameters stand before the scores. Those that never change need no column.
    parameters = shown.loc[:, :"relative_mse"].iloc[:, :-1]
    same = {k: plain(own.iloc[0]) for k, own in parameters.items() if own.map(repr).nunique() == 1}
    note = f"\nIn every row: {describe(same)}" * bool(same)
    return shown.drop(columns=list(same)).to_string(**options) + note


def _notebook_html(headline: str, notes: Sequence[str], tables: Mapping[str, pd.DataFrame]) -> str:
    """The first table is shown, and the others unfold."""
    parts = [
        f"<p><strong>{escape(headline)}</strong></p>",
        *(f"<p>{escape(note)}</p>" for note in notes),
    ]
    for number, (title, table) in enumerate(tables.items()):
        body = table.to_html(max_rows=60, float_format="{:.4g}".format, na_rep="", border=0)
        summary = f"<summary>{escape(title)}</summary>"
        parts.append(f"<details{' open' * (number == 0)}>{summary}{body}</details>")
    return f'<div class="{_NO_MATHEMATICS}">{"".join(parts)}</div>'
