import pandas as pd
import pytest

from zsr_dask.evaluation import studies


@pytest.mark.parametrize(("loss", "bound"), [("squared", 1e-9), ("epsilon_insensitive", 1e-4)])
def test_the_dsil_forms_agree_and_the_study_resumes(loss, bound, tmp_path):
    first, again = (
        studies.timing_study(loss, 0, [3, 8], [3, 5], 1, None, str(tmp_path)) for _ in range(2)
    )
    differences = first["difference"][first["method"] != "BL_Q"]
    assert len(differences) == 16
    assert (differences < bound).all()
    pd.testing.assert_frame_equal(first, again)


def test_fits_too_large_for_a_worker_are_left_out(monkeypatch):
    monkeypatch.setattr(studies, "_bytes", lambda a, m, method: 10**15 * (method == "DSIL_phi"))
    with pytest.warns(UserWarning, match="1 of the largest fits"):
        timings = studies.timing_study("squared", 0, [3], [3], 1, None, None)
    assert timings["method"][timings["seconds"].isna()].tolist() == ["DSIL_phi"]
