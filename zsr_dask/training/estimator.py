"""The base class of every model: what users call on it."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Self, Unpack, overload

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from zsr_dask._archive import PathLike, archived, write_archive
from zsr_dask._checks import (
    check_count,
    check_level,
    check_numbers,
    columns_by_name,
    listing,
)
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.loading import plain_blocks
from zsr_dask.data.periods import Thresholds, limits_of
from zsr_dask.data.problem import Fold, Problem, SiteInput, as_dataset, column_names
from zsr_dask.data.rows import PlainRows, RowSource
from zsr_dask.data.sites import Sites
from zsr_dask.training.fitted import (
    FittedModel,
    SiteData,
)
from zsr_dask.training.fitting import fit_each, warn_unconverged
from zsr_dask.training.options import Trainable, fitted_model, posed, read_rows, sample_weights
from zsr_dask.training.outputs import intervals_together, together
from zsr_dask.training.predictor import Rows
from zsr_dask.training.supplying import check_weather, readings_in, with_layers, with_weather
from zsr_dask.training.tiles import TILE, MapOptions, Tiles

# The estimators that a model file may name.
ESTIMATORS: dict[str, type["Estimator"]] = {}
_LONG_PERIODS = ("month", "year")


class Estimator(RegressorMixin, Trainable):
    """The base class of every model. A subclass lists its parameters and writes `solve`.

    That gives it folds, search, a cluster, several outputs, intervals and exceedance chances after
    `calibrate`, and the options below. It is a scikit-learn regressor too.

    Unless it has `standardize=False` or is given plain rows, a model also leaves impossible values
    out of training, follows a feature only a little beyond training's range, refuses one that is
    plainly in other units, and predicts no negative value for an output that has none.

    Parameters
    ----------
    kernel_x : {"linear", "rbf", "laplacian", "matern", "poly", "delta"}
        The kernel on the features. Any but "linear" lets the response be curved.
    bandwidth_x : float or None
        Its width, in standard deviations. None is the median distance between training rows.
    relevance : float
        Stretches each feature by this power of its influence in a quick first fit, so that the
        kernel looks closely at what matters. 0 treats all alike; try 0.5 to 1.
    n_components : int
        The number of training rows that approximate the kernel. More is more accurate and slower.
    weights : None, "targets" or `KMM`
        "targets" counts each station equally, however many rows it has. `KMM` favours the rows
        whose features are like those of a fold's test set, or else of the problem's `new_sites`.
    output_transform : {None, "log", "sqrt"}
        Fit this function of the output. Predictions are in the output's units, without its bias.
    floor : float or None
        The least prediction. None is 0 for an output that is never negative, and -inf is no floor.
    max_rows : int or None
        Fit to a subsample of about this many rows, weighted to stand for all.
    kriged_offset : bool
        If the problem has `NetworkReadings`, fit a correction to their kriged value.

    Examples
    --------
    One ridge regression for all stations, to which each site adds the level of the station that is
    most like it:

    >>> import zsr_dask as zsr
    >>> from dataclasses import dataclass
    >>> @dataclass
    ... class NearestLevel(zsr.Predictor):
    ...     slopes: np.ndarray
    ...     levels: np.ndarray
    ...     side: np.ndarray
    ...     scale: np.ndarray
    ...
    ...     def mean(self, rows):
    ...         apart = (rows.sites.side[:, None] - self.side) / self.scale
    ...         nearest = (apart**2).sum(axis=2).argmin(axis=1)
    ...         return rows.x @ self.slopes + self.levels[nearest][rows.targets]
    >>> class NearestStation(zsr.Estimator):
    ...     penalty: float = 1.0
    ...
    ...     def solve(self, train):
    ...         scatter, means = train.moments.scatter.sum(axis=0), train.moments.mean
    ...         ridge = np.diag(self.penalty * train.x_scaling().scale ** 2)
    ...         slopes = np.linalg.solve(scatter[:-1, :-1] + ridge, scatter[:-1, -1])
    ...         levels = means[:, -1] - means[:, :-1] @ slopes
    ...         return NearestLevel(slopes, levels, train.side, train.side_scaling().scale)
    >>> data = zsr.synthetic_network(n_targets=9, days=42)
    >>> problem = zsr.Problem(data, "NO2", ["wind_speed", zsr.Calendar()], ["traffic"])
    >>> model = NearestStation(kernel_x="rbf", n_components=30, output_transform="sqrt")
    >>> best = zsr.search(model, problem, {"penalty": [1, 1e6]}, progress=False).best_model
    >>> zsr.calibrate(best, problem).exceedance(data, 40).dims
    ('target', 'time')
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("zsr_dask.models."):
            ESTIMATORS[cls.__name__] = archived(f"model {cls.__name__}")(cls)

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        client: Client | None = None,
        *,
        progress: bool = True,
    ) -> Self:
        """Train on a `Problem`, or on scikit-learn's plain rows, and return the model itself.

        Parameters
        ----------
        X : a `Problem`, or plain rows whose last `n_side` columns are side information. Rows that
            agree in those columns belong to one target.
        y, sample_weight : each plain row's output and weight. A `Problem` takes neither.
        client : the cluster; by default the current client, or else this process
        progress : whether to show progress bars
        """
        self._check_params()
        if isinstance(X, xr.Dataset):
            raise TypeError(
                "Say what to predict: fit(Problem(data, y=..., features=..., side=...))."
            )
        if not isinstance(X, Problem):
            if client is not None:
                raise ValueError("Plain rows train in this process. A cluster takes a Problem.")
            return self._fit_rows(X, y, sample_weight)
        if isinstance(y, Client):
            y, client = None, y
        if y is not None or sample_weight is not None:
            raise ValueError("A Problem holds its own outputs: call fit(problem).")
        problem = posed(X, [self])
        with open_executor(client) as executor:
            states = self._fit_all(read_rows(problem, [], [self], executor, progress=progress))
        if problem._several:
            return self._adopt_all([clone(self)._adopt(state) for state in states])
        return self._adopt(states[0])

    def _fit_all(self, rows: RowSource) -> list[FittedModel]:
        """A fit to all the rows of each output."""
        fold = Fold.everything(rows.problem)
        sets = rows.split([(y, fold) for y in rows.problem._outputs], sample_weights([self]))
        fits = fit_each(rows, [(train, self) for train, _ in sets])
        warn_unconverged([fit.converged for fit in fits])
        return [fitted_model(fit, train, fold) for fit, (train, _) in zip(fits, sets, strict=True)]

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        n_side = check_count("n_side", self.n_side or 0, least=0)
        if (n_features := X.shape[1] - n_side) < 0:
            raise ValueError(f"n_side is {n_side}, but X has only {X.shape[1]} columns.")
        weight, offered = None, len(y)
        if sample_weight is not None:
            weight = _check_weights(sample_weight, len(y))
            X, y, weight = X[weight > 0], y[weight > 0], weight[weight > 0]
        side, targets = np.unique(X[:, n_features:], axis=0, return_inverse=True)
        default = column_names("x", n_features) + column_names("s", n_side)
        names = [str(name) for name in getattr(self, "feature_names_in_", default)]
        blocks = plain_blocks(X[:, :n_features], y, targets.ravel(), weight)
        (state,) = self._fit_all(PlainRows(names, side, blocks))
        self.__dict__.pop("outputs_", None)
        self._trained = replace(state, dropped_rows=offered - len(y))
        return self

    def _adopt(self, trained: FittedModel) -> Self:
        """Become a fitted model, given the outcome of its training."""
        self._forget()
        self._trained = trained
        self.n_features_in_ = len(trained.inputs.feature_names) + trained.side.shape[1]
        return self

    def _adopt_all(self, models: Sequence["Estimator"]) -> Self:
        """Become a model of several outputs, given one of each."""
        self._forget()
        self.outputs_ = {str(model._state.inputs.y): model for model in models}
        return self

    def _forget(self) -> None:
        for name in "_trained", "outputs_", "n_features_in_", "feature_names_in_":
            self.__dict__.pop(name, None)

    @property
    def _state(self) -> FittedModel:
        if hasattr(self, "outputs_"):
            raise NotFittedError(
                "The model has several outputs. Take one output's model first, as in "
                f"model.outputs_[{next(iter(self.outputs_))!r}]."
            )
        check_is_fitted(self, "_trained")
        return self._trained

    @property
    def _each_output(self) -> list["Estimator"]:
        return list(self.outputs_.values()) if hasattr(self, "outputs_") else [self]

    @property
    def n_rows_(self) -> int:
        """The rows that the model was trained on, over all its outputs."""
        return sum(model._state.rows for model in self._each_output)

    @property
    def n_dropped_rows_(self) -> int:
        """The rows left out for a missing output or feature."""
        return sum(model._state.dropped_rows for model in self._each_output)

    @property
    def side_names_(self) -> list[str]:
        """The side information in use: less what `BAHSIC` dropped, plus any `MeanEmbedder` made."""
        return list(self._state.encoder.categories)

    def _as_trained(self) -> "Estimator":
        """An unfitted model that trains as this one did."""
        return clone(self)

    def _without_station_effect(self) -> "Estimator":
        """The model that `StationEffect` takes for the shared response, if it is given this one."""
        return self

    def _by_output(self, method: str, *args: Any, **options: Any) -> dict[str, Any]:
        return {y: getattr(one, method)(*args, **options) for y, one in self.outputs_.items()}

    def _tiles(
        self,
        X: SiteInput,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> Tiles:
        """The sites that a method is given, with all that they are to be supplied from."""
        state, inputs = self._state, self._state.inputs
        for name in options.keys() - MapOptions.__annotations__.keys():
            raise TypeError(f"The method got an unexpected keyword argument {name!r}.")
        if isinstance(X, Problem):
            known = {*inputs.sources, *inputs.side, *state.encoder.categories}
            if extra := {*X._inputs.sources, *X._inputs.side} - known:
                raise ValueError(f"The model was not trained with {listing(sorted(extra))}.")
        check_weather(weather, inputs)
        data = as_dataset(X)
        if readings is None and weather is not None and inputs.network:
            readings = readings_in(weather, [inputs.y]) or readings_in(data, [inputs.y])
        return Tiles(state, data, readings, weather, options)

    def _at(self, X: SiteInput, few_values: bool, **given: Any) -> SiteData:
        """The model at some sites. A map goes in tiles if it has `few_values` for each cell."""
        tiles = self._tiles(X, **given)
        data, inputs, options = tiles.data, tiles.model.inputs, tiles.options
        if "target" in data.dims and len(tiles):
            large = len(tiles) > TILE or options.get("checkpoint") is not None
            if large if inputs.timeless else few_values and tiles.weather is not None:
                return tiles.site_data()
        if options.get("checkpoint") is not None:
            raise ValueError(
                "Only a map of monthly or annual values or of counts can resume, and it needs the "
                "weather apart from the sites. Leave the checkpoint out."
            )
        data = with_layers(data, inputs, options.get("layers"), options.get("progress", True))
        if tiles.weather is not None:
            data = with_weather(data, tiles.weather, inputs, options.get("accumulated"))
        return tiles.model.at(data, tiles.readings)

    @overload
    def predict(
        self,
        X: xr.Dataset | Problem,
        *,
        period: str | None = None,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> xr.DataArray | xr.Dataset: ...

    @overload
    def predict(self, X: np.ndarray, *, readings: None = None) -> np.ndarray: ...

    @overload
    def predict(
        self,
        X: SiteInput | ArrayLike,
        *,
        period: str | None = None,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> xr.DataArray | xr.Dataset | np.ndarray: ...

    def predict(
        self,
        X: SiteInput | ArrayLike,
        *,
        period: str | None = None,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> xr.DataArray | xr.Dataset | np.ndarray:
        """Predict the output at some sites.

        Parameters
        ----------
        X : the sites, with the raw variables that training had: a Dataset, a `Problem`, or a table
            or file that `read_sites` takes. Or plain rows. Descriptors that came from GIS layers
            need not be there: the model makes them from the same layers.
        period : as for `predict_interval`
        readings : for a model with `NetworkReadings`, the output at the training stations in the
            hours to predict, unless `X` or `weather` holds it
        weather : stations or a grid, from which the sites take the weather that they lack. With
            it, a large map of monthly or annual means needs no hours for each cell.
        **options
            `layers` gives, by name, the path or GeoDataFrame of each layer that has moved.
            `accumulated` is as for `sample_grid`. `checkpoint` names a folder for a map's finished
            tiles, from which it can resume. `progress=False` hides the progress bars.

        Returns
        -------
        A DataArray over (target, time), which is NaN where a feature is missing. It is lazy if `X`
        is, and so are hours and days with `weather`. Its coordinate `applicable` is false at sites
        outside the area of applicability, and `in_range` in hours whose weather lies beyond
        training's. Several outputs give a Dataset, and plain rows an array. A model with no time
        gives one value for each site.
        """
        given = {"readings": readings, "weather": weather, **options}
        if hasattr(self, "outputs_"):
            each = together(self._by_output("predict", X, period=period, **given))
            return each.assign_attrs({"period": period} if period else {})
        state = self._state
        named_sites = isinstance(X, SiteInput) and not isinstance(X, pd.DataFrame)
        if named_sites or state.inputs.timeless or weather is not None:
            return self._at(X, period in _LONG_PERIODS, **given).predict(period)
        if period is not None:
            raise ValueError("Plain rows have no times, so they have no periods.")
        features = state.inputs.feature_names
        named = isinstance(X, pd.DataFrame) and X.columns.inferred_type == "string"
        if named and not hasattr(self, "feature_names_in_"):
            X = columns_by_name(X, features + state.encoder.names)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        side, targets = np.unique(X[:, len(features) :], axis=0, return_inverse=True)
        return state.fit.mean(Rows(X[:, : len(features)], Sites.described(side), targets.ravel()))

    def predict_interval(
        self,
        X: SiteInput,
        level: float = 0.9,
        period: str | None = None,
        *,
        threshold: Thresholds = None,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> xr.Dataset:
        """Predict with an interval, at each time or for each day, month or year.

        Parameters
        ----------
        X, readings, weather, **options : as for `predict`
        level : the share of true values that the intervals should hold, over many new sites
        period : {None, "hour", "day", "max8h", "month", "year"}
            None is each time of the data. "max8h" is a day's greatest 8-hour mean, and the others
            are means. A period is NaN if it lacks the data capture that the law asks for.
        threshold : a limit or a list of them, whose chances come from the same pass. Several
            outputs take them by name, as in {"NO2": 40}.

        Returns
        -------
        A Dataset of `prediction`, `lower` and `upper` over (target, time), where `time` is the UTC
        time at which each period begins. With a threshold it has `probability` too. Several outputs
        give `NO2`, `NO2_lower`, `NO2_above_40` and so on.
        """
        check_level(level)
        given: dict[str, Any] = {"readings": readings, "weather": weather, **options}
        models = {str(model._state.inputs.y): model for model in self._each_output}
        limits = {} if threshold is None else limits_of(list(models), threshold, period or "hour")
        each = {}
        for y, model in models.items():
            thresholds = np.array([one.threshold for one in limits[y]]) if y in limits else None
            if thresholds is not None and isinstance(threshold, Real) and model is self:
                thresholds = thresholds.squeeze()
            at = model._at(X, period in _LONG_PERIODS, **given)
            each[y] = at.intervals(level, period, thresholds)
        return intervals_together(each) if hasattr(self, "outputs_") else each[y]

    def exceedance(
        self,
        X: SiteInput,
        threshold: ArrayLike,
        period: str = "hour",
        *,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> xr.DataArray:
        """The chance that each period's value is above a limit, over (target, time).

        Parameters
        ----------
        X, period, readings, weather, **options : as for `predict_interval`
        threshold : the limit in the output's units, or a list of limits, which adds a dimension
        """
        thresholds = check_numbers(threshold, "threshold", -np.inf, np.inf)
        at = self._at(X, period in _LONG_PERIODS, readings=readings, weather=weather, **options)
        return at.exceedance(thresholds, period)

    def expected_exceedances(
        self,
        X: SiteInput,
        threshold: ArrayLike,
        period: str = "hour",
        *,
        level: float | None = None,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> xr.DataArray | xr.Dataset:
        """How many periods are expected above a limit at each site.

        Parameters
        ----------
        X, threshold, period, readings, weather, **options : as for `exceedance`
        level : if given, the share of true counts that an interval should hold

        Returns
        -------
        A DataArray over `target`, whose coordinate `n` counts the periods that have a prediction.
        With a `level`, a Dataset of that count as `prediction`, with its `lower` and `upper`.
        """
        if level is not None:
            check_level(level)
        thresholds = check_numbers(threshold, "threshold", -np.inf, np.inf)
        at = self._at(X, True, readings=readings, weather=weather, **options)
        counts = at.counts(thresholds, period, level)
        if level is not None:
            return counts
        return counts["prediction"].rename("expected_exceedances").assign_attrs(counts.attrs)

    def quantile(
        self,
        X: SiteInput,
        q: ArrayLike,
        period: str = "hour",
        *,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> xr.DataArray | xr.Dataset:
        """The value that each period stays under with probability `q`, over (target, time).

        Parameters
        ----------
        X, period, readings, weather, **options : as for `predict_interval`
        q : a probability, or a list of them, which adds a dimension
        """
        given: dict[str, Any] = {"readings": readings, "weather": weather, **options}
        if hasattr(self, "outputs_"):
            return together(self._by_output("quantile", X, q, period, **given))
        probabilities = check_numbers(q, "q", 0, 1)
        return self._at(X, period in _LONG_PERIODS, **given).quantile(probabilities, period)

    def applicability(self, sites: SiteInput) -> pd.DataFrame:
        """Whether each site's description is near enough to a training station's to be trusted.

        Parameters
        ----------
        sites : a Dataset or a `Problem` with the sites' side information

        Returns
        -------
        A row for each site: the `nearest` station, the `dissimilarity` from it, the `threshold`
        that the stations set among themselves, and `applicable`. With network readings, a site is
        also outside if it is `remote` from the stations. Several outputs are indexed by output too.
        """
        if hasattr(self, "outputs_"):
            return pd.concat(self._by_output("applicability", sites), names=["output"])
        return self._state.applicability(with_layers(as_dataset(sites), self._state.inputs))

    def save(self, path: PathLike) -> None:
        """Write the model to `path`, a file or URL, as JSON and arrays. `load_model` reads it."""
        write_archive(path, "model", model_content(self))


def model_content(model: Estimator) -> dict[str, Any]:
    """What an archive holds of a fitted model."""
    if ESTIMATORS.get(name := type(model).__name__) is not type(model):
        raise ValueError(f"A {name} cannot be saved: files hold data, never code.")
    content = {"estimator": name, "params": model.get_params(deep=False)}
    if hasattr(model, "outputs_"):
        return content | {"outputs": [model_content(one) for one in model.outputs_.values()]}
    columns = list(getattr(model, "feature_names_in_", []))
    return content | {"trained": model._state, "columns": columns}


def _check_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if np.isscalar(sample_weight):
        sample_weight = np.full(rows, sample_weight)
    weight = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight must have shape {(rows,)}, not {weight.shape}.")
    if weight.min() < 0 or weight.max() == 0:
        raise ValueError("sample_weight must hold no negative number, and must not be all zero.")
    return weight
