"""Tables in text: CSV and its relatives, and the Monash archive's `.tsf`."""

import codecs
import csv
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, note

from ..cells import TEXT, Origin, RawTable
from ..panel import require_values
from .columns import HEADER_ROWS, Columns, from_frame

SEPARATORS = ",;\t|"
CHUNK_FIELDS = 2**21
TAIL_BYTES = 2**16
TSF_FREQUENCIES = {
    "yearly": pd.DateOffset(years=1), "quarterly": pd.DateOffset(months=3),
    "monthly": pd.DateOffset(months=1),
    "weekly": "7D", "daily": "D", "hourly": "h", "half_hourly": "30min", "minutely": "min",
}  # fmt: skip


def read_text(path: Path, columns: Columns, encoding: str, max_values: int) -> RawTable:
    with _naming_the_encoding(path, encoding):
        lines = _lines(path, encoding, nrows=HEADER_ROWS).tolist()
        candidates = {
            (separator, number): row
            for separator in SEPARATORS
            for number, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1)
        }
        # Decimal commas may outnumber semicolons, so the last separator that splits every line wins.
        first = next((number for number, line in enumerate(lines, 1) if line.strip()), 1)
        widths = {
            mark: [len(row) for (used, _), row in candidates.items() if used == mark and row]
            for mark in SEPARATORS
        }
        separator = next((mark for mark in SEPARATORS[::-1] if min(widths[mark], default=0) > 1), ",")
        if columns.lack_header(row := candidates[separator, first]):
            number, header = 0, [str(i) for i in range(len(row))]
        else:
            separator, number = max(candidates, key=lambda key: columns.likeness(candidates[key]))
            header = candidates[separator, number]
        places = columns.locate(path.name, header)
        per_row = len(places.keys() - {*columns.time, *columns.axes})
        if len(lines) == HEADER_ROWS:  # at least this many, so that a huge file is not read to be refused
            require_values(
                path.name, path.stat().st_size // (4 * max(map(len, lines)) + 1) * per_row, max_values
            )
        # A space after the separator is a part of a cell that is written back, unless a quote follows.
        skips_spaces = not columns.whole or any(f'{separator} "' in line for line in lines)
        dialect = {"sep": separator, "encoding": encoding, "skipinitialspace": skips_spaces}
        rows = _rows(path, dialect, number, len(header), places, per_row, max_values)
    _check_ending(path, encoding, separator, len(header), places)
    with path.open("rb") as file:  # Excel needs the mark to know UTF-8
        origin = Origin(number, "utf-8-sig" if file.read(3) == codecs.BOM_UTF8 else encoding)
    return RawTable(
        path.name, rows, {name: header[i] for name, i in places.items()}, separator, origin=origin
    )


def read_tsf(path: Path, columns: Columns, encoding: str) -> RawTable:
    """A line for each series: its attributes, then its values. It becomes a long table."""
    with _naming_the_encoding(path, encoding):
        lines = _lines(path, encoding).str.strip()
    lines = lines[(lines != "") & ~lines.str.startswith("#")]
    tags = [line.split() for line in lines[lines.str.startswith("@")]]
    kinds = {tag[1]: tag[-1] for tag in tags if tag[0] == "@attribute"}
    frequency = next((tag[-1] for tag in tags if tag[0] == "@frequency"), "")
    dated = next((name for name, kind in kinds.items() if kind == "date"), None)
    series = []
    for row, line in lines[~lines.str.startswith("@")].items():
        *fields, text = line.split(":")
        if not kinds or len(fields) != len(kinds):
            raise UsageError(f"Row {row + 1} of {path.name} lacks one of the attributes {list(kinds)}.")
        attributes, values = (
            dict(zip(kinds, fields, strict=True)),
            np.array(text.replace("?", "nan").split(","), float),
        )
        times = _tsf_times(attributes.pop(dated), frequency, len(values)) if dated else range(len(values))
        series.append(pd.DataFrame(attributes | {columns.time[0]: times, columns.targets[0]: values}))
    return from_frame(path.name, pd.concat(series), columns)


def _tsf_times(start: str, frequency: str, length: int) -> pd.DatetimeIndex:
    first = pd.to_datetime(start, format="%Y-%m-%d %H-%M-%S")
    step = TSF_FREQUENCIES.get(frequency) or pd.Timedelta(frequency.replace("_", " "))  # such as 10_minutes
    if isinstance(step, pd.DateOffset) and first.is_month_end:
        step = pd.offsets.MonthEnd(step.kwds.get("months", 12))
    return pd.date_range(first, periods=length, freq=step)


@contextmanager
def _naming_the_encoding(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        damaged = _lines(path, encoding, encoding_errors="replace").str.contains("\ufffd")
        raise UsageError(
            f"{path.name} is not {encoding.upper()} text, from row {damaged.argmax() + 1}. Save it as UTF-8, "
            "or name its encoding, as in task.encoding=cp1252 or task.encoding=utf-16."
        ) from error
    except LookupError as error:
        raise UsageError(f"task.encoding={encoding} is not an encoding. Try utf-8 or cp1252.") from error


def _lines(path: Path, encoding: str, **options: Any) -> pd.Series:
    """Whole lines, through pandas so that every compression it knows is undone."""
    as_lines = {"sep": "\x1f", "names": [0], "usecols": [0], "quoting": csv.QUOTE_NONE, "na_filter": False}
    lines = pd.read_csv(path, encoding=encoding, dtype=str, skip_blank_lines=False, **as_lines, **options)[0]
    if lines.empty:
        raise UsageError(f"{path.name} is empty.")
    return lines


def _rows(
    path: Path,
    dialect: dict[str, Any],
    header_row: int,
    width: int,
    places: dict[str, int],
    per_row: int,
    max_values: int,
) -> pd.DataFrame:
    pieces = []
    with (
        warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning),
        pd.read_csv(
            path,
            **dialect,
            skiprows=header_row,
            names=range(width + 1),  # one spare, to notice a row that an unquoted separator has shifted
            index_col=False,
            dtype=dict.fromkeys([*places.values(), width], TEXT),
            na_filter=False,
            skip_blank_lines=False,
            low_memory=False,
            chunksize=max(CHUNK_FIELDS // width, 1000),
        ) as chunks,
    ):
        for chunk in chunks:
            require_values(path.name, chunk.index.stop * per_row, max_values)
            chunk.index += header_row + 1
            if (spilled := chunk[width].str.strip() != "").any():
                raise UsageError(
                    f"Row {spilled.idxmax()} of {path.name} has more fields than the header's {width}. "
                    f"Put quotes around any value that holds a {dialect['sep']!r}."
                )
            pieces.append(chunk[list(places.values())])
    return pd.concat(pieces).set_axis(list(places), axis=1)


def _check_ending(path: Path, encoding: str, separator: str, width: int, places: dict[str, int]) -> None:
    """A download that stops leaves a last line without its end. A compressed file fails by itself."""
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        tail = file.read().decode(encoding, "replace")
    *earlier, last = csv.reader(tail.splitlines()[-11:], delimiter=separator)
    if tail.endswith(("\n", "\r")) or not earlier or not last or len(earlier[-1]) != width:
        return
    is_remark = len(last) == 1 and re.search(r"\D \D", last[0])
    if len(last) <= max(places.values()) and not is_remark:
        raise UsageError(
            f"{path.name} seems to be cut short: it ends in the middle of a row, at "
            f"{separator.join(last)[-60:]!r}. Fetch it again, or complete or remove that row."
        )
    lengths = [len(row[-1]) for row in earlier if len(row) == width]
    if width - 1 in places.values() and len(last) == width and 0 < len(last[-1]) < min(lengths) - 1:
        note(
            f"{path.name} ends in {last[-1]!r}, which is shorter than the values above it. Was it cut short?"
        )
