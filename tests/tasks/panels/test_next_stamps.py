"""A series on any calendar is forecast for that calendar's next stamps."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from panel_samples import KEYS, forecast, sea, units, untrained

from tdtrain.errors import UsageError
from tdtrain.tasks import Grid, Table
from tdtrain.tasks.panels.time.frequencies import offset_named

SEEDED = settings(phases=[Phase.generate], max_examples=3, derandomize=True, deadline=None, database=None)
STARTS = st.dates(pd.Timestamp("2008").date(), pd.Timestamp("2030").date())
ALIASES = [
    *(
        "250ms",
        "90s",
        "15min",
        "h",
        "5h",
        "D",
        "3D",
        "B",
        "bh",
        "W-WED",
        "2W-FRI",
        "4W",
        "SMS",
        "SME",
        "SMS-16",
    ),
    *(
        "MS",
        "ME",
        "BMS",
        "BME",
        "2MS",
        "QS-FEB",
        "QE-NOV",
        "BQE",
        "YS-JUL",
        "YE",
        "BYE",
        "WOM-3FRI",
        "LWOM-TUE",
    ),
]
SLOTS = {
    "six days": ("D", lambda t: t.day_of_week != 6),
    "Sunday to Thursday": ("D", lambda t: ~t.day_of_week.isin([4, 5])),
    "Monday to Thursday": ("D", lambda t: t.day_of_week < 4),
    "twice a week": ("D", lambda t: t.day_of_week.isin([2, 5])),
    "every ten days": ("D", lambda t: t.day.isin([1, 11, 21])),
    "15th and 30th": ("D", lambda t: t.day.isin([15, 30]) | (t.is_month_end & (t.month == 2))),
    "opening hours": ("h", lambda t: (t.hour >= 8) & (t.hour < 19)),
    "three a day": ("h", lambda t: t.hour.isin([7, 14, 21])),
    "short Saturdays": (
        "h",
        lambda t: (t.hour > 8) & (t.hour < np.where(t.day_of_week == 5, 12, 17)) & (t.day_of_week < 6),
    ),
    "school months": ("MS", lambda t: ~t.month.isin([7, 8])),
}


def assert_continues(times, horizon=5, dropped=(), gaps=0, **options):
    known = times[:-horizon].delete(list(dropped))
    task = Table(units(known, shops=["a"]), **KEYS, horizon=horizon, context=4, **options)
    assert task.panel.calendar.length == len(times) - horizon + gaps
    assert forecast(task)["day"].tolist() == list(times[-horizon:])


@pytest.mark.slow
@pytest.mark.parametrize("alias", ALIASES)
@SEEDED
@given(
    start=STARTS,
    extra=st.integers(0, 30),
    dropped=st.sets(st.integers(5, 40), max_size=2),
    named=st.booleans(),
)
def test_pandas_offsets(alias, start, extra, dropped, named):
    times = pd.date_range(start, periods=(200 if alias == "bh" else 70) + extra, freq=offset_named(alias))
    assert_continues(times, dropped=dropped, frequency=alias if named else None)


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOTS)
@SEEDED
@given(start=STARTS, length=st.integers(200, 260), dropped=st.sets(st.integers(5, 150), max_size=3))
def test_a_slot_that_never_occurs_is_no_step(name, start, length, dropped):
    alias, occurs = SLOTS[name]
    times = pd.date_range(start, periods=400 if alias == "MS" else 4500, freq=alias)
    assert_continues(times[occurs(times)][:length], horizon=12, dropped=dropped)


@pytest.mark.slow
@pytest.mark.parametrize("alias", ["6h", "12h", "D", "B", "MS", "BMS", "SMS"])
@pytest.mark.parametrize("stored", ["local", "UTC", "offsets"])
@settings(SEEDED, max_examples=2)
@given(
    zone=st.sampled_from(["Europe/London", "Europe/Paris", "America/Chicago", "Australia/Sydney"]),
    year=st.integers(2010, 2020),
)
def test_local_time_across_daylight_saving(alias, stored, zone, year):
    """The data has changes of the clocks, and so has the horizon."""
    months = "M" in alias
    wall = pd.date_range(f"{year}-01-01", f"{year + (8 if months else 2)}-11-10", freq=alias)
    times = wall.tz_localize(zone)
    times = {"local": times, "UTC": times.tz_convert("UTC"), "offsets": times.map(pd.Timestamp.isoformat)}[
        stored
    ]
    assert_continues(times, horizon=int((wall > wall[-1] - pd.Timedelta(days=50 + 150 * months)).sum()))


@pytest.mark.parametrize("skipped", ["NaT", "shift_forward"])
def test_a_step_on_the_hour_that_the_clocks_skip(skipped):
    wall = pd.date_range("2022-03-01", "2022-04-20", freq="2h")
    times = wall.tz_localize("Europe/Madrid", nonexistent=skipped).dropna()
    assert_continues(times, gaps=skipped == "NaT")


@pytest.mark.parametrize(
    ("alias", "roll"), [("SME", "rollback"), ("SMS", "rollback"), ("SMS", "rollforward")]
)
def test_paydays_that_avoid_weekends(alias, roll):
    assert_continues(
        pd.date_range("2015", periods=250, freq=alias).map(getattr(pd.offsets.BDay(), roll)), horizon=20
    )


@pytest.mark.parametrize(("alias", "moved"), [("W-FRI", -1), ("W-MON", 1)])
def test_the_advice_for_weeks_that_holidays_move_is_right(alias, moved):
    weeks = pd.date_range("2015", periods=100, freq=alias)
    times = weeks + pd.to_timedelta(moved * (np.arange(100) % 17 == 3), "D")
    with pytest.raises(UsageError, match="unevenly") as refusal:
        assert_continues(times)
    assert_continues(times, frequency=re.findall(r"task\.frequency=(\S+)", str(refusal.value))[0])


def test_hours_are_summed_in_the_named_zone():
    table = units(pd.date_range("2021-03-01", periods=1002, freq="h", tz="UTC"), ["a"])
    task = Table(table, **KEYS, frequency="6h", duplicates="sum", timezone="America/New_York")
    wall = table["day"].dt.tz_convert("America/New_York").dt.tz_localize(None)
    np.testing.assert_allclose(
        task.panel.values.ravel(), table["units"].groupby(wall.dt.floor("6h")).sum()[1:-1]
    )


def test_steps_that_ignore_daylight_saving():
    assert_continues(pd.date_range("2021-03-02", periods=200, freq="6h", tz="Europe/Berlin"), dropped=[9, 50])


def test_trading_hours_stored_in_utc():
    times = pd.date_range("2023-01-02", "2023-11-08", freq="bh").tz_localize("America/New_York")
    assert_continues(times.tz_convert("UTC"), horizon=40)


def test_a_zone_that_cannot_be_guessed_is_named():
    times = (
        pd.date_range("2019-01-01", "2019-12-01", freq="6h")
        .tz_localize("Australia/Lord_Howe")
        .tz_convert("UTC")
    )
    with pytest.raises(UsageError, match=r"task\.timezone"):
        assert_continues(times)
    assert_continues(times, timezone="Australia/Lord_Howe")


@pytest.mark.parametrize("order", [1, -1])
def test_local_hours_without_a_zone(order):
    times = pd.date_range("2021-10-20", "2021-11-05", freq="h", tz="Europe/Rome")
    table = units(times.tz_localize(None)[:-1]).iloc[::order]
    with pytest.raises(UsageError, match=r"task\.timezone"):
        Table(table, **KEYS).read()
    task = Table(table, **KEYS, timezone="Europe/Rome")
    zoned = Table(units(times[:-1]), **KEYS).panel
    np.testing.assert_array_equal(task.panel.values, zoned.values)
    assert forecast(task)["day"][0] == pd.Timestamp("2021-11-05")


def test_a_run_meets_its_first_repeated_hour_in_later_input():
    times = pd.date_range("2021-10-20", "2021-11-01", freq="h", tz="Europe/Rome")
    trained, keys, forward = untrained(Table(units(times.tz_localize(None)[:200]), **KEYS))
    keys = keys | {"timezone": "Europe/Rome"}
    found = Table.predict_data(trained, keys, forward, units(times.tz_localize(None)))
    assert found["day"][0] == pd.Timestamp("2021-11-01 01:00")
    with pytest.raises(UsageError, match="says its own zone"):
        Table.predict_data(trained, keys, forward, units(times))


def test_later_input_in_another_zone_gives_the_same_inputs():
    table = units(pd.date_range("2021-05-01", periods=400, freq="h", tz="Asia/Kolkata"))
    task, in_utc = Table(table, **KEYS), table.assign(day=table["day"].dt.tz_convert("UTC"))
    later = Table.for_evaluation(task.description, path=in_utc, **KEYS)
    np.testing.assert_array_equal(next(later.batches("test", 9)).x, next(task.batches("test", 9)).x)


def epiweek(sunday):
    """CDC's rule: week 1 is the one, from Sunday, that holds 4 January."""
    firsts = {
        year: pd.offsets.Week(weekday=6).rollback(pd.Timestamp(year, 1, 4))
        for year in range(sunday.year - 1, sunday.year + 2)
    }
    year = max(year for year, first in firsts.items() if first <= sunday)
    return year, (sunday - firsts[year]).days // 7 + 1


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["{}{:02}", "{}-W{:02}"])
@pytest.mark.parametrize("week_of", [epiweek, lambda day: day.isocalendar()[:2]], ids=["epi", "ISO"])
@SEEDED
@given(start=STARTS)
def test_weeks(spelling, week_of, start):
    sundays = pd.date_range(start, periods=700, freq="W-SUN")
    assert_continues(pd.Index([spelling.format(*week_of(day)) for day in sundays]), horizon=60)


def test_weeks_that_could_be_either_kind():
    weeks = pd.Index(
        ["{}{:02}".format(*epiweek(day)) for day in pd.date_range("2022-01-02", "2026-01-11", freq="W-SUN")]
    )
    assert "202553" in weeks[-5:]
    assert_continues(weeks, time_format="epiweek")
    named = units(weeks[:-2]).rename(columns={"day": "Epi week"})
    assert forecast(Table(named, **KEYS | {"time": "Epi week"}))["Epi week"][0] == weeks[-2]


def test_four_weeks_show_a_day_that_never_occurs():
    days = pd.date_range("2024-01-02", periods=28)
    assert Table(units(days[days.day_of_week != 6]), **KEYS).panel.calendar.length == 24


@pytest.mark.parametrize("calendar", ["360_day", "noleap", "all_leap", "julian"])
@pytest.mark.parametrize("alias", ["6h", "5D", "ME", "QS-DEC", "YS"])
def test_cf_calendars(calendar, alias):
    whole = sea(65, alias, calendar=calendar)
    found = forecast(Grid(whole.isel(time=slice(60)), horizon=5))
    xr.testing.assert_equal(found["time"], whole["time"][60:])


@pytest.mark.parametrize(
    ("units_", "step", "first", "following"),
    [
        ("months since 1990-03", 1, 0, "1993-03-01"),
        ("months since 1960-01-01 00:00", 1, 12.5, "1964-01-16"),
        ("years since 1850-1-1", 1, 0, "1886-01-01"),
        ("years since 1850-1-1", 1 / 12, 0, "1853-01-01"),
    ],
)
def test_months_since(tmp_path, units_, step, first, following):
    counts = (first + step * np.arange(36)).astype(np.float32)
    sea().assign_coords(time=("time", counts, {"units": units_})).to_netcdf(tmp_path / "a.nc")
    assert forecast(Grid(tmp_path / "a.nc"))["time"] == np.datetime64(following)


@pytest.mark.parametrize("origin", ["1900-01-01", "2000-01-01"])
def test_hours_as_days_in_single_precision(tmp_path, origin):
    sea(100, "h").to_netcdf(
        tmp_path / "a.nc", encoding={"time": {"units": f"days since {origin}", "dtype": "f4"}}
    )
    assert forecast(Grid(tmp_path / "a.nc"))["time"] == np.datetime64("2000-01-05T04:00")


@pytest.mark.parametrize(
    "times",
    [
        pd.Index((2001 + np.arange(70) / 12).round(4)),
        pd.Index((2001 + (np.arange(70) + 0.5) / 12).round(4)),
        pd.Index(2001 + np.arange(70) / 4),
        pd.date_range("2001", periods=70, freq="MS").strftime("%Y%m").astype(int),
    ],
)
def test_months_as_numbers(times):
    assert_continues(times)
    assert forecast(Grid(sea(69).assign_coords(time=times[:-1])))["time"] == times[-1]


@pytest.mark.parametrize("alias", ["h", "B", "MS"])
def test_a_spreadsheets_serial_numbers(caplog, alias):
    days = (pd.date_range("2021-01-01", periods=60, freq=alias) - pd.Timestamp("2021-01-01")) / pd.Timedelta(
        "1D"
    )
    table = units((44197 + days).round(6)[:-1])
    with suppress(UsageError):
        Table(table, **KEYS).read()
    assert "task.time_format=excel" in caplog.text
    assert forecast(Table(table, **KEYS, time_format="excel"))["day"][0] == pytest.approx(
        44197 + days[-1], abs=1e-5
    )


def test_times_that_drift_by_rounding():
    exact = pd.date_range("2022-01-01", periods=300, freq="10min")
    drifting = exact - pd.to_timedelta(np.arange(300) * 4, "ms")
    assert forecast(Table(units(drifting), **KEYS))["day"][0] == exact[-1] + pd.Timedelta("10min")
    assert Table(units(np.cumsum(np.full(50, 0.1)) * 10), **KEYS).panel.calendar.length == 50


@SEEDED
@given(seed=st.integers(0, 1000), alias=st.sampled_from(["h", "D", "MS"]), share=st.floats(0.05, 0.4))
def test_random_gaps_are_no_slots(seed, alias, share):
    dropped = np.flatnonzero(np.random.default_rng(seed).random(100) < share) + 1
    assert_continues(pd.date_range("2020-01-01", periods=115, freq=alias), dropped=dropped)


def test_series_on_different_weekdays_are_weekly():
    table = pd.concat(
        units(pd.date_range("2021", periods=40, freq=f"W-{day}"), [day]) for day in ("MON", "THU")
    )
    with pytest.raises(UsageError, match=r"task\.frequency=week"):
        Table(table, **KEYS).read()
    assert Table(table, **KEYS, frequency="week").panel.calendar.length == 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fine", "frequency", "rule"),
    [
        *(("D", alias, alias) for alias in ("MS", "ME", "QE-NOV", "W-WED", "SMS")),
        *(
            ("h", "day", "D"),
            ("B", "month", "MS"),
            ("10min", "hour", "h"),
            ("W", "quarter", "QS"),
            ("MS", "YE-JUN", "YE-JUN"),
        ),
    ],
)
def test_sums_equal_resample_without_the_part_periods(caplog, fine, frequency, rule):
    table = units(
        pd.date_range("2011-02-12 05:20", periods=1409, freq=fine, normalize=fine not in ("h", "10min")),
        ["a"],
    )
    task = Table(table, **KEYS, frequency=frequency, duplicates="sum", context=2)
    sums = table.resample(rule, on="day")["units"].sum()
    np.testing.assert_allclose(task.panel.values.ravel(), sums[1:-1])
    assert "only a part of the period" in caplog.text
    assert forecast(task)["day"][0] == sums.index[-1]


@pytest.mark.parametrize("kept", [1, 0.7], ids=["every day", "most days"])
@pytest.mark.parametrize(("end", "months"), [("2021-12-31", 36), ("2021-12-12", 35)])
def test_whole_periods_stay(end, months, kept):
    days = pd.date_range("2019-01-01", end)
    days = days[(np.random.default_rng(0).random(len(days)) < kept) | days.isin(days[[0, -1]])]
    assert Table(units(days), **KEYS, frequency="month", duplicates="sum").panel.calendar.length == months


def test_a_series_that_ends_in_the_middle_of_a_period(caplog):
    table = units(pd.date_range("2019-01-01", "2020-12-31"))
    table.loc[(table["shop"] == "b") & (table["day"] > "2020-12-04"), "units"] = np.nan
    values = Table(table, **KEYS, frequency="month", duplicates="sum").panel.values[..., 0]
    assert np.argwhere(np.isnan(values)).tolist() == [[23, 1]]
    assert "2020-12 for shop 'b'" in caplog.text


@pytest.mark.parametrize(
    ("trained", "later"),
    [
        ("D", "MS"),
        ("MS", "D"),
        ("MS", "QS"),
        ("MS", "4W"),
        ("W", "MS"),
        ("B", "D"),
        ("h", "15min"),
        ("h", "B"),
        ("SMS", "2W"),
        ("2W", "SMS"),
        ("SMS", "SME"),
    ],
)
def test_another_frequency_is_refused(trained, later):
    first, second = (units(pd.date_range("2020-01-01", periods=60, freq=alias)) for alias in (trained, later))
    with pytest.raises(UsageError, match=r"trained on steps of.*same frequency"):
        forecast(Table(first, **KEYS, context=4), second)


def test_a_few_rows_keep_the_calendar_of_training():
    ends = pd.date_range("2015-01-01", "2023-09-30", freq="BME")
    assert forecast(Table(units(ends), **KEYS, context=3), units(ends[-4:-1]))["day"][0] == pd.Timestamp(
        "2023-09-29"
    )
