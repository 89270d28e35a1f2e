"""Filling a table's gaps changes no other cell, and leaves no step out."""

import csv
import datetime
import decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from impute_samples import LONG, filled, filled_file, levels, long_form

from tdtrain.errors import UsageError
from tdtrain.tasks import Impute

SEEDS = given(seed=st.integers(0, 10**6))
FEW = settings(max_examples=3)
TEXTS = [
    "007",
    "=1+1",
    "-0,13",
    "+49 30 1",
    "@you",
    " lead",
    "a;b",
    'say "x"',
    "NA",
    "1e5",
    "größer",
    "#N/A",
    "-",
]
KEYS = {"time": "t", "axes": "site", "target": "level", "anchor": "linear"}
CLOCK_CHANGES = ["2021-03-27 06:00", "2021-10-30 06:00"]


def whole_table(rng, zone=None):
    """Two series of 40 hours, over a change of the clocks, with a column of each awkward kind."""
    times = pd.date_range(str(rng.choice(CLOCK_CHANGES)), periods=40, freq="h", tz=zone)
    table = pd.MultiIndex.from_product([times, ["01", "b"]], names=["t", "site"]).to_frame(index=False)
    n = len(table)
    return table.assign(
        level=rng.normal(size=n),
        record=2**60 + np.arange(n),
        small=rng.integers(9, size=n, dtype="uint8"),
        digits=rng.random(n) / 3,
        single=rng.random(n, "float32"),
        flag=rng.random(n) < 0.5,
        text=rng.choice(TEXTS, n).tolist(),
        kind=pd.Categorical(rng.choice(["low", "high"], n), ["low", "unused", "high"], ordered=True),
        count=pd.array(rng.choice([None, 2**60 + 1, 3], n).tolist(), "Int64"),
        seen=pd.Timestamp("2020-01-01 12:00") + pd.to_timedelta(rng.integers(99, size=n), "D"),
    )


def with_gaps(table, rng):
    """Some values blank and some rows absent, among them one of the hours at which the clocks change."""
    inner = np.arange(2, len(table) - 2)
    absent = np.union1d(rng.choice(inner, 8), [42, 43])
    return table.assign(level=table["level"].mask(table.index.isin(rng.choice(inner, 8)))).drop(index=absent)


def assert_whole(found, truth, gappy):
    """`gappy` has the row numbers of `truth`."""
    found = found.sort_values(["t", "site"], ignore_index=True)
    pd.testing.assert_frame_equal(found[["t", "site"]], truth[["t", "site"]])
    assert list(found) == list(truth) and found["level"].notna().all()
    others = gappy.columns.drop(["t", "site", "level"])
    assert found.drop(gappy.index)[others].isna().all(axis=None)
    restored = found.loc[gappy.index].assign(level=found["level"].where(gappy["level"].notna()))
    nullable = {"record": "Int64", "small": "UInt8", "flag": "boolean"}
    pd.testing.assert_frame_equal(restored, gappy.astype(nullable), check_exact=True)


@pytest.mark.parametrize("index", [[], ["t"], ["site", "t"], ["record"], ["t", "text"]])
@FEW
@SEEDS
def test_a_frame(index, seed):
    truth = whole_table(rng := np.random.default_rng(seed), "Europe/Berlin")
    gappy = with_gaps(truth, rng)
    data = gappy.iloc[:: rng.choice([1, -1])]
    data = data.set_index(index) if index else data
    found = filled(Impute(data, **KEYS))
    assert found.index.names == data.index.names and found.columns.equals(data.columns)
    found = found.reset_index(drop=not index)[list(truth)]
    assert found["t"].is_monotonic_increasing or found["t"].is_monotonic_decreasing
    assert_whole(found, truth, gappy)


@FEW
@SEEDS
def test_parquet(tmp_path_factory, seed):
    truth = whole_table(rng := np.random.default_rng(seed), "Europe/Berlin")
    gappy = with_gaps(truth, rng)
    gappy.set_index("t").to_parquet(path := tmp_path_factory.mktemp("in") / "in.parquet")
    out = filled_file(Impute(path, **KEYS), "out.parquet")
    assert pd.read_parquet(out).index.name == "t"
    assert_whole(pd.read_parquet(out).reset_index(), truth, gappy)
    assert pq.read_schema(out).equals(pq.read_schema(path))


def test_parquet_that_pandas_did_not_write(tmp_path):
    table = pa.Table.from_pandas(long_form(levels()).dropna(), preserve_index=False)
    cells = {
        "record": pa.array([2**60 + 1, None]),
        "price": pa.array([decimal.Decimal("1.10"), None], pa.decimal128(20, 4)),
        "parts": pa.array([[2**60 + 1, None], []]),
        "tags": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
        "date": pa.array([datetime.date(1500, 1, 1), None]),
    }
    for name, values in cells.items():
        table = table.append_column(name, values.take(np.arange(len(table)) % 2))
    pq.write_table(table.replace_schema_metadata({"maker": "us"}), path := tmp_path / "in.parquet")
    found = pq.read_table(filled_file(Impute(path, **LONG, mark=True), "out.parquet"))
    assert (
        found.filter(~found["level_filled"].to_numpy())
        .drop_columns("level_filled")
        .equals(pq.read_table(path))
    )
    assert len(found) == 480 and found.schema.metadata[b"maker"] == b"us"


@pytest.mark.parametrize(
    ("separator", "point", "encoding", "zone"),
    [(",", ".", "utf-8-sig", "offsets"), (";", ",", "cp1252", "named"), ("\t", ".", "utf-16", None)],
)
@FEW
@SEEDS
def test_text(tmp_path_factory, separator, point, encoding, zone, seed):
    truth = whole_table(rng := np.random.default_rng(seed), zone and "Europe/Berlin")
    truth["t"] = truth["t"].astype(str) if zone == "offsets" else truth["t"].dt.strftime("%d.%m.%Y %H:%M")
    gappy, path = with_gaps(truth, rng), tmp_path_factory.mktemp("in") / "in.csv"
    headers = [*gappy.columns[:-3], "", "text", "=x"]
    gappy.set_axis(headers, axis=1).to_csv(path, sep=separator, decimal=point, encoding=encoding, index=False)
    keys = {
        "timezone": "Europe/Berlin" if zone == "named" else None,
        "encoding": encoding.removesuffix("-sig"),
    }
    out = filled_file(Impute(path, **KEYS, **keys), "out.csv")
    old, new = (
        list(csv.reader(file.read_text(encoding).splitlines(), delimiter=separator)) for file in (path, out)
    )
    assert out.read_bytes()[:3] == path.read_bytes()[:3]
    assert sorted(row[:2] for row in new[1:]) == sorted(truth[["t", "site"]].to_numpy().tolist())
    assert np.isfinite([float(row[2].replace(point, ".")) for row in new[1:]]).all()
    for before, after in zip(old, [row for row in new if row[3]], strict=True):
        assert after == [*before[:2], before[2] or after[2], *before[3:]]


@FEW
@SEEDS
def test_a_workbook(tmp_path_factory, seed):
    gappy = with_gaps(truth := whole_table(rng := np.random.default_rng(seed)), rng)
    book = openpyxl.Workbook()
    book.active.append(["Notes", 1.5])
    sheet = book.create_sheet("data")
    for row in [
        ["Levels"],
        list(gappy),
        *gappy.astype(object).where(gappy.notna(), None).to_numpy().tolist(),
        ["Source: us"],
    ]:
        sheet.append([value.item() if isinstance(value, np.generic) else value for value in row])
    for row in sheet.iter_rows(min_row=3, max_row=2 + len(gappy)):
        row[3].value, row[3].data_type, row[8].data_type = str(row[3].value), "n", "s"
        row[5].value, row[5].data_type, row[4].number_format = repr(row[5].value), "n", "000"
    book.save(path := tmp_path_factory.mktemp("in") / "in.xlsx")
    old, new = map(openpyxl.load_workbook, (path, filled_file(Impute(path, **KEYS, mark=True), "out.xlsx")))
    assert new.sheetnames == old.sheetnames and list(new["Sheet"].values) == [("Notes", 1.5)]
    rows = list(new["data"].rows)
    assert sorted((row[0].value, row[1].value) for row in rows[2:-1]) == list(
        zip(truth["t"], truth["site"], strict=True)
    )
    assert all(isinstance(row[2].value, float) for row in rows[2:-1])
    assert sum(row[-1].value for row in rows[2:-1]) == len(truth) - gappy["level"].count()
    for before, after in zip(
        old["data"].rows, [row for row in rows if row[3].value or not row[1].value], strict=True
    ):
        for cell, same in zip(before, after, strict=False):
            if cell.value is not None or cell.column != 3:
                assert (same.value, same.data_type, same.number_format) == (
                    cell.value,
                    cell.data_type,
                    cell.number_format,
                )


def test_a_workbook_with_times_across_and_merged_labels(tmp_path):
    book = openpyxl.Workbook()
    years = [year for year in range(1950, 1990) if year != 1960]
    book.active.append(["land", "site", *years, "remark"])
    for site in range(3):
        book.active.append(["x", site, *(year + site for year in years), "fine"])
    book.active.merge_cells("A2:A4")
    book.save(path := tmp_path / "in.xlsx")
    found = pd.read_excel(filled_file(Impute(path, axes=["land", "site"], anchor="linear"), "out.xlsx"))
    assert list(found) == ["land", "site", *range(1950, 1990), "remark"] and (found["remark"] == "fine").all()
    np.testing.assert_allclose(found.iloc[:, 2:-1], np.add.outer(range(3), range(1950, 1990)))


def test_formulas_that_new_rows_would_break_are_refused(tmp_path):
    def workbook(table):
        with pd.ExcelWriter(path := tmp_path / "in.xlsx") as book:
            table.to_excel(book, sheet_name="data")
            pd.DataFrame({"total": ["=SUM(data!B2:B121)"]}).to_excel(book, sheet_name="sums")
        return Impute(path, time="day")

    assert openpyxl.load_workbook(filled_file(workbook(levels()), "a.xlsx"))["sums"]["B2"].value[:4] == "=SUM"
    with pytest.raises(UsageError, match="formulas without results, from cell B2"):
        filled_file(workbook(levels().drop(levels().index[5])), "b.xlsx")


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("parquet", "xlsx"),
        ("parquet", "csv"),
        ("xlsx", "parquet"),
        ("xlsx", "csv"),
        ("csv", "parquet"),
        ("csv", "xlsx"),
    ],
)
def test_another_format_keeps_digits_and_text(tmp_path, source, target):
    gappy = with_gaps(whole_table(rng := np.random.default_rng(0)), rng).assign(text="-0,13", code="007")
    path = tmp_path / f"in.{source}"
    if source == "xlsx":  # which holds 15 digits
        gappy = gappy.assign(record=gappy["record"].astype(str), digits=gappy["digits"].round(15))
    getattr(gappy, "to_excel" if source == "xlsx" else f"to_{source}")(path, index=False)
    out = filled_file(Impute(path, **KEYS), f"out.{target}")
    read = {"xlsx": pd.read_excel, "csv": pd.read_csv}.get(target)
    found = (read(out, dtype=object) if read else pd.read_parquet(out)).dropna(subset="record")
    assert list(map(int, found["record"])) == list(map(int, gappy["record"]))
    assert list(map(float, found["digits"])) == gappy["digits"].tolist()
    assert {*found["text"], *found["code"]} == {"-0,13", "007"}


def test_text_that_was_no_formula_does_not_become_one(tmp_path):
    levels().assign(remark="=1+1").to_parquet(path := tmp_path / "in.parquet")
    task = Impute(path, time="day")
    assert set(pd.read_csv(filled_file(task, "out.csv"))["remark"]) == {"'=1+1"}
    assert openpyxl.load_workbook(filled_file(task, "out.xlsx")).active["E2"].data_type == "s"


def test_a_frame_keeps_its_labels_and_its_rows_without_values():
    across = levels().set_axis([f"X{year}" for year in range(1900, 2020)]).T.rename_axis(columns=None)
    across.loc["e"] = np.nan
    found = filled(Impute(across.drop(columns="X1950"), axes="site", anchor="linear"))
    expected = across.assign(X1950=np.nan).interpolate(axis=1)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-6)
    wide = levels().set_axis(pd.MultiIndex.from_product([["x", "y"], [1, 2]], names=["line", "n"]), axis=1)
    wide.attrs["unit"] = "m"
    found = filled(Impute(wide, time="day", mark=True))
    assert list(found)[:5] == [*wide, ("x", "1_filled")] and found.columns.names == ["line", "n"]
    assert found.attrs == wide.attrs and found.index.freq == wide.index.freq


def test_long_ids_in_a_wide_table_are_no_series():
    wide = levels().assign(record=2**60 + np.arange(120)).drop(levels().index[5])
    found = filled(Impute(wide, time="day"))
    assert found["record"].dropna().tolist() == wide["record"].tolist() and len(found) == 120


def test_rows_that_are_steps_without_a_header(tmp_path):
    levels()[["a"]].to_csv(path := tmp_path / "in.csv", header=False, index=False)
    found = np.loadtxt(filled_file(Impute(path, time="index", header=False, anchor="linear"), "out.csv"))
    np.testing.assert_allclose(found, levels()["a"].interpolate(), rtol=1e-6)
    frame = levels().reset_index(drop=True).assign(remark="fine")
    frame.iloc[7, :4] = np.nan
    frame.reset_index(drop=True).to_csv(path, index=False)
    found = filled(Impute(path, time="index", target=list("abcd")))
    assert len(found) == 120 and found.notna().all(axis=None)


def test_files_with_their_columns_in_another_order(tmp_path):
    table = long_form(levels()).assign(x="ex", y="why")
    table[:240].to_csv(tmp_path / "1.csv", index=False)
    table.iloc[240:, ::-1].to_csv(tmp_path / "2.csv", index=False)
    found = filled(Impute(tmp_path, **LONG))
    assert found[["x", "y"]].drop_duplicates().to_numpy().tolist() == [["ex", "why"]]


def test_a_lone_row_in_the_repeated_hour_takes_its_place_from_the_order():
    times = pd.date_range("2021-10-30 20:00", periods=60, freq="15min", tz="Europe/Berlin")
    table = pd.DataFrame({"t": times.tz_localize(None), "level": np.arange(60.0)})
    found = filled(Impute(table.drop(index=[26, 27]), time="t", timezone="Europe/Berlin", anchor="linear"))
    pd.testing.assert_frame_equal(found, table, rtol=1e-5)
