"""`rank_sites` and `redundancy`, against dense Gaussian processes in plain NumPy."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app
from zsr_dask.stations import siting
from zsr_dask.stations.effect import EffectFit

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")
SHARES = [0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.97, 0.997]


@pytest.fixture(scope="module")
def data():
    return zsr.synthetic_network(n_targets=24, days=21)


def fit(stations, y="NO2", network=True, **options):
    features = ["wind_speed", *[zsr.NetworkReadings()] * network]
    problem = zsr.Problem(stations, y, features, ["traffic"])
    return zsr.DSIL(loss="squared", **options).fit(problem)


@pytest.fixture(scope="module")
def model(data):
    return fit(data.isel(target=slice(10)))


def krige(prior, seen):
    """Weights and the errors' covariance, with the unknown mean solved by least squares."""
    inverse = np.linalg.inv(prior[np.ix_(seen, seen)])
    weights = prior[:, seen] @ inverse
    weights += np.outer(1 - weights.sum(axis=1), inverse.sum(axis=0) / inverse.sum())
    errors = np.eye(len(prior))
    errors[:, seen] -= weights
    return weights, errors @ prior @ errors.T


def hourly_prior(model, sites):
    network = model._state.inputs.network
    at = model._state.inputs.positions(sites), network.side_of(sites)
    prior = network.covariance(at, at)
    np.fill_diagonal(prior, network.kriging.covariance.variance)
    return prior


def each_model(model, sites):
    """For each kernel and ρ: its weights, its covariance at stations and then sites, its scales."""
    effect = model._state.fit.find(EffectFit)
    process, m = effect.process, len(effect.process.points)
    points = np.vstack([process.points, effect.description(model._state.describe(sites))])
    for kernel, mask, own in zip(process.kernels, process.columns, process.weights, strict=True):
        for share, weights in zip(SHARES, own, strict=True):
            noise = np.append(process.noise, np.zeros(len(points) - m))
            prior = share * kernel(points[:, mask], points[:, mask]) + np.diag(1 - share + noise)
            contrasts = np.eye(m)[1:] - np.eye(m)[0]
            seen = contrasts @ process.values
            solved = np.linalg.solve(contrasts @ prior[:m, :m] @ contrasts.T, seen)
            yield weights, prior, (seen * solved).sum(axis=0) / (m - 1)


def effect_posterior(model, sites):
    effect = model._state.fit.find(EffectFit)
    m, total, means = len(effect.process.points), 0, []
    for weights, prior, scale in each_model(model, sites):
        on_stations, errors = krige(prior, np.arange(m))
        total = total + (weights * scale) @ effect.signal * errors[m:, m:]
        means.append((weights, on_stations[m:] @ effect.process.values))
    centre = sum(weights * mean for weights, mean in means)
    return total + np.diag(sum(w * (mean - centre) ** 2 for w, mean in means) @ effect.signal)


def variance_left(parts, chosen):
    return sum(
        np.diag(c - c[:, chosen] @ np.linalg.inv(c[np.ix_(chosen, chosen)]) @ c[chosen])
        for c in parts
    )


@settings(max_examples=5)
@given(st.lists(st.integers(10, 23), min_size=4, unique=True), st.integers(3, 10))
def test_the_picks_are_those_of_a_dense_search(data, model, numbers, running):
    sites, readings = data.isel(target=numbers), data.isel(target=slice(10)).copy(deep=True)
    readings.NO2[running:] = np.nan
    prior = hourly_prior(model, data.isel(target=[*range(running), *numbers]))
    parts = effect_posterior(model, sites), krige(prior, np.arange(running))[1][running:, running:]
    found, chosen = model.rank_sites(sites.drop_dims("time"), 4, readings=readings), []
    total = variance_left(parts, []).sum()
    for label, row in found.iterrows():
        before, others = variance_left(parts, chosen), set(range(len(numbers))) - set(chosen)
        chosen.append(min(others, key=lambda one: variance_left(parts, [*chosen, one]).sum()))
        after = variance_left(parts, chosen)
        assert label == sites.target[chosen[-1]]
        assert row.uncertainty**2 == pytest.approx(before[chosen[-1]])
        assert row.reduction == pytest.approx((before - after).sum() / total)
        assert row.remaining**2 == pytest.approx(after.mean(), abs=1e-8)


def test_the_loss_is_that_of_kriging_each_station_from_the_others(data, model):
    stations, effect = data.isel(target=slice(10)), model._state.fit.find(EffectFit)
    values, models = effect.known.mean, list(each_model(model, stations))
    errors, hourly = np.empty_like(values), np.empty(10)
    for one in range(10):
        others = np.delete(range(10), one)
        for part in slice(1), slice(1, None):
            prior = sum((w * scale)[part].sum() * k[10:, 10:] for w, k, scale in models)
            prior += np.diag([own.diagonal()[part].sum() for own in effect.known.covariance])
            errors[one, part] = (krige(prior, others)[0][one] @ values[others] - values[one])[part]
        hourly[one] = krige(hourly_prior(model, stations), others)[1][one, one]
    gains, found = model._state.inputs.network.kriging.adjustment[:, 1], model.redundancy()
    assert found.loss.is_monotonic_increasing
    np.testing.assert_allclose(found.sort_index().bias, errors[:, 0], atol=1e-5)
    expected = (errors**2).sum(axis=1) + hourly * gains**2
    np.testing.assert_allclose(found.sort_index().loss ** 2, expected, rtol=1e-5)


@pytest.mark.parametrize("network", [True, False])
def test_a_twin_is_missed_least_and_an_odd_station_most(data, network):
    twin = data.isel(target=[0]).assign_coords(target=["twin"])
    twin["NO2"] = twin.NO2 + np.random.default_rng(0).normal(0, 0.3, twin.NO2.shape)
    stations = xr.concat([data.isel(target=slice(10)), twin], "target", data_vars="minimal")
    stations.NO2[4] += 60
    found = fit(stations, network=network).redundancy()
    assert found.stand_in[:2].to_dict() == {"twin": "synthetic-000", "synthetic-000": "twin"}
    assert (found.index[-1], found.bias.iloc[-1]) == ("synthetic-004", pytest.approx(-60, abs=25))


def test_stations_and_copies_are_passed_over_in_any_order(data, model):
    sites = data.drop_dims("time")
    copies = sites.assign_coords(target=[f"the same as {one}" for one in sites.target.values])
    found = model.rank_sites(
        xr.concat([copies, sites.isel(target=slice(None, None, -1))], "target")
    )
    pd.testing.assert_frame_equal(found, model.rank_sites(sites.isel(target=slice(10, None))))
    np.testing.assert_array_equal(found.lon, sites.lon.sel(target=found.index))


def test_a_station_without_readings_is_closed(data, model):
    with pytest.warns(UserWarning, match="lack the training stations"):
        found = model.redundancy(readings=data.isel(target=slice(3, None)))
    assert {*found.index} == {*data.target.values[3:10]} >= {*found.stand_in}
    with pytest.warns(UserWarning, match="lack the training stations"):
        again = model.rank_sites(data.isel(target=[0, 1]), 1, readings=data.drop_isel(target=0))
    assert again.index.tolist() == ["synthetic-000"]


def test_some_candidates_stand_for_many(model, monkeypatch):
    sites = zsr.synthetic_network(n_targets=400, days=1).assign_coords(target=np.arange(400))
    exact = model.rank_sites(sites)
    monkeypatch.setattr(siting, "_ENTRIES", 400 * 100)
    assert model.rank_sites(sites).reduction.sum() > 0.95 * exact.reduction.sum()


def test_several_outputs_survive_saving(data, tmp_path):
    stations = data.assign(NOx=2 * data.NO2).isel(target=slice(6))
    problem = zsr.Problem(stations, ["NO2", "NOx"], ["wind_speed"], ["traffic"])
    model = zsr.AutoDSIL(1, 20).fit(problem)
    model.save(tmp_path / "model.zsr")
    loaded = zsr.load_model(tmp_path / "model.zsr")
    pd.testing.assert_frame_equal(found := loaded.rank_sites(data), model.rank_sites(data))
    pd.testing.assert_frame_equal(loaded.redundancy(), model.redundancy())
    np.testing.assert_allclose(found.remaining["NOx"], 2 * found.remaining["NO2"], rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, data: model.rank_sites(data, 0), "n must"),
        (lambda model, data: model.rank_sites(data, 15), "there are 14 candidates"),
        (lambda model, data: model.rank_sites(data.isel(target=[])), "from 1 to 100,000"),
        (lambda model, data: model.rank_sites(data.traffic.to_dataframe()), "must be a Dataset"),
        (lambda model, data: model.rank_sites(data.drop_vars("traffic")), "traffic"),
        (lambda model, data: model.redundancy(readings=data.where(False)), "no value of 'NO2'"),
        (lambda _, data: fit(data, network=False).redundancy(readings=data), "leave readings out"),
        (lambda _, data: fit(data, side_scale=1).redundancy(), "needs a model with a station"),
        (lambda *_: zsr.AutoDSIL().redundancy(), "not fitted"),
    ],
)
def test_bad_input_is_refused(data, model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model, data)


def test_the_commands_read_a_table_and_write_one(data, model, tmp_path):
    saved, sites, table = (str(tmp_path / name) for name in ("a.zsr", "sites.csv", "out.csv"))
    model.save(saved)
    named = data.drop_dims("time").isel(target=slice(10, None))
    named = named.assign_coords(target=[f"={one}" for one in named.target.values])
    named.to_dataframe().rename_axis("station").to_csv(sites)
    run = CliRunner().invoke(app, ["rank-sites", saved, sites, "-n", "2", "--table", table])
    expected = model.rank_sites(named, 2)
    assert expected.index[1] in run.output
    np.testing.assert_allclose(pd.read_csv(table).reduction, expected.reduction, rtol=1e-4)
    assert not pd.read_csv(table).target.str.startswith("=").any()
    zsr.write_store(data, store := str(tmp_path / "network.zarr"))
    options = ["--readings", store, "--table", table, "--overwrite"]
    run = CliRunner().invoke(app, ["redundancy", saved, *options])
    assert pd.read_csv(table).target.tolist() == model.redundancy().index.tolist()
