"""Finding the named columns in a CSV, TSV, xlsx or Parquet file, or in a `datasets` table."""

import csv
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, note, suggestion

from . import require_extra

SEPARATORS = ",;\t|"
HEADER_ROWS = 100  # how far down a header may lie
CHUNK_FIELDS = 2**21
HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
FILE_SUFFIXES = {".csv", ".tsv", ".txt", ".gz", ".bz2", ".xz", ".zip", ".zst", ".parquet", ".pq", ".xlsx"}


@dataclass
class RawTable:
    """The wanted columns under the names asked for, indexed by row number as an editor shows it."""

    name: str
    rows: pd.DataFrame
    headers: dict[str, Any]
    """Each column's name as the file spells it."""
    separator: str = ""
    originals: dict[str, pd.Series] = field(default_factory=dict)
    """A data frame's own columns, whose types a result takes again."""

    def as_given(self, name: str, column: pd.Series) -> Any:
        """Some rows of a column, as they were before they were tidied."""
        return self.originals.get(name, self.rows[name]).loc[column.index].array


def read_table(
    source: str | Path | pd.DataFrame, wanted: Sequence[str], encoding: str = "utf-8", tab: str | None = None
) -> RawTable:
    """Text stays text, with its outer spaces removed. Rows with nothing in these columns are dropped."""
    if isinstance(source, pd.DataFrame):
        return tidied(_from_frame("the data frame", source, wanted))
    source, path = str(source), Path(source).expanduser()
    suffix = path.suffix.lower()
    try:
        if not path.exists() and (suffix in FILE_SUFFIXES or not HUB_ID.fullmatch(source)):
            raise UsageError(f"There is no file {source}.")
        if suffix in (".parquet", ".pq"):
            table = _read_parquet(path, wanted)
        elif not path.is_file():
            table = _read_dataset(source, wanted)
        elif suffix in (".xlsx", ".xlsm"):
            table = _read_workbook(path, wanted, tab)
        else:
            table = _read_text(path, wanted, encoding)
    except UsageError:
        raise
    except (OSError, EOFError, ValueError, ImportError, csv.Error, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read {source} as a table: {str(error).strip()}") from error
    return tidied(table)


def tidied(table: RawTable) -> RawTable:
    rows = table.rows
    for name in rows:
        if isinstance(rows[name].dtype, pd.CategoricalDtype):
            rows[name] = np.asarray(rows[name])
        if isinstance(rows[name].dtype, pd.PeriodDtype):
            rows[name] = rows[name].dt.start_time
        if rows[name].dtype.kind not in "iufbM":
            text = rows[name].astype("str").str.strip()
            rows[name] = text.mask(text == "")
    table.rows = rows.dropna(how="all")
    if table.rows.empty:
        raise UsageError(f"{table.name} has a header but no rows.")
    return table


def rows_text(rows: Sequence[int] | pd.Index) -> str:
    shown = ", ".join(str(row) for row in rows[:3])
    more = f" and {len(rows) - 3:,} more" if len(rows) > 3 else ""
    return f"row{'s' * (len(rows) > 1)} {shown}{more}"


def plain_name(name: object) -> str:
    """A column's name without the case, spaces and dashes that people vary."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def _read_text(path: Path, wanted: Sequence[str], encoding: str) -> RawTable:
    try:
        lines = _lines(path, encoding, nrows=HEADER_ROWS).tolist()
        candidates = {
            (separator, number): row
            for separator in SEPARATORS
            for number, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1)
        }
        separator, number = max(candidates, key=lambda key: _likeness(candidates[key], wanted))
        header = _with_index(candidates[separator, number])
        places = _locate(path.name, header, wanted)
        rows = _text_rows(path, encoding, separator, number, len(header), places)
    except LookupError as error:
        raise UsageError(f"task.encoding={encoding} is not an encoding. Try utf-8 or cp1252.") from error
    except UnicodeError as error:
        damaged = _lines(path, encoding, encoding_errors="replace").str.contains("\ufffd")
        raise UsageError(
            f"{path.name} is not {encoding.upper()} text, from row {damaged.argmax() + 1}. Save it as UTF-8, "
            "or name its encoding, as in task.encoding=cp1252 or task.encoding=utf-16."
        ) from error
    return RawTable(path.name, rows, {name: header[i].strip() for name, i in places.items()}, separator)


def _lines(path: Path, encoding: str, **options: Any) -> pd.Series:
    """Whole lines, through pandas so that every compression it knows is undone."""
    as_lines = {"sep": "\x1f", "names": [0], "usecols": [0], "quoting": csv.QUOTE_NONE, "na_filter": False}
    lines = pd.read_csv(path, encoding=encoding, dtype=str, skip_blank_lines=False, **as_lines, **options)[0]
    if lines.empty:
        raise UsageError(f"{path.name} is empty.")
    return lines


def _text_rows(
    path: Path, encoding: str, separator: str, header_row: int, width: int, places: dict[str, int]
) -> pd.DataFrame:
    pieces = []
    with (
        warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning),
        pd.read_csv(
            path,
            sep=separator,
            encoding=encoding,
            skiprows=header_row,
            names=range(width + 1),  # one spare, to notice a row that an unquoted separator has shifted
            index_col=False,
            dtype=dict.fromkeys([*places.values(), width], str),
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            chunksize=max(CHUNK_FIELDS // width, 1),
        ) as chunks,
    ):
        for chunk in chunks:
            chunk.index += header_row + 1
            if (spilled := chunk[width] != "").any():
                raise UsageError(
                    f"Row {spilled.idxmax()} of {path.name} has more fields than the header's {width}. "
                    f"Put quotes around any value that holds a {separator!r}."
                )
            pieces.append(chunk[list(places.values())])
    return pd.concat(pieces).set_axis(list(places), axis=1)


def _read_workbook(path: Path, wanted: Sequence[str], tab: str | None) -> RawTable:
    require_extra("xlsx", "openpyxl")
    tabs = pd.read_excel(path, sheet_name=tab and [tab], header=None, dtype=object, keep_default_na=False)
    candidates = {
        (title, number): [str(cell) for cell in row]
        for title, cells in tabs.items()
        for number, row in enumerate(cells.head(HEADER_ROWS).to_numpy(), 1)
    }
    if not candidates:
        raise UsageError(f"{path.name} is empty.")
    title, number = max(candidates, key=lambda key: _likeness(candidates[key], wanted))
    header = _with_index(candidates[title, number])
    places = _locate(path.name, header, wanted)
    fitting = {title for (title, _), row in candidates.items() if _likeness(row, wanted)[0] == len(wanted)}
    if len(fitting) > 1:
        raise UsageError(f"Sheets {sorted(fitting)} of {path.name} all fit. Choose one with task.sheet.")
    rows = tabs[title].iloc[number:, list(places.values())].set_axis(list(places), axis=1)
    rows.index += 1
    return RawTable(path.name, rows, {name: header[i].strip() for name, i in places.items()})


def _read_parquet(path: Path, wanted: Sequence[str]) -> RawTable:
    import pyarrow.dataset

    dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
    headers = _headers(path.name, dataset.schema.names, wanted)
    return _from_arrow(path.name, dataset.to_table(list(headers.values())), wanted)


def _read_dataset(source: str, wanted: Sequence[str]) -> RawTable:
    """All the splits together: time, not the publisher, decides what is held out."""
    import datasets

    saved = any(Path(source, marker).exists() for marker in ("state.json", "dataset_dict.json"))
    try:
        loaded = datasets.load_from_disk(source) if saved else datasets.load_dataset(source)
    except (OSError, datasets.exceptions.DatasetsError) as error:
        cause = error.__cause__ or error
        raise UsageError(f"{source} is neither a file nor a data set that can be loaded: {cause}") from error
    dataset = datasets.concatenate_datasets(list(loaded.values())) if isinstance(loaded, dict) else loaded
    headers = _headers(source, dataset.column_names, wanted)
    return _from_arrow(source, dataset.select_columns(list(headers.values())).with_format("arrow")[:], wanted)


def _from_arrow(name: str, table: Any, wanted: Sequence[str]) -> RawTable:
    return _from_frame(name, table.to_pandas(ignore_metadata=True), wanted)


def _from_frame(name: str, frame: pd.DataFrame, wanted: Sequence[str]) -> RawTable:
    """Levels of the index are columns too, unless a column has their name."""
    levels = [i for i, level in enumerate(frame.index.names) if (level or "index") not in frame.columns]
    header = [*frame.columns, *(frame.index.names[i] or "index" for i in levels)]
    places = _locate(name, [str(each) for each in header], wanted)
    numbers, width = pd.RangeIndex(1, len(frame) + 1), frame.shape[1]
    columns = {
        each: pd.Series(
            frame.iloc[:, i].array if i < width else frame.index.get_level_values(levels[i - width]), numbers
        )
        for each, i in places.items()
    }
    return RawTable(
        name, pd.DataFrame(columns), {each: header[i] for each, i in places.items()}, originals=columns
    )


def _headers(source: str, header: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    return {name: header[place] for name, place in _locate(source, header, wanted).items()}


def _with_index(header: list[str]) -> list[str]:
    """pandas and R leave the first column of a saved table unnamed."""
    unnamed = header and not header[0].strip() and "index" not in map(plain_name, header)
    return ["index", *header[1:]] if unnamed else header


def _likeness(row: Iterable[str], wanted: Sequence[str]) -> tuple[int, int]:
    """How like the header a row is: the wanted names in it; failing that, its width."""
    cells = [plain_name(cell) for cell in row if cell]
    found = sum(plain_name(name) in cells for name in wanted)
    return found, len(cells) * (found < len(wanted))


def _locate(source: str, header: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    places = {}
    for name in wanted:
        exact = [i for i, cell in enumerate(header) if cell.strip() == name]
        found = exact or [i for i, cell in enumerate(header) if plain_name(cell) == plain_name(name)]
        if not found:
            columns = [cell.strip()[:40] for cell in header if cell.strip()]
            raise UsageError(
                f"{source} has no column {name!r}.{suggestion(name, columns)} Its columns are "
                f"{columns[:30]}. Check task.time, task.axes, task.target and task.covariates."
            )
        if len(found) > 1:
            raise UsageError(f"{source} has {len(found)} columns named {name!r}. Rename all but one.")
        places[name] = found[0]
    if len(set(places.values())) < len(wanted):
        raise UsageError(f"A column of {source} is named twice among {list(wanted)}. Give each one role.")
    return places


MARGIN_ROWS = 10


def drop_margins(table: RawTable, time: list[str], axes: list[str]) -> None:
    """Such a row has no digit in its time. With the labels of a series, it is data with a mistake."""
    rows = table.rows
    margins: list[int] = []
    for edge in (rows[:MARGIN_ROWS], rows[: -MARGIN_ROWS - 1 : -1]):
        timed = edge[time].astype("str").apply(lambda column: column.str.contains(r"\d")).any(axis=1)
        if timed.any():
            margins += edge.index[: timed.argmax()].tolist()
    if margins:
        body = rows.drop(margins)
        if not (axes and np.all([rows.loc[margins, axis].isin(body[axis]) for axis in axes], 0).any()):
            table.rows = body
            note(f"Left out as units, totals or remarks: {rows_text(sorted(margins))} of {table.name}.")
