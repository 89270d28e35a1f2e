"""Reading times as people write them, and writing new ones the same way."""

import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError

from .calendars import Timestamps
from .tables import RawTable, plain_name, rows_text

INTEGER = "integer"
COMPACT = {
    5: "%Y%q", 6: "%Y%m", 7: "%Y%j", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S",
}  # fmt: skip
PARTS = {
    "doy|dayofyear|yday|jday|julianday": "%j",
    "y.*": "%Y", "q.*": "%q", "mo.*|mth": "%m", "w.*": "%V", "d.*": "%d",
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

    columns: tuple[str, ...]
    format: str | None = None
    """Of the columns joined by spaces, with %q for a quarter; None for numbers and typed dates."""
    offset: bool = False

    @property
    def dayfirst(self) -> bool | None:
        order = re.match(r"%([dm])\W%[dm]", self.format or "")
        return order and order[1] == "d"

    def write(self, times: list[Any], like: RawTable) -> pd.DataFrame:
        """New times in the columns, spelling and types that `like` has."""
        columns = self._spelled(times)
        for name in like.originals.keys() & self.columns:
            columns[name] = _of_type(columns[name], like.originals[name])
        return columns

    def _spelled(self, times: list[Any]) -> pd.DataFrame:
        if self.format is None:
            return pd.DataFrame({self.columns[0]: times})
        texts = [
            time.strftime(self.format.replace("%q", str(time.quarter)) + "%z" * self.offset) for time in times
        ]
        if self.offset:
            texts = [f"{text[:-2]}:{text[-2:]}" for text in texts]
        table = pd.DataFrame([text.split(" ", len(self.columns) - 1) for text in texts], columns=self.columns)
        return table.apply(lambda part: part.astype(int) if part.str.isdecimal().all() else part)


def _of_type(times: pd.Series, like: pd.Series) -> pd.Series:
    if isinstance(like.dtype, pd.CategoricalDtype):  # its categories lack the future
        return _of_type(times, like.cat.categories.to_series()).astype("category")
    if isinstance(like.dtype, pd.PeriodDtype):
        return times.dt.to_period(like.dtype.freq)
    if pd.api.types.infer_dtype(like) == "date":
        return pd.to_datetime(times).dt.date.astype(like.dtype)
    return times.astype(like.dtype)


def read_times(
    table: RawTable,
    columns: list[str],
    format: str | None = None,
    dayfirst: bool | None = None,
    usually_dayfirst: bool | None = None,
) -> tuple[np.ndarray, Timestamps, TimeFormat]:
    """Each row's place among the distinct times, those times, and their spelling."""
    rows = table.rows[columns]
    if (blank := rows.isna().any(axis=1)).any():
        raise UsageError(
            f"{table.name} has no time in {columns}, in {rows_text(rows.index[blank])}. Mend or remove it."
        )
    codes = rows.groupby(columns, sort=False).ngroup().to_numpy()
    distinct = rows[~pd.Index(codes).duplicated()]
    if len(columns) == 1 and distinct.dtypes.iloc[0].kind == "M":
        return codes, Timestamps.of_dates(pd.DatetimeIndex(distinct.iloc[:, 0])), TimeFormat((columns[0],))
    parts = [
        distinct[name].astype(str).str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True) for name in columns
    ]
    text = parts[0].str.cat(parts[1:], sep=" ") if parts[1:] else parts[0]
    where = f"{'+'.join(columns)!r} of {table.name}"
    whole = text.str.fullmatch(r"-?[0-9]{1,18}( [0-9]+)*")
    if format is None and text.str.fullmatch(r"-?\d{1,3}([.,]\d+)?").all() and not whole.all():
        raise UsageError(
            f"Column {where} has fractions, such as {text[~whole].iloc[0]}. Times must be dates or whole "
            "numbers: number the steps, or use a smaller unit."
        )
    if format is None and whole.mean() > 0.5:
        format = _format_of_parts(columns) if parts[1:] else _format_of_digits(text[whole])
    if format == INTEGER:
        _require_read(where, text, ~whole | bool(parts[1:]))
        return codes, Timestamps.of_numbers(text.astype(np.int64).to_numpy()), TimeFormat((columns[0],))
    stamps, spelling = _read_dates(where, text, format, dayfirst, usually_dayfirst)
    return codes, stamps, replace(spelling, columns=tuple(columns))


def _format_of_parts(columns: list[str]) -> str | None:
    codes = [
        next((code for part, code in PARTS.items() if re.fullmatch(part, plain_name(name))), "")
        for name in columns
    ]
    if "%Y" not in codes or "" in codes or len(set(codes)) < len(codes):
        return None
    format = " ".join(codes)
    return format.replace("%Y", "%G") if "%V" in codes else format


def _format_of_digits(text: pd.Series) -> str:
    """20130131 is a date; read as a number, the next day would come 70 steps later."""
    format = COMPACT.get(len(text.iloc[0]))
    if format and text.str.match("(18|19|20|21)").all() and text.str.len().nunique() == 1:
        for reading in (format, "%G%V") if format == "%Y%m" else (format,):
            if _parse(text, reading).notna().all():
                return reading
    return INTEGER


def _read_dates(
    where: str, given: pd.Series, format: str | None, dayfirst: bool | None, usually_dayfirst: bool | None
) -> tuple[Timestamps, TimeFormat]:
    format = format and format.removesuffix("%z").strip()
    text, offsets = _split_offsets(where, given)
    formats = [format] if format else _formats_for(*text.iloc[[0, len(text) // 2, text.str.len().argmax()]])
    if dayfirst is not None:
        formats = [each for each in formats if TimeFormat((), each).dayfirst in (None, dayfirst)] or formats
    try:
        readings = {each: _parse(text, each) for each in formats}
    except (ValueError, re.error) as error:
        raise UsageError(f"task.time_format={format!r} cannot be used: {error}") from error
    _require_read(
        where, given, min((dates.isna() for dates in readings.values()), key=np.sum, default=given.notna())
    )
    fitting = [
        TimeFormat((), each, offsets is not None) for each, dates in readings.items() if dates.notna().all()
    ]
    if {True, False} <= {spelling.dayfirst for spelling in fitting}:
        if usually_dayfirst is None:
            raise UsageError(
                f"Day and month cannot be told apart in column {where}, as in {given.iloc[-1]!r} "
                f"(row {given.index[-1]}). Set task.dayfirst=true or task.dayfirst=false."
            )
        fitting = [spelling for spelling in fitting if spelling.dayfirst == usually_dayfirst]
    wall = pd.DatetimeIndex(readings[fitting[0].format or ""])
    if offsets is None:
        return Timestamps.of_dates(wall), fitting[0]
    instants = (wall - offsets).tz_localize("UTC")
    return Timestamps.of_dates(instants.tz_convert(timezone(offsets[instants.argmax()])), wall), fitting[0]


def _split_offsets(where: str, given: pd.Series) -> tuple[pd.Series, pd.TimedeltaIndex | None]:
    text = given.str.replace(OFFSET, r"\1", regex=True)
    if (text == given).all():
        return text, None
    _require_read(where, given, text == given)
    codes, suffixes = pd.factorize(given.str.replace(f"^.*{OFFSET}", r"\2", regex=True))
    digits = [re.sub(r"\D", "", suffix).ljust(4, "0") for suffix in suffixes]
    sizes = [timedelta(hours=int(each[:2]), minutes=int(each[2:])) for each in digits]
    signed = [-size if suffix[0] == "-" else size for size, suffix in zip(sizes, suffixes, strict=True)]
    return text, pd.TimedeltaIndex(signed)[codes]


def _formats_for(*samples: str) -> list[str]:
    """The known formats that fit one of the samples."""
    timed = [
        f"{day}{gap}{clock}"
        for day, gap, clock in product(DAYS, " T", CLOCKS)
        if gap == " " or day == DAYS[0]
    ]
    formats = [*PERIODS, *DAYS, *(timed if any(re.search(r"\d[ T]\d", each) for each in samples) else ())]
    fitting = [each for each in formats if any(_fits(sample, each) for sample in samples)]
    return sorted(fitting, key=lambda each: -each.count("%"))


def _fits(sample: str, format: str) -> bool:
    try:
        datetime.strptime(*_for_strptime(sample, format))
    except ValueError:
        return False
    return True


def _for_strptime(text: Any, format: str) -> tuple[Any, str]:
    """strptime knows no quarter, and no week without its day."""
    if "%V" in format and "%u" not in format:
        return text + " 1", format + " %u"
    return text, format.replace("%q", "%m")


def _parse(text: pd.Series, format: str) -> pd.Series:
    """NaT where the text does not fit."""
    if re.search(r"[ T]%H(:%M(:%S)?)?$", format) and (ends := text.str.match(f".*{DAY_END}")).any():
        return _parse(text.str.replace(DAY_END, r"\g<1>00\2", regex=True), format) + pd.to_timedelta(
            ends.astype(int), "D"
        )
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


def _in_one_century(dates: pd.Series) -> pd.Series:
    """strptime reads 68 as 2068 and 69 as 1969. A series runs on across that seam."""
    years = np.unique(dates.dropna().dt.year)
    gaps = np.diff(years)
    if not len(gaps) or gaps.max() <= years[0] + 100 - years[-1]:
        return dates
    return dates.where(dates.dt.year <= years[gaps.argmax()], dates - pd.DateOffset(years=100))


def _require_read(where: str, text: pd.Series, unread: pd.Series) -> None:
    if unread.any():
        raise UsageError(
            f"Cannot read {text[unread].iloc[0][:40]!r} as a time like the others in column {where}, in "
            f"{rows_text(text.index[unread])}. Mend or remove it, or give the spelling, "
            "as in \"task.time_format='%d/%m/%Y %H:%M'\"."
        )
