import zsr_dask as zsr


def test_is_seeded_and_says_that_it_is_synthetic():
    data = zsr.synthetic_network(3, 10, seed=1)
    assert data.identical(zsr.synthetic_network(3, 10, seed=1))
    assert not data.equals(zsr.synthetic_network(3, 10, seed=2))
    assert "Synthetic" in data.attrs["title"]


def test_has_daily_and_yearly_cycles_and_gaps():
    no2 = zsr.synthetic_network().NO2
    by_hour, by_month = (no2.groupby(f"time.{unit}").mean(...) for unit in ("hour", "month"))
    assert by_hour[7] > 1.3 * by_hour[13]
    assert by_month[0] > 1.3 * by_month[6]
    assert 0.01 < no2.isnull().mean() < 0.1
