import io
import json
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr
from tests.networks import no2_problem
from tests.oracles import flat, network

SAMPLE = Path(__file__).parents[1] / "samples" / "model-1.zsr"


@pytest.mark.parametrize("solver", ["structured", "gram"])
def test_round_trip(small_network, tmp_path, solver):
    problem = no2_problem(small_network.isel(time=slice(None, None, 97)))
    model = zsr.DSIL(C=np.float64(0.1), solver=solver).fit(problem)
    model.save(tmp_path / "new" / "no2.zsr")
    loaded = zsr.load_model(tmp_path / "new" / "no2.zsr")
    xr.testing.assert_identical(loaded.predict(small_network), model.predict(small_network))
    pd.testing.assert_frame_equal(loaded.target_coefficients(), model.target_coefficients())
    assert (loaded.get_params(), loaded.duality_gap_) == (model.get_params(), model.duality_gap_)


def test_round_trip_keeps_column_names(tmp_path):
    x, s, y = flat(*network())
    frame = pd.DataFrame(np.c_[x, s], columns=list("abcde"))
    model = zsr.DSIL(n_side=2).fit(frame, y)
    model.save(tmp_path / "m.zsr")
    loaded = zsr.load_model(tmp_path / "m.zsr")
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(frame[list("edcba")])


def test_format_1_still_loads():
    """The sample was trained on NO2 = 5 + 2·traffic·temperature + 3·u + 4·weekend + 6·urban."""
    site = xr.Dataset(
        {
            "temperature": ("time", [10.0, 10]),
            "speed": ("time", [2.0, 2]),
            "from": ("time", [270, 90]),
        }
        | {"traffic": ("target", [1.5]), "setting": ("target", ["urban"])},
        # The second hour is Saturday in Madrid.
        {"target": ["new"], "time": pd.to_datetime(["2024-01-05 12:00", "2024-01-05 23:00"])},
        {"timezone": "Europe/Madrid"},
    )
    np.testing.assert_allclose(zsr.load_model(SAMPLE).predict(site), [[47, 39]], atol=1e-3)


def rewritten(tmp_path, name, change):
    with ZipFile(SAMPLE) as old, ZipFile(tmp_path / "changed.zsr", "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return tmp_path / "changed.zsr"


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    path = rewritten(tmp_path, "index.json", lambda b: json.dumps(json.loads(b) | {"format": 99}))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        zsr.load_model(path)


def test_loading_builds_no_foreign_class_and_unpickles_nothing(tmp_path):
    foreign = rewritten(tmp_path, "index.json", lambda b: b.replace(b'"Wind"', b'"pathlib.Path"'))
    with pytest.raises(ValueError, match="not a zsr-dask model"):
        zsr.load_model(foreign)
    np.save(pickled := io.BytesIO(), np.array([{}], object), allow_pickle=True)
    with pytest.raises(ValueError, match="allow_pickle=False"):
        zsr.load_model(rewritten(tmp_path, "0.npy", lambda _: pickled.getvalue()))


def test_other_files_are_refused(tmp_path):
    (tmp_path / "cut.zsr").write_bytes(SAMPLE.read_bytes()[:900])
    with pytest.raises(ValueError, match="damaged"):
        zsr.load_model(tmp_path / "cut.zsr")
    with pytest.raises(FileNotFoundError):
        zsr.load_model(tmp_path / "absent.zsr")


def test_a_refused_save_keeps_the_old_file(small_network, tmp_path):
    class Mine(zsr.Calendar):
        pass

    (path := tmp_path / "m.zsr").write_bytes(b"old")
    with pytest.raises(ValueError, match="Mine cannot be saved"):
        zsr.DSIL(loss="squared").fit(zsr.Problem(small_network, "NO2", [Mine()])).save(path)
    assert path.read_bytes() == b"old"
