"""What `task.path` may be for a table: a data frame, a file, several files, or a data set on the hub."""

import csv
import json
import lzma
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from tdtrain.data.task import Task
from tdtrain.errors import UsageError, note

from ..cells import Origin, RawTable, some
from ..panel import require_values
from .columns import Columns, from_frame, tidied
from .text_files import read_text, read_tsf
from .workbooks import read_workbook

HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zip", ".zst")
KINDS = {
    ".csv": "text", ".tsv": "text", ".txt": "text", ".tsf": "tsf", ".xlsx": "workbook", ".xlsm": "workbook",
    ".parquet": "parquet", ".pq": "parquet",
}  # fmt: skip
READ_ERRORS = (
    *(OSError, EOFError, ValueError, ImportError, csv.Error, pa.ArrowException),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


@dataclass(frozen=True)
class TableSource:
    path: str | Path | pd.DataFrame
    encoding: str
    sheet: str | None
    config: str | None
    revision: str | None
    max_values: int

    def survey(self) -> tuple[str, list[Path]]:
        """The kind of source, and its files."""
        if isinstance(self.path, pd.DataFrame):
            return "frame", []
        path = Path(self.path).expanduser()
        if path.is_file():
            return _kind_of(path) or "text", [path]
        if any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            return "saved", []
        if (card := path / "README.md").is_file() and re.search(rb"(?m)^configs:", card.read_bytes()):
            return "card", []
        files = [file for file in Task.data_files(path) if not file.name.startswith(("_", "~$"))]
        if not files:
            if path.is_dir():
                raise UsageError(f"The folder {self.path} holds no table.")
            if _kind_of(path) or path.suffix in COMPRESSIONS or not HUB_ID.fullmatch(str(self.path)):
                raise UsageError(f"There is no file {self.path}.")
            return "hub", []
        # Spark and Hive leave the suffix off, and a .txt file beside other tables is a remark.
        kinds = [
            _kind_of(file) or ("parquet" if not file.suffix and _is_parquet(file) else "") for file in files
        ]
        tables = [kind for kind, file in zip(kinds, files, strict=True) if kind and file.suffix != ".txt"]
        if not any(kinds):
            return "card", []
        kind = max(sorted(set(tables)), key=tables.count, default="text")
        used = [
            file
            for file, its in zip(files, kinds, strict=True)
            if its == kind and not (tables and file.suffix == ".txt")
        ]
        if others := sorted(set(files) - set(used)):
            note(
                f"Left out of {path.name}, as files of another kind: {some([file.name for file in others])}."
            )
        return kind, used

    def read(self, kind: str, files: list[Path], columns: Columns) -> RawTable:
        if isinstance(self.path, pd.DataFrame):
            return tidied(from_frame("the data frame", self.path, columns), columns)
        name = Path(self.path).name
        try:
            if kind == "parquet":
                return tidied(self._read_parquet(name, files, columns), columns)
            if not files:
                return tidied(self._read_dataset(kind, columns), columns)
            tables = [tidied(self._read_file(kind, file, columns), columns) for file in files]
        except UsageError:
            raise
        except READ_ERRORS as error:
            raise UsageError(f"Cannot read {self.path} as a table: {str(error).strip()[:300]}") from error
        if len(tables) == 1:
            return tables[0]
        rows = pd.concat([table.rows for table in tables], keys=[str(file) for file in files])
        headers = {key: value for table in tables[::-1] for key, value in table.headers.items()}
        joined = RawTable(
            name, rows, headers, tables[0].separator, origin=tables[0].origin._replace(sheet=None)
        )
        if columns.whole:
            joined.untouched = pd.concat([table.untouched for table in tables], keys=list(map(str, files)))
        return tidied(joined, columns)

    def _read_file(self, kind: str, file: Path, columns: Columns) -> RawTable:
        if kind == "workbook":
            return read_workbook(file, columns, self.sheet)
        if kind == "tsf":
            return read_tsf(file, columns, self.encoding)
        return read_text(file, columns, self.encoding, self.max_values)

    def _read_parquet(self, name: str, files: list[Path], columns: Columns) -> RawTable:
        """A folder named as in `shop=007` gives its rows a label, which is text unless a plain integer."""
        folders: dict[str, set[str]] = {}
        if not Path(self.path).expanduser().is_file():
            for key, value in (
                part.split("=", 1) for file in files for part in file.parent.parts if "=" in part
            ):
                folders.setdefault(key, set()).add(value)
        schema = pa.unify_schemas(
            [ds.dataset(file, format="parquet").schema for file in files], promote_options="permissive"
        )
        keys = pa.schema(
            (
                key,
                pa.int64()
                if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values)
                else pa.string(),
            )
            for key, values in folders.items()
            if key not in schema.names
        )
        dataset = ds.dataset(
            list(map(str, files)),
            pa.unify_schemas([schema, keys]),
            "parquet",
            partitioning=ds.partitioning(keys, flavor="hive"),
        )
        return self._from_arrow(name, dataset, columns)

    def _read_dataset(self, kind: str, columns: Columns) -> RawTable:
        """All the splits together: time, not the publisher, decides what is held out."""
        import datasets

        from ...hub import load_from_hub

        # A relative folder named `json` would be taken for a builder, whose use `datasets` reports.
        source, revision = str(Path(self.path).expanduser().resolve()), None
        try:
            if kind == "saved":
                loaded = datasets.load_from_disk(source)
            elif kind == "hub":
                loaded, revision = load_from_hub(str(self.path), self.config, self.revision)
            elif self.config or Path(source, "README.md").exists():
                loaded = datasets.load_dataset(source, self.config)
            else:  # every file, not only those whose names look like splits
                loaded = datasets.load_dataset(source, data_files="**")
        except UsageError:
            raise
        except (OSError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
            reason = " ".join(str(error.__cause__ or error).splitlines()[:2])
            hint = " task.config names one." if "config" in reason.lower() else ""
            raise UsageError(f"Cannot load {source} as a data set: {reason}{hint}") from error
        splits = loaded.values() if isinstance(loaded, dict) else [loaded]
        joined = pa.concat_tables(
            [split.with_format("arrow")[:] for split in splits], promote_options="permissive"
        )
        table = self._from_arrow(str(self.path), ds.dataset(joined), columns)
        table.revision = revision
        return table

    def _from_arrow(self, name: str, dataset: ds.Dataset, columns: Columns) -> RawTable:
        header = dataset.schema.names
        places = columns.locate(name, header)
        require_values(
            name, dataset.count_rows() * len(places.keys() - {*columns.time, *columns.axes}), self.max_values
        )
        arrow = dataset.to_table([header[i] for i in places.values()])
        numbers = pd.RangeIndex(1, arrow.num_rows + 1)
        frame = arrow.to_pandas(ignore_metadata=True).set_axis(list(places), axis=1).set_axis(numbers)
        headers, origin = {key: header[i] for key, i in places.items()}, Origin(schema=dataset.schema)
        table = RawTable(name, frame, headers, originals=dict(frame.items()), origin=origin)
        if columns.whole:
            table.untouched = _exact_frame(arrow).set_axis(list(places), axis=1).set_axis(numbers)
        return table


def _exact_frame(arrow: pa.Table) -> pd.DataFrame:
    """In the types that pandas saved, but with its index as columns. Integers stay so beside blanks."""
    if saved := arrow.schema.pandas_metadata:
        arrow = arrow.replace_schema_metadata(
            {"pandas": json.dumps(saved | {"index_columns": [], "column_indexes": []})}
        )
    frame = arrow.to_pandas(integer_object_nulls=True)
    for place, column in enumerate(arrow.columns):
        if pa.types.is_integer(column.type) and frame.dtypes.iloc[place] == np.dtype(object):
            nullable = pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
            frame.isetitem(place, nullable)
    return frame


def _kind_of(path: Path) -> str | None:
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in COMPRESSIONS]
    return KINDS.get(suffixes[-1]) if suffixes else None


def _is_parquet(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(4) == b"PAR1"
