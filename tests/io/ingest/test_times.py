import numpy as np
import pandas as pd
import pytest

from zsr_dask.io.ingest import files, ingest, staging
from zsr_dask.io.ingest.summary import IngestWarning

# Each of the many cases writes a store.
pytestmark = [
    pytest.mark.system,
    pytest.mark.filterwarnings("error::zsr_dask.io.ingest.summary.IngestWarning"),
]


def table(stamps, header="time", values=None):
    values = range(len(stamps)) if values is None else values
    rows = (f"a;{stamp};{value}\n" for stamp, value in zip(stamps, values, strict=True))
    return f"station;{header};NO2\n" + "".join(rows)


def times(data):
    return [str(stamp)[:16] for stamp in data.NO2[0].dropna("time").get_index("time")]


@pytest.mark.parametrize(
    "stamp",
    [
        *["2021-03-13T18:00:00", "2021-03-13T18:00:00.000Z", "2021-03-13 19:00:00 +01:00"],
        *["2021-03-13T23:30+0530", "2021-03-13 13:00-05", "2021/3/13 18:00 UTC", "2021-03-13 18"],
        *["13/03/2021 18.00.00", "3/13/2021 6:00 PM", "13.03.21 18:00", "18:00 13-03-2021"],
        *["13 Mar 2021 18:00", "March 13, 2021 6:00 pm", "13-MAR-21 18:00", "13MAR2021:18:00:00"],
        *["Sat, 13 Mar 2021 18:00:00 GMT", "2021年3月13日 18:00", "2021-03-13 18:00 - 19:00"],
        *[
            "3/13/2021 6:00:00 p. m.",
            "2021031318",
            "202103131800",
            "20210313T1800",
            "1615658400",
            "44268.75",
        ],
    ],
)
def test_one_moment_in_many_spellings(read, stamp):
    assert times(read(table([stamp]))) == ["2021-03-13 18:00"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("date;hour", "2021-03-12;24:00"),
        ("date;hour", "2021-03-12 00:00:00;24"),
        ("date;hour", "20210312;2400"),
        ("date;hour", "13/03/2021;12:00 AM"),
        ("date;hour", "2021-03-13;00:00-01:00"),
        ("date;hour;minute", "2021-03-13;0;0"),
        ("DIA;MES;ANO", "13;3;2021"),
        ("Y;M;D;H", "2021;03;12;24"),
        ("day;month;year;hour;minute", "13;Mar;2021;0;0"),
    ],
)
def test_date_and_time_in_several_columns(read, header, cells):
    assert times(read(table([cells], header), time=header.split(";"))) == ["2021-03-13 00:00"]


def test_an_offset_that_looks_like_a_period_and_a_month_alone(read):
    assert times(read(table(["2021-01-01T04:00-05:00"]))) == ["2021-01-01 09:00"]
    assert times(read(table(["2021-01", "2021-02"]))) == ["2021-01-01 00:00", "2021-02-01 00:00"]


def test_the_whole_file_settles_day_and_month(read, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 5)
    assert times(read(table(["01/02/2021", "13/02/2021"])))[0] == "2021-02-01 00:00"
    assert times(read(table(["01/02/2021", "01/13/2021"])))[0] == "2021-01-02 00:00"
    open_question = table(["01/01/2021", "01/02/2021"])
    with pytest.raises(ValueError, match=r"line 3, column 'time': '01/02/2021'.*dayfirst=True"):
        read(open_question)
    assert times(read(open_question, dayfirst=True))[1] == "2021-02-01 00:00"
    assert times(read(open_question, dayfirst=False))[1] == "2021-01-02 00:00"


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        (["13/01/2021", "14/01/2021", "01/15/2021"], "line 4.*'01/15/2021'.*day first"),
        (["21-03-13", "21-03-14"], "dayfirst"),
        (["2013-01-01", "2103-01-02"], "line 3, column 'time'.*mistyped"),
        (["2013-01-01", "0213-01-02"], "line 3, column 'time'.*mistyped"),
        (["2013-01-01", "2031-01-02", "2013-01-03"], "line 3: 2031-01-02.*mistyped"),
        ([f"2021-01-01 {t}" for t in ["00:00", "01:00", "02:07", "03:00"]], "line 4.*step='1h'"),
        (["2021-01-01 00:00 CET"], "line 2.*cannot read"),
        (["01:00", "02:00"], "list them all in time="),
    ],
)
def test_doubtful_times_are_refused(read, stamps, message):
    with pytest.raises(ValueError, match=message):
        read(table(stamps))


def test_too_many_steps_are_refused(read):
    stamps = ["2010-01-01 00:00:00", "2010-01-01 00:00:01", "2019-01-01 00:00:00"]
    with pytest.raises(ValueError, match="a store holds 4,194,304"):
        read(table(stamps))


@pytest.mark.parametrize("day", ["2021-03-27 22:00", "2021-10-30 22:00"])
@pytest.mark.parametrize("step", ["1h", "15min"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("ending", [False, True])
def test_local_time_across_a_clock_change(read, day, step, order, ending):
    utc = pd.date_range(day, periods=20, freq=step)
    marked = utc + pd.Timedelta(step) * int(ending)
    local = marked.tz_localize("UTC").tz_convert("Europe/Madrid").strftime("%Y-%m-%d %H:%M")
    text = table(local[::order], values=range(20)[::order])
    data = read(text, timezone="Europe/Madrid", hour_ending=ending)
    np.testing.assert_array_equal(data.time, utc)
    assert data.NO2[0].values.tolist() == list(range(20))


@pytest.mark.parametrize(
    ("day", "hours", "start"),
    [("2021-03-14", [1, 2, 4, 5], "06:00"), ("2021-11-07", [1, 2, 2, 3], "05:00")],
)
def test_hours_numbered_by_their_end(read, day, hours, start):
    text = table([f"{day};{hour}" for hour in hours], "date;HE")
    data = read(text, time=["date", "HE"], timezone="America/Chicago", hour_ending=True)
    assert times(data)[0] == f"{day} {start}"
    assert data.NO2[0].values.tolist() == [0, 1, 2, 3]


def test_too_few_stamps_to_show_their_step_end_that_of_their_series(file, store, load):
    def rows(station, *stamps):
        lines = (f"{station},2021-01-01 {stamp},{stamp.replace(':', '')}\n" for stamp in stamps)
        return file("station,time,NO2\n" + "".join(lines))

    def starts(station):
        return (
            load(store).NO2.sel(target=station).to_series().dropna().rename(lambda t: f"{t:%H:%M}")
        )

    options = {"hour_ending": True, "timezone": "UTC", "append": True}
    quarters = rows("a", "01:15", "01:30", "01:45", "02:00")
    ingest([quarters, rows("A", "02:30", "03:00"), rows("b", "03:00")], store, **options)
    ingest([quarters, rows("hourly", "03:00", "04:00")], store, **options)
    ingest([rows("a", "05:00"), rows("hourly", "05:00")], store, **options)
    assert starts("a")[-3:].to_dict() == {"02:15": 230, "02:45": 300, "04:45": 500}
    assert starts("b").to_dict() == {"02:45": 300}
    assert starts("hourly").to_dict() == {"02:00": 300, "03:00": 400, "04:00": 500}


def test_a_repeated_hour_cut_by_a_block_or_given_once(read, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 5)
    monkeypatch.setattr(staging, "BATCH_BYTES", 1)
    stamps = [f"2021-10-31 0{hour}:00" for hour in (1, 2, 2, 3)]
    assert read(table(stamps), timezone="Europe/Madrid").NO2[0].values.tolist() == [0, 1, 2, 3]
    with pytest.warns(IngestWarning, match="line 3.*came twice"):
        data = read(table(stamps[:2] + stamps[3:]), timezone="Europe/Madrid")
    np.testing.assert_array_equal(data.NO2[0], [0, 1, np.nan, 2])


def test_a_clock_may_be_an_offset_in_the_one_safe_spelling(read):
    text = table(["2021-07-01 12:00"])
    assert times(read(text, clock="+05:30")) == ["2021-07-01 06:30"]
    with pytest.raises(ValueError, match="no time zone"):
        read(text, clock="+0530")


def test_standard_time_all_year_needs_its_clock(read):
    text = table(["2021-03-28 02:00"])
    with pytest.raises(ValueError, match=r"line 2: there was no 2021-03-28T02:00.*clock="):
        read(text, timezone="Europe/Madrid")
    data = read(text, timezone="Europe/Madrid", clock="Etc/GMT-1")
    assert (times(data), data.timezone) == (["2021-03-28 01:00"], "Europe/Madrid")


def test_a_column_that_says_utc_is_believed(read):
    text = table(["2021-07-01 12:00"], "time_utc")
    assert times(read(text, time="time_utc", timezone="Asia/Tokyo")) == ["2021-07-01 12:00"]


def test_daily_data_keeps_local_days(read):
    data = read(table(["2021-03-26", "2021-03-29"]), timezone="Europe/Madrid")
    local = data.get_index("time").tz_localize("UTC").tz_convert("Europe/Madrid")
    assert local.strftime("%d %H").tolist() == ["26 00", "27 00", "28 00", "29 00"]


def test_an_append_uses_the_stores_zone_and_keeps_its_step(file, store, load):
    hours = pd.date_range("2021-01-01", periods=30, freq="h")
    ingest(file(table(hours)), store, timezone="Asia/Kolkata")
    quarters = file(table(pd.date_range("2021-01-03", periods=4, freq="15min")))
    with pytest.raises(ValueError, match="step='1h'"):
        ingest(quarters, store, append=True)
    ingest(quarters, store, append=True, step="1h")
    assert (times(load(store))[-1], load(store).NO2[0, -1]) == ("2021-01-02 18:30", 1.5)


@pytest.mark.parametrize("ending", [False, True])
def test_quarter_hours_are_averaged_where_enough_are_there(read, ending):
    stamps = pd.date_range("2021-01-01", periods=12, freq="15min") + pd.Timedelta(
        minutes=15 * ending
    )
    text = table(stamps, values=[1, 2, 3, 6, 4, "", 5, 9, 7, "", "", 8])
    np.testing.assert_array_equal(read(text, step="1h", hour_ending=ending).NO2[0], [3, 6, np.nan])
    assert read.summary.readings_dropped == {"too little coverage": 2}
    assert read(text, step="1h", hour_ending=ending, min_coverage=0.5).NO2[0, 2] == 7.5


def test_an_hour_may_span_files_and_files_may_differ_in_step(read):
    quarters = pd.date_range("2021-01-01 03:00", periods=8, freq="15min")
    hourly = table(pd.date_range("2021-01-01", periods=3, freq="h"))
    data = read(hourly, table(quarters[:6]), table(quarters[6:]), step="1h")
    assert data.NO2[0].values.tolist() == [0, 1, 2, 1.5, 2.5]


def test_a_short_local_day_is_fully_covered(read):
    hours = pd.date_range("2021-03-28", periods=23, freq="h", tz="Europe/Madrid")
    data = read(table(hours), timezone="Europe/Madrid", step="1D", min_coverage=1)
    assert (times(data), data.NO2.item()) == (["2021-03-27 23:00"], 11)


def test_wind_is_averaged_as_a_vector(read):
    stamps = pd.date_range("2021-01-01", periods=8, freq="15min")
    winds = ["1;350", "1;10", "1;350", "1;10", "6;N", "8;E", "0;calm", "0;calm"]
    text = table([f"{s};{wind}" for s, wind in zip(stamps, winds, strict=True)], "time;ws;wd")
    assert read(text, step="1h").wd[0, 0] == 0
    data = read(text, step="1h", wind=["ws", "wd"])
    np.testing.assert_allclose(data.ws[0], [np.cos(np.radians(10)), 2.5])
    np.testing.assert_allclose(data.wd[0], [0, np.degrees(np.arctan2(8, 6))])


def test_a_store_whose_clock_alone_was_named_is_in_utc(file, store, load):
    ingest(file(table(["2021-01-01 01:00"])), store)
    ingest([], store, clock="Etc/GMT-1", append=True)
    assert times(load(store)) == ["2021-01-01 00:00"]
    with pytest.raises(ValueError, match="in no known zone"):
        ingest(file(table(["2021-01-01 02:00"])), store, append=True)
