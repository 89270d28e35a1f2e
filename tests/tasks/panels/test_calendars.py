"""True order and frequency from times as people write them, and future times written the same way."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.tseries.frequencies import to_offset

from tdtrain.errors import UsageError
from tdtrain.tasks.panels.cells import RawTable
from tdtrain.tasks.panels.time.calendars import Calendar
from tdtrain.tasks.panels.time.frequencies import Frequency
from tdtrain.tasks.panels.time.parsing import TimeHints, read_times
from tdtrain.tasks.panels.time.timestamps import Timestamps


def read(times, columns=("when",), frequency=None, **hints):
    """Each row's step, the frequency, and the next time as a row of the table."""
    table = RawTable("data.csv", pd.DataFrame([time.split("|") for time in times], columns=columns), {})
    codes, stamps, spelling = read_times(table, list(columns), TimeHints(**hints))
    calendar = Calendar.fit(stamps, frequency and Frequency.parse(frequency))
    following = spelling.write([calendar.time(calendar.length)], table).astype(str).iloc[0]
    return calendar.steps[codes].tolist(), str(calendar.frequency), "|".join(following)


@pytest.mark.parametrize(
    ("times", "frequency", "following"),
    [
        (["1982 Nov", "1982 Dec", "1983 Feb"], "1 month", "1983 Mar"),
        (["Apr 1982", "May 1982", "Jul 1982"], "1 month", "Aug 1982"),
        (["1998 Q3", "1998 Q4", "1999 Q2"], "1 quarter", "1999 Q3"),
        (["1992 W52", "1992 W53", "1993 W02"], "1 week", "1993 W03"),
        (["2013-01-02", "2013-01-03", "2013-01-05"], "1 day", "2013-01-06"),
        (["1/12/2013", "1/13/2013", "1/15/2013"], "1 day", "01/16/2013"),
        (["30.01.2013", "31.01.2013", "02.02.2013"], "1 day", "03.02.2013"),
        (["20130130", "20130131", "20130202"], "1 day", "20130203"),
        (["2020-01-31", "2020-02-29", "2020-04-30"], "1 month", "2020-05-31"),
        (["2020-01-16 12:00", "2020-02-15 00:00", "2020-04-16 00:00"], "1 month", "2020-05-16 00:00"),
        (["1/13/2013 23:00", "1/14/2013", "1/14/2013 2:00"], "1 hour", "01/14/2013 03:00"),
        (["2013-01-13 23:00:00", "2013-01-14", "2013-01-14 02:00:00"], "1 hour", "2013-01-14 03:00:00"),
        (["2021-10-31T02:00+02:00", "2021-10-31T02:00+01:00", "2021-10-31T04:00+01:00"],
         "1 hour", "2021-10-31T05:00+01:00"),
        (["2021-03-27T00:00+01:00", "2021-03-28T00:00+01:00", "2021-03-30T00:00+02:00"],
         "1 day", "2021-03-31T00:00+02:00"),
        (["20193", "20194", "20202"], "1 quarter", "20203"),
        (["2021364", "2021365", "2022002"], "1 day", "2022003"),
        (["Nov-68", "Dec-68", "Feb-69"], "1 month", "Mar-69"),
        (["2013-01-13 23:00", "2013-01-13 24:00", "2013-01-14 02:00"], "1 hour", "2013-01-14 03:00"),
        (["1990", "1995", "2005"], "5 units", "2010"),
        (["9", "10", "12"], "1 unit", "13"),
    ],
)  # fmt: skip
def test_spellings(times, frequency, following):
    assert read(times[::-1]) == ([3, 1, 0], frequency, following)


def test_time_in_several_columns():
    times = ["2013|12|31|22", "2013|12|31|23", "2014|1|1|1"]
    assert read(times, ["year", "month", "day", "hour"]) == ([0, 1, 3], "1 hour", "2014|1|1|2")


def test_days_of_the_year_and_hours_that_end_at_24():
    assert read(["2021|364", "2021|365", "2022|2"], ["year", "doy"]) == ([0, 1, 3], "1 day", "2022|3")
    hours = ["2021-01-24|23", "2021-01-24|24", "2021-01-25|2"]
    assert read(hours, ["date", "hour"]) == ([0, 1, 3], "1 hour", "2021-01-25|3")


def test_fractions_are_no_times():
    with pytest.raises(UsageError, match=r"fractions, such as 0\.1"):
        read(["0.0", "0.1", "0.2"])


def test_a_gap_stays_a_gap():
    assert read(["2021-03-01", "2021-03-02", "2021-03-09"])[:2] == ([0, 1, 8], "1 day")


def test_weekends_are_no_gap_in_working_days():
    days = pd.bdate_range("2021-03-01", periods=20).strftime("%Y-%m-%d")
    assert read(days) == (list(range(20)), "1 weekday", "2021-03-29")


def test_uneven_times_need_a_frequency():
    times = [f"2021-03-01 {hour:02}:0{hour % 3}:{hour * 7 % 60:02}" for hour in range(12)]
    with pytest.raises(UsageError, match=r"unevenly spaced.*task\.frequency"):
        read(times)
    assert read(times, frequency="hour")[0] == list(range(12))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    frequency=st.sampled_from(["15min", "h", "6h", "D", "W", "MS", "ME", "QS", "QE", "YS"]),
    start=st.dates(pd.Timestamp("1950").date(), pd.Timestamp("2050").date()),
    dropped=st.sets(st.integers(3, 10), max_size=5),
)
def test_steps_and_the_next_time_agree_with_pandas(frequency, start, dropped):
    dates = pd.date_range(start, periods=13, freq=frequency)
    kept = np.array([step for step in range(12) if step not in dropped])
    calendar = Calendar.fit(Timestamps.of(dates[kept]))
    assert calendar.steps.tolist() == kept.tolist()
    assert calendar.time(12) == dates[12]


@settings(max_examples=40)
@given(
    frequency=st.sampled_from(["15min", "30min", "h"]),
    change=st.sampled_from(["2021-03-28 01:00Z", "2021-10-31 01:00Z"]),
    before=st.integers(0, 5),
    after=st.integers(0, 12),
)
def test_a_gap_over_a_change_of_the_clocks_has_all_its_steps(frequency, change, before, after):
    times = (
        pd.Timestamp(change) + pd.Timedelta(to_offset(frequency)) * pd.Index(range(-100, 100))
    ).tz_convert("Europe/Berlin")
    calendar = Calendar.fit(Timestamps.of(times.delete(range(100 - before, 100 + after))))
    assert [calendar.time(step) for step in range(calendar.length)] == list(times)
