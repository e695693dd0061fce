from dataclasses import replace
from inspect import signature

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression

import zsr_dask as zsr
from tests.networks import no2_problem
from zsr_dask.analysis.baselines import baselines

CV = zsr.ZeroShotKFold(seed=4)


@pytest.fixture(scope="module")
def data(small_network):
    """Astride the 180th meridian, with one station that has no position."""
    data = small_network.isel(target=slice(6))
    lon = [179.8, 179.9, -179.9, -179.8, 179.7, np.nan]
    return data.assign(lon=("target", lon))


@pytest.fixture(scope="module")
def result(data):
    grid = {"C": [1e-5, 1e-3, 1], "side_scale": [0, 1]}
    return zsr.cross_validate(zsr.DSIL(loss="squared"), no2_problem(data), grid, CV)


@pytest.fixture(scope="module")
def rows(data, result):
    """The paired rows, in local time."""
    rows = data[["NO2"]].assign(predicted=result.predictions).reset_coords(drop=True)
    rows = rows.to_dataframe().dropna().reset_index()
    local = rows.time.dt.tz_localize("UTC").dt.tz_convert("Europe/Madrid").dt.tz_localize(None)
    return rows.assign(time=local)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_baselines_are_on_the_same_folds(data, result):
    blind = zsr.SklearnRegressor(LinearRegression(), use_side=False)
    expected = zsr.cross_validate(blind, no2_problem(data), cv=CV).folds.relative_mse
    np.testing.assert_allclose(baselines(result, None)["No site description"], expected, rtol=0.01)
    ax = zsr.plot_baselines(result)
    assert ax.figure.number in pyplot.get_fignums()
    pyplot.close(ax.figure)
    assert {result.relative_mse, 100} < {bar.get_width() for bar in ax.patches}


def test_the_map_has_each_placed_stations_score(result, ax):
    (points,) = zsr.plot_error_map(result, "MB", ax=ax).collections
    np.testing.assert_allclose(np.sort(points.get_array()), np.sort(result.scores().MB[:5]))
    assert np.ptp(points.get_offsets()[:, 0]) == pytest.approx(0.5)


def test_station_means(result, rows, ax):
    drawn = zsr.plot_station_means(result, ax=ax).collections[0].get_offsets()
    expected = rows.groupby("target")[["NO2", "predicted"]].mean()
    np.testing.assert_allclose(sorted(drawn.tolist()), sorted(expected.to_numpy().tolist()))


def test_the_scatter_counts_the_pairs(result, rows, ax):
    (image,) = zsr.plot_scatter(result, ax=ax).images
    low, high = np.round(image.get_extent()[:2], 9)
    counts = image.get_array().filled(0)
    # Readings are rounded, so some lie on a bin's edge and may count on either side of it.
    least, most = (
        np.histogram2d(rows.predicted, rows.NO2, [edges, edges])[0].cumsum(0).cumsum(1)
        for shift in (-1e-8, 1e-8)
        for edges in [np.r_[low - 1e-8, np.linspace(low, high, len(counts) + 1)[1:] + shift]]
    )
    assert (least <= counts.cumsum(0).cumsum(1)).all()
    assert (counts.cumsum(0).cumsum(1) <= most).all()
    assert counts.sum() > 0.99 * len(rows)


@pytest.mark.parametrize(("by", "target"), [("hour", None), ("month", "synthetic-002")])
def test_profiles_are_in_local_time(result, rows, ax, by, target):
    own = rows[rows.target == target] if target else rows
    expected = own.groupby(getattr(own.time.dt, by))[["NO2", "predicted"]].mean()
    drawn = [line.get_ydata() for line in zsr.plot_profile(result, by, target, ax=ax).lines]
    np.testing.assert_allclose(pd.DataFrame(drawn).T.dropna(), expected)


def test_a_series_starts_at_a_local_time(result, rows, ax):
    own = rows[rows.target == "synthetic-001"][30:]
    zsr.plot_series(result, "synthetic-001", own.time.iloc[0], level=None, ax=ax)
    drawn = pd.Series(ax.lines[1].get_ydata(), ax.lines[1].get_xdata()).dropna()
    assert drawn.index.tolist() == own.time[: len(drawn)].tolist()
    np.testing.assert_allclose(drawn, own.predicted[: len(drawn)])
    with pytest.raises(ValueError, match="No fold tests"):
        zsr.plot_series(result, "synthetic-001", "2030", level=None, ax=ax)
    with pytest.raises(ValueError, match="There is no target 'Atlantis'"):
        zsr.plot_series(result, "Atlantis", level=None, ax=ax)


def test_tuning_curves_ring_each_folds_choice(result, ax):
    lines = zsr.plot_tuning(result, "C", ax=ax).lines
    labels = [float(label.get_text()) for label in ax.get_xticklabels()]
    assert [labels[int(ring.get_xdata()[0])] for ring in lines[1::2]] == result.folds.C.tolist()
    best = result.tuning.query("fold == 0").sort_values("mse").groupby("C").relative_mse.first()
    np.testing.assert_allclose(lines[0].get_ydata(), best)
    with pytest.raises(ValueError, match="no tuned parameter 'epsilon'"):
        zsr.plot_tuning(result, "epsilon")


def test_tuning_curves_keep_none_beside_numbers(result, ax):
    tuning = pd.DataFrame({"fold": 0, "floor": [10, None, 2], "mse": [3, 1, 2]})
    zsr.plot_tuning(replace(result, tuning=tuning.assign(relative_mse=tuning.mse)), ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["unset", "2", "10"]
    assert ax.lines[0].get_ydata().tolist() == [1, 2, 3]


def test_coverage_is_each_stations_share_inside_its_intervals(data, result, ax):
    bounds = result.intervals(0.8).compute()
    inside = (bounds.lower <= data.NO2) & (bounds.upper >= data.NO2)
    expected = inside.where((bounds.lower + data.NO2).notnull()).mean("time").to_series()
    zsr.plot_coverage(result, level=0.8, ax=ax)
    names = [label.get_text() for label in ax.get_yticklabels()]
    np.testing.assert_allclose([80 + bar.get_width() for bar in ax.patches], 100 * expected[names])


def test_importance_bars(result, ax):
    zsr.plot_importance(result, ax=ax)
    bars = sorted(ax.patches, key=lambda bar: bar.get_y())
    assert [bar.get_width() for bar in bars] == result.importance().importance.tolist()
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert [label[:8] for label in labels] == [name[:8] for name in result.importance().index]


def test_every_plot_is_declared_to_return_axes():
    plots = [getattr(zsr, name) for name in zsr.__all__ if name.startswith("plot_")]
    plots.remove(zsr.plot_map)  # It has several panels, and so returns their figure.
    assert {signature(plot).return_annotation for plot in plots} == {Axes}
