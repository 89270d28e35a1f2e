"""The ways in which people spell times: finding one, parsing it, and writing new times in it."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError

from ..cells import RawTable, plain_name

INTEGER = "integer"
SERIAL = "excel"
SERIAL_ORIGIN = pd.Timestamp("1899-12-30")
WEEKS = {"isoweek": "%V", "epiweek": "%K"}
DECIMAL_YEARS = {"month_start": 0.0, "month_middle": 0.5}
COMPACT = {
    5: "%Y%q", 6: "%Y%m", 7: "%Y%j", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S",
}  # fmt: skip
PARTS = {
    "doy|dayofyear|yday|jday|julianday": "%j",
    "(epi|iso|mmwr)?y.*": "%Y", "q.*": "%q", "mo.*|mth": "%m", "(epi|iso|mmwr)?w.*": "%V", "d.*": "%d",
    "h.*": "%H", "mi.*": "%M", "s.*": "%S",
}  # fmt: skip
PERIODS = [
    *(f"%Y{gap}{part}" for gap in ("", " ", "-", "/", ".") for part in ("Q%q", "M%m", "%b", "%B")),
    *(f"{part}{gap}%Y" for gap in (" ", "-", "/", ".") for part in ("Q%q", "%m", "%b", "%B")),
    *(f"%G{gap}W%V" for gap in ("", " ", "-")),
    *("%Y-%m", "%Y/%m", "%G-W%V-%u", "%b-%y", "%b %y"),
]
DAYS = [
    *(f"%Y{gap}%m{gap}%d" for gap in "-/."),
    *(
        gap.join([*pair, year])
        for gap in "/.-"
        for pair in (("%d", "%m"), ("%m", "%d"))
        for year in ("%Y", "%y")
    ),
    *(
        gap.join(["%d", month, year])
        for gap in (" ", "-", "")
        for month in ("%b", "%B")
        for year in ("%Y", "%y")
    ),
    *(f"{month} %d{comma} %Y" for month in ("%b", "%B") for comma in (",", "")),
    *("%Y %b %d", "%Y %B %d", "%Y%m%d"),
]
CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%H", "%H.%M.%S"]
DAY_END = r"([ T])24((?::00)*)$"
OFFSET = r"(:\d\d(?:\.\d+)?) ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"


@dataclass(frozen=True)
class TimeFormat:
    """How a table writes its times."""

    columns: tuple[str, ...] = ()
    format: str | None = None
    """Of the columns joined by spaces, with %q for a quarter and %K for an epidemiological week.

    None for numbers and typed dates.
    """
    offset: bool = False
    """The times say their zone."""
    words: tuple[int, ...] = ()
    """How many of the format's words each column but the last has."""

    @property
    def dayfirst(self) -> bool | None:
        order = re.match(r"%([dm])\W%[dm]", self.format or "")
        return order and order[1] == "d"

    @property
    def weeks(self) -> str | None:
        return next((name for name, code in WEEKS.items() if code in (self.format or "")), None)

    def write(self, times: list[Any], like: RawTable, date_cells: bool = False) -> pd.DataFrame:
        """New times in the columns, spelling and types that `like` has, or as a spreadsheet's dates."""
        if isinstance(times[0], pd.Timestamp) and not self.offset:
            times = [time.tz_localize(None) for time in times]
        words, bounds = (self.format or "").split(" "), [0, *accumulate(self.words), None]
        columns = {}
        for name, (start, stop) in zip(self.columns, pairwise(bounds), strict=True):
            format = " ".join(words[start:stop])
            if date_cells and (
                format == SERIAL or (re.search("%[Yy]", format) and re.search("%[mbBj]", format))
            ):
                dates = pd.Series([time.tz_localize(None) for time in times])
                columns[name] = dates if stop is None else dates.dt.normalize()
            elif date_cells and re.match("%[HI]:", format):
                columns[name] = pd.Series([time.time() for time in times])
            else:
                column = _spelled(times, format, self.offset and stop is None) if format else pd.Series(times)
                columns[name] = _of_type(column, like.originals[name]) if name in like.originals else column
        return pd.DataFrame(columns)


def _spelled(times: list[pd.Timestamp], format: str, offset: bool) -> pd.Series:
    if format == SERIAL:
        days = (pd.Series(times) - SERIAL_ORIGIN) / timedelta(days=1)
        return days if (days % 1).any() else days.astype(int)
    if format in DECIMAL_YEARS:
        return pd.Series(
            [round(time.year + (time.month - 1 + DECIMAL_YEARS[format]) / 12, 4) for time in times]
        )

    def spelled(time: pd.Timestamp) -> str:
        own = format.replace("%q", str(time.quarter))
        if "%K" in format:
            middle = time + timedelta(days=2)  # a week belongs to the year of its Wednesday
            own = own.replace("%G", str(middle.year)).replace("%K", f"{(middle.day_of_year + 6) // 7:02}")
        return time.strftime(own) + (re.sub(r"(..)$", r":\1", time.strftime("%z")) if offset else "")

    texts = pd.Series([spelled(time) for time in times])
    return texts.astype(int) if texts.str.isdecimal().all() else texts


def _of_type(times: pd.Series, like: pd.Series) -> pd.Series:
    if isinstance(like.dtype, pd.CategoricalDtype):  # its categories lack the future
        return _of_type(times, like.cat.categories.to_series()).astype("category")
    if isinstance(like.dtype, pd.PeriodDtype):
        return pd.to_datetime(times).dt.to_period(like.dtype.freq)
    kind = pd.api.types.infer_dtype(like)
    if kind == "time":
        return pd.to_datetime(times, format="mixed").dt.time.astype(like.dtype)
    if kind == "date":
        return pd.to_datetime(times).dt.date.astype(like.dtype)
    return (times.astype(str) if kind == "string" else times).astype(like.dtype)


def format_of_parts(columns: list[str]) -> str | None:
    codes = [
        next((code for part, code in PARTS.items() if re.fullmatch(part, plain_name(name))), "")
        for name in columns
    ]
    if "%Y" not in codes or "" in codes or len(set(codes)) < len(codes):
        return None
    format = " ".join(codes)
    return format.replace("%Y", "%G") if "%V" in codes else format


def format_of_digits(where: str, text: pd.Series, weeks: str | None) -> str:
    """20130131 is a date; read as a number, the next day would come 70 steps later."""
    format = COMPACT.get(len(text.iloc[0]))
    if not (format and text.str.match("(18|19|20|21)").all() and text.str.len().nunique() == 1):
        return INTEGER
    readings = [format]
    if format == "%Y%m":
        readings = ["%G%V", "%G%K"] if weeks else [format, "%G%V", "%G%K"]
    for reading in readings:
        if parse_dates(text, reading).notna().all():
            return reading.replace("%K", "%V")
    if format == "%Y%m" and text.str[:4].nunique() > 1 and (text.str[4:] <= "53").all() and len(text) > 53:
        raise UsageError(
            f"Column {where} looks like years and weeks, but neither ISO nor epidemiological weeks include "
            f"{text[parse_dates(text, '%G%V').isna()].iloc[0]}. Give each week's first day as a date, or set "
            "task.time_format=integer if they are plain numbers."
        )
    return INTEGER


def decimal_years(text: pd.Series) -> tuple[pd.DatetimeIndex, str] | None:
    """The months that years such as 2010.083 or 2010.125 stand for, and which of the two kinds they are."""
    if text.str.fullmatch(r"[12]\d{3}([.,]\d+)?").all():
        twelfths = 12 * (text.str.replace(",", ".").astype(float).to_numpy() - 1970)
        for format, phase in DECIMAL_YEARS.items():
            months = np.round(twelfths - phase)
            if (np.abs(twelfths - phase - months) < 0.1).all():
                return pd.DatetimeIndex(months.astype(np.int64).astype("datetime64[M]")), format
    return None


def week_format(where: str, text: pd.Series, format: str, weeks: str | None) -> str:
    """ISO and epidemiological weeks differ in which years have 53, so the wrong one has gaps or no date."""
    if weeks:
        return format.replace("%V", WEEKS[weeks])

    def misfit(format: str) -> tuple[int, timedelta]:
        dates = parse_dates(text, format)
        return dates.isna().sum(), dates.max() - dates.min()

    formats = [format, format.replace("%V", "%K")]
    return min(formats[:: -1 if re.search("(?i)epi|mmwr", where) else 1], key=misfit)


def formats_for(*samples: str) -> list[str]:
    """The known formats that fit one of the samples."""
    timed = [
        f"{day}{gap}{clock}"
        for day, gap, clock in product(DAYS, " T", CLOCKS)
        if gap == " " or day == DAYS[0]
    ]
    formats = [*PERIODS, *DAYS, *(timed if any(re.search(r"\d[ T]\d", sample) for sample in samples) else ())]
    fitting = [format for format in formats if any(_fits(sample, format) for sample in set(samples))]
    return sorted(fitting, key=lambda format: -format.count("%"))


def _fits(sample: str, format: str) -> bool:
    if not set(re.sub(r"%.|[ A-Z]", "", format)) <= set(sample):  # far quicker than strptime's refusal
        return False
    try:
        datetime.strptime(*_for_strptime(sample, format))
    except ValueError:
        return False
    return True


def _for_strptime(text: Any, format: str) -> tuple[Any, str]:
    """strptime knows no quarter, and no week without its day."""
    if "%V" in format and "%u" not in format:
        return text + " 1", format + " %u"
    if re.search("%[UW]", format) and not re.search("%[uwaA]", format):
        return text + " 0" if "%U" in format else text + " 1", format + " %w"
    return text, format.replace("%q", "%m")


def parse_dates(text: pd.Series, format: str) -> pd.Series:
    """NaT where the text does not fit."""
    if format == SERIAL:
        days = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
        return SERIAL_ORIGIN + pd.to_timedelta(days.where(days.between(1, 10**5)), "D").dt.round(
            "ms"
        ).dt.as_unit("us")
    if re.search(r"[ T]%H(:%M(:%S)?)?$", format) and (ends := text.str.match(f".*{DAY_END}")).any():
        return parse_dates(text.str.replace(DAY_END, r"\g<1>00\2", regex=True), format) + pd.to_timedelta(
            ends.astype(int), "D"
        )
    if "%K" in format or {*re.findall("%.", format)} - {"%u"} == {"%G", "%V"}:
        return _parse_weeks(text, format)
    readable, known = _for_strptime(text, format)
    dates = pd.to_datetime(readable, format=known, errors="coerce")
    if (timed := re.fullmatch(r"(.*)[ T]%[HI]:.*", format)) and dates.isna().any():
        # Midnight is often written as a bare date, and an ISO time without its seconds.
        others = text[dates.isna() & (text.str.len() >= 10)] if timed[1] == DAYS[0] else text[dates.isna()]
        dates = dates.fillna(
            pd.to_datetime(others, format="ISO8601" if timed[1] == DAYS[0] else timed[1], errors="coerce")
        )
    if "%y" in format:
        dates = _in_one_century(dates)
    if "%q" in format:
        parts = {"year": dates.dt.year, "month": 3 * dates.dt.month - 2, "day": 1}
        return pd.to_datetime(pd.DataFrame(parts), errors="coerce")
    return dates


def _parse_weeks(text: pd.Series, format: str) -> pd.Series:
    """A week belongs to the year of its middle day, and is dated by its Monday unless the text names a day.

    That middle is Wednesday in an epidemiological week, and Thursday in an ISO one.
    """
    pattern = re.escape(format).replace("%G", r"(?P<year>\d{4})").replace("%u", "(?P<day>[1-7])")
    pattern = re.sub("%[KV]", r"(?P<week>[0-9]{1,2})", pattern)
    parts, weekday = text.astype(object).str.extract(f"(?i)^{pattern}$"), 2 if "%K" in format else 3
    new_year = pd.to_datetime(parts["year"], format="%Y", errors="coerce")
    days = (weekday - new_year.dt.day_of_week) % 7 + 7 * (parts["week"].astype(float) - 1)
    middle = new_year + pd.to_timedelta(days, "D")
    past_monday = parts["day"].astype(float) - 1 if "day" in parts else 0
    return (middle + pd.to_timedelta(past_monday - weekday, "D")).where(middle.dt.year == new_year.dt.year)


def _in_one_century(dates: pd.Series) -> pd.Series:
    """strptime reads 68 as 2068 and 69 as 1969. A series runs on across that seam."""
    years = np.unique(dates.dropna().dt.year)
    gaps = np.diff(years)
    if not len(gaps) or gaps.max() <= years[0] + 100 - years[-1]:
        return dates
    return dates.where(dates.dt.year <= years[gaps.argmax()], dates - pd.DateOffset(years=100))
