"""Reading a table's columns of times."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta, timezone
from typing import NamedTuple

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, note

from ..cells import RawTable, rows_text
from .formats import (
    INTEGER,
    OFFSET,
    SERIAL,
    WEEKS,
    TimeFormat,
    decimal_years,
    format_of_digits,
    format_of_parts,
    formats_for,
    parse_dates,
    week_format,
)
from .timestamps import Timestamps, zone_with_offsets


class TimeHints(NamedTuple):
    """The keys that settle how times are read, and what a finished run found in its own data."""

    format: str | None = None
    dayfirst: bool | None = None
    zone: str | None = None
    usually_dayfirst: bool | None = None
    usual_weeks: str | None = None


def read_times(
    table: RawTable, columns: list[str], hints: TimeHints, axes: Sequence[str] = ()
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
        dates = pd.DatetimeIndex(distinct.iloc[:, 0])
        stamps, spelling = Timestamps.of(dates), TimeFormat(offset=dates.tz is not None)
    else:
        stamps, spelling = _read_text(f"{'+'.join(columns)!r} of {table.name}", distinct, hints)
    stamps = stamps.rounded()
    if hints.zone and stamps.calendar and not spelling.offset:
        codes, stamps = _localised(table, stamps.times[codes], axes, hints.zone)
    return codes, stamps, replace(spelling, columns=tuple(columns))


def are_times(text: pd.Series, format: str | None) -> pd.Series:
    """Which of these headers are times, spelled as most of them are."""
    if format and "%" in format:
        return parse_dates(text, format).notna()
    samples = text[text.str.contains(r"\d")]
    formats = formats_for(*samples.iloc[[0, len(samples) // 2, -1]]) if len(samples) else []
    return max(
        [text.str.fullmatch(r"\d+"), *(parse_dates(text, form).notna() for form in formats)], key=np.sum
    )


def _localised(
    table: RawTable, wall: pd.DatetimeIndex, axes: Sequence[str], zone: str
) -> tuple[np.ndarray, Timestamps]:
    """When the clocks go back, the order of a series' rows tells the two readings of an hour apart."""
    twice = np.flatnonzero(wall.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna())
    twice = twice if wall[0] <= wall[-1] else twice[::-1]
    is_second = np.zeros(len(wall), bool)
    is_second[twice] = _after_going_back(table.rows[list(axes)].iloc[twice], wall[twice])
    dates = wall.tz_localize(zone, ambiguous=~is_second, nonexistent="NaT")
    if (skipped := dates.isna()).any():
        raise UsageError(
            f"{table.name} has the time {wall[skipped][0]} in {rows_text(table.rows.index[skipped])}, but "
            f"the clocks of task.timezone={zone} skip it. Is the file in local time?"
        )
    codes, distinct = pd.factorize(dates)
    return codes, Timestamps.of(distinct)


def _after_going_back(labels: pd.DataFrame, wall: pd.DatetimeIndex) -> np.ndarray:
    """A time's second row; and its only one, if that follows a row of its series with a later time."""
    rows = pd.DataFrame(labels.to_numpy(object)).assign(night=wall.year)
    night, times = rows.groupby(list(rows)).ngroup(), pd.Series(wall.asi8)
    went_back = (times < times.groupby(night).cummax()).groupby(night).cummax()
    readings = pd.MultiIndex.from_arrays([night, times])
    return np.where(readings.duplicated(keep=False), readings.duplicated(), went_back)


def _read_text(where: str, distinct: pd.DataFrame, hints: TimeHints) -> tuple[Timestamps, TimeFormat]:
    parts = [_as_text(column, is_date=not i) for i, (_, column) in enumerate(distinct.items())]
    text = parts[0].str.cat(parts[1:], sep=" ") if parts[1:] else parts[0]
    format, weeks = (None, hints.format) if hints.format in WEEKS else (hints.format, hints.usual_weeks)
    whole = text.str.fullmatch(r"-?[0-9]{1,18}( [0-9]+)*")
    if format is None and text.str.fullmatch(r"-?\d{1,3}([.,]\d+)?").all() and not whole.all():
        raise UsageError(
            f"Column {where} has fractions, such as {text[~whole].iloc[0]}. Times must be dates or whole "
            "numbers: number the steps, or use a smaller unit."
        )
    if format is None and text.str.fullmatch(r"[34]\d{4}([.,]\d+)?").all():  # the years 1982 to 2036
        note(f"If column {where} holds a spreadsheet's dates, set task.time_format={SERIAL}.")
    if format is None and not whole.all() and (months := decimal_years(text)):
        return Timestamps.of(months[0]), TimeFormat(format=months[1])
    if format is None and whole.mean() > 0.5:
        format = format_of_parts(list(distinct)) if parts[1:] else format_of_digits(where, text[whole], weeks)
    if format == INTEGER:
        _require_read(where, text, ~whole | bool(parts[1:]))
        stamps, spelling = Timestamps.of(text.astype(np.int64).to_numpy()), TimeFormat()
    else:
        stamps, spelling = _read_dates(where, text, hints._replace(format=format, usual_weeks=weeks))
    if hints.format in WEEKS and not spelling.weeks:
        raise UsageError(f"task.time_format={hints.format}, but column {where} holds no years and weeks.")
    return stamps, replace(spelling, words=tuple(part.iloc[0].count(" ") + 1 for part in parts[:-1]))


def _as_text(column: pd.Series, is_date: bool) -> pd.Series:
    if column.dtype.kind == "M":  # one of several columns, so it stands for the day or for the time of day
        return column.dt.strftime("%Y-%m-%d") if is_date else column.dt.round("s").dt.strftime("%H:%M:%S")
    text = column.astype(str).str.replace(r"^(-?\d+)[.,](0+|0{5,}\d+)$", r"\1", regex=True)
    if (short := text.str.fullmatch(r"\d+\.9{5,}\d*")).any():  # a whole number that a float has rounded
        text[short] = text[short].astype(float).round().astype(np.int64).astype(str)
    return text


def _read_dates(where: str, given: pd.Series, hints: TimeHints) -> tuple[Timestamps, TimeFormat]:
    format = hints.format and hints.format.removesuffix("%z").strip()
    text, offsets = _split_offsets(where, given)
    formats = [format] if format else formats_for(*text.iloc[[0, len(text) // 2, text.str.len().argmax()]])
    if hints.dayfirst is not None:
        formats = [
            form for form in formats if TimeFormat((), form).dayfirst in (None, hints.dayfirst)
        ] or formats
    try:
        formats = [
            week_format(where, text, form, hints.usual_weeks) if "%V" in form and "%u" not in form else form
            for form in formats
        ]
        readings = {form: parse_dates(text, form) for form in formats}
    except (ValueError, re.error) as error:
        raise UsageError(f"task.time_format={format!r} cannot be used: {error}") from error
    _require_read(
        where, given, min((dates.isna() for dates in readings.values()), key=np.sum, default=given.notna())
    )
    fitting = [
        TimeFormat((), form, offsets is not None) for form, dates in readings.items() if dates.notna().all()
    ]
    if {True, False} <= {spelling.dayfirst for spelling in fitting}:
        if hints.usually_dayfirst is None:
            raise UsageError(
                f"Day and month cannot be told apart in column {where}, as in {given.iloc[-1]!r} "
                f"({rows_text(given.index[-1:])}). Set task.dayfirst=true or task.dayfirst=false."
            )
        fitting = [spelling for spelling in fitting if spelling.dayfirst == hints.usually_dayfirst]
    wall = pd.DatetimeIndex(readings[fitting[0].format or ""])
    if offsets is None:
        return Timestamps.of(wall), fitting[0]
    utc = (wall - offsets).tz_localize("UTC")
    zone = zone_with_offsets(utc, offsets) or timezone(offsets[utc.argmax()])
    return Timestamps.of(utc.tz_convert(zone), wall), fitting[0]


def _split_offsets(where: str, given: pd.Series) -> tuple[pd.Series, pd.TimedeltaIndex | None]:
    text = given.str.replace(OFFSET, r"\1", regex=True)
    if (text == given).all():
        return text, None
    _require_read(where, given, text == given)
    codes, suffixes = pd.factorize(given.str.replace(f"^.*{OFFSET}", r"\2", regex=True))
    digits = [re.sub(r"\D", "", suffix).ljust(4, "0") for suffix in suffixes]
    sizes = [timedelta(hours=int(hhmm[:2]), minutes=int(hhmm[2:])) for hhmm in digits]
    signed = [-size if suffix[0] == "-" else size for size, suffix in zip(sizes, suffixes, strict=True)]
    return text, pd.TimedeltaIndex(signed)[codes]


def _require_read(where: str, text: pd.Series, unread: pd.Series) -> None:
    if unread.any():
        raise UsageError(
            f"Cannot read {text[unread].iloc[0][:40]!r} as a time like the others in column {where}, in "
            f"{rows_text(text.index[unread])}. Mend or remove it, or give the spelling, "
            "as in \"task.time_format='%d/%m/%Y %H:%M'\"."
        )
