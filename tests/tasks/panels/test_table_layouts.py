"""Every layout and format of one table gives the same panel."""

import datetime as dt
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from panel_samples import KEYS, assert_same_panel, forecast, units, untrained

from tdtrain.errors import UsageError
from tdtrain.tasks import Table

LONG = units()
ACROSS = LONG.pivot(index="shop", columns="day", values="units")


def saved(path, table):
    if isinstance(table, str):
        path.write_text(table)
    else:
        {".csv": table.to_csv, ".xlsx": table.to_excel, ".parquet": table.to_parquet}[path.suffix](
            path, index=False
        )
    return path


def workbook(path, rows, merged=(), formats=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(list(row))
    for cells in merged:
        book.active.merge_cells(cells)
    for column, number_format in formats:
        for cell in book.active[column]:
            cell.number_format = number_format
    book.save(path)
    return path


@pytest.mark.slow
@settings(max_examples=5, derandomize=True, deadline=None, database=None)
@given(
    shops=st.lists(
        st.sampled_from(["007", "7", "NA", "a b", "é", "x,y", "10", "2020"]),
        min_size=2,
        max_size=4,
        unique=True,
    ),
    alias=st.sampled_from(["h", "D", "B", "W", "MS", "QE"]),
    seed=st.integers(0, 1000),
)
def test_long_and_wide_in_every_format(tmp_path_factory, shops, alias, seed):
    folder, rng = tmp_path_factory.mktemp("forms"), np.random.default_rng(seed)
    long = units(pd.date_range("2020-01-01", periods=12, freq=alias), shops, seed)
    long = long.drop(rng.choice(long.index[4:-4], 3)).sample(frac=1, random_state=seed)
    down = long.pivot(index="day", columns="shop", values="units")[shops].reset_index()
    across = long.pivot(index="shop", columns="day", values="units").reset_index()
    for name, (table, keys) in {
        "long": (long, KEYS),
        "down": (down, {"time": "day"}),
        "across": (across, KEYS),
    }.items():
        assert_same_panel(Table(table, **keys), long)
        for suffix in (".csv", ".xlsx", ".parquet"):
            named = table.rename(columns=str) if suffix == ".parquet" else table
            assert_same_panel(Table(saved(folder / f"{name}{suffix}", named), **keys), long)


def test_a_column_for_each_series(tmp_path, caplog):
    wide = ACROSS.T[["c", "a", "b"]].assign(remark="fine", empty=np.nan).reset_index()
    wide.to_csv(tmp_path / "wide.csv")  # with pandas' row numbers, which are no series
    task = Table(tmp_path / "wide.csv", time="day", anchor="persistence")
    assert_same_panel(task, LONG)
    assert "of text or ids: 'remark', 'empty'" in caplog.text
    assert forecast(task).to_numpy().tolist() == [["2022-05-01", *wide.loc[39, ["c", "a", "b"]]]]
    assert list(forecast(task, wide[["day", "b", "c"]])) == ["day", "b", "c"]
    assert "get no forecast: a." in caplog.text
    assert forecast(task, wide.assign(z=1.5))["z"].tolist() == [1.5]
    wide.astype({"a": object}).replace({wide["a"][3]: "closed"}).to_csv(tmp_path / "wide.csv")
    with pytest.raises(UsageError, match=r"'closed'.*task\.missing"):
        task.read()


@pytest.mark.slow
@pytest.mark.parametrize("header", ["{}", "{0} [YR{0}]", "X{}", "{} "])
def test_an_export_of_a_statistics_office(tmp_path, caplog, header):
    long = units(range(1990, 2020), ["Chad", "Korea, Rep."])
    years = ",".join(f'"{header.format(year)}"' for year in range(1988, 2023))
    lines = [
        *('"Data Source","Indicators",', "", '"Last Updated Date","2024-06-28",', ""),
        f'"Country Name","ISO3","Indicator",{years},',
        *(
            f'"{name}","{name[:3]}","GDP",..,,{",".join(map(str, rows["units"]))},,..,,'
            for name, rows in long.groupby("shop")
        ),
        '"Nowhere","NOW","GDP"' + "," * 36,
        *("", "Source: the national accounts of 2024"),
    ]
    keys = {"time": "year", "axes": ["Country Name"], "target": "gdp"}
    task = Table(saved(tmp_path / "gdp.csv", "\n".join(lines)), **keys)
    assert_same_panel(task, long)
    assert forecast(task).iloc[1, :2].to_dict() == {"year": 2020, "Country Name": "Korea, Rep."}
    assert all(each in caplog.text for each in ("'ISO3', 'Indicator'", "no values under", "rows 8, 10"))


def test_times_for_headers_keep_their_type_and_need_no_names():
    task = Table(ACROSS.T.to_period("M").T, axes="shop")
    assert forecast(task).iloc[0, :2].to_dict() == {"time": pd.Period("2022-05"), "shop": "a"}
    long = LONG.rename(columns={"day": "time", "units": "value"})
    np.testing.assert_array_equal(forecast(task, long)["value"], forecast(task)["value"])


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}])
def test_no_header(tmp_path, options):
    LONG.to_csv(tmp_path / "a.csv", header=False, index=False, **options)
    with pytest.raises(UsageError, match="by number, from 0"):
        Table(tmp_path / "a.csv", **KEYS).read()
    assert_same_panel(Table(tmp_path / "a.csv", time=0, axes=1, target=2), LONG)


@pytest.mark.parametrize("name", ["index", "__index_level_0__"])
def test_a_saved_index(tmp_path, name):
    ACROSS.T.rename_axis(None).to_parquet(tmp_path / "a.parquet")
    assert list(forecast(Table(tmp_path / "a.parquet", time=name))) == [name, "a", "b", "c"]


def test_bare_numbers_are_a_row_for_each_step(tmp_path):
    np.savetxt(tmp_path / "a.txt", ACROSS.T, "%.2f", ",")
    np.testing.assert_array_equal(Table(tmp_path / "a.txt", time="index").panel.values[:, 0], ACROSS.T)
    np.savetxt(tmp_path / "a.txt", ACROSS.T.round(), "%d", ",")
    assert Table(tmp_path / "a.txt", time="index", header=False).panel.calendar.length == 40


def test_monash_tsf(tmp_path):
    long = LONG.drop([0, 3, 31])
    lines = [
        *(
            "# A remark",
            "@relation shops",
            "@attribute series_name string",
            "@attribute start_timestamp date",
        ),
        *("@frequency monthly", "@missing true", "@data"),
    ]
    for shop, series in long.pivot(index="day", columns="shop", values="units").items():
        series = series[series.first_valid_index() :]
        lines.append(
            f"{shop}:{series.index[0]:%Y-%m-%d %H-%M-%S}:{','.join(map(str, series)).replace('nan', '?')}"
        )
    task = Table(saved(tmp_path / "shops.tsf", "\n".join(lines)))
    assert_same_panel(task, long)
    assert list(forecast(task)) == ["time", "series_name", "value"]


@pytest.mark.parametrize("name", ["parts", "parts.parquet"])
def test_partitioned_parquet(tmp_path, name):
    long = units(shops=["007", "7", "a/b c"])
    parts = long.assign(year=long["day"].dt.year, month=long["day"].dt.month).drop(columns="day")
    parts.to_parquet(tmp_path / name, partition_cols=["shop", "year"])
    (tmp_path / name / "_SUCCESS").touch()
    task = Table(tmp_path / name, **KEYS | {"time": ["year", "month"]})
    assert_same_panel(task, long)
    assert forecast(task).iloc[0, :3].tolist() == [2022, 5, "007"]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_a_folder_or_glob_of_tables(tmp_path, caplog, suffix):
    long = units(shops=["007", "NA"])
    for name, rows in {"train": long[:20], "other, 2 [a]": long[20:50], "test": long[50:]}.items():
        saved(tmp_path / f"{name}{suffix}", rows)
    (tmp_path / "notes.txt").write_text("about the shops")
    for path in (tmp_path, tmp_path / f"*{suffix}"):
        assert_same_panel(Table(path, **KEYS), long)
    assert "'notes.txt'" in caplog.text


def test_a_mistake_in_one_of_several_files_is_placed(tmp_path):
    saved(tmp_path / "a.csv", LONG[:60])
    saved(tmp_path / "b.csv", LONG[60:].astype({"units": object}).replace({LONG["units"][61]: "shut"}))
    with pytest.raises(UsageError, match=r"'shut'.*row 3 of .*b\.csv"):
        Table(tmp_path, **KEYS).read()


def test_a_number_cell_is_a_number_whatever_the_decimal_mark(tmp_path):
    long = LONG.assign(units=LONG["units"] + 0.001)
    typed = long.astype({"units": object})
    typed.loc[5, "units"] = f"{long['units'][5]:.3f}".replace(".", ",")
    exact = long.assign(units=[Decimal(f"{each:.3f}") for each in long["units"]])
    for source in (saved(tmp_path / "a.xlsx", typed), typed, saved(tmp_path / "a.parquet", exact)):
        assert_same_panel(Table(source, **KEYS, decimal="comma"), long)


def test_later_numbers_are_read_with_the_mark_of_training(tmp_path):
    LONG.to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    LONG.assign(units="21,125").to_csv(tmp_path / "b.csv", sep=";")
    assert (
        forecast(Table(tmp_path / "a.csv", **KEYS, anchor="mean"), tmp_path / "b.csv")["units"][0] == 21.125
    )


@pytest.mark.parametrize(
    "clock",
    [
        pd.Timestamp.time,
        lambda time: dt.timedelta(hours=time.hour),
        lambda time: time.hour,
        "{:%H:%M}".format,
    ],
)
def test_excel_with_date_and_time_apart(tmp_path, clock):
    long = units(pd.date_range("2023-03-01", periods=60, freq="h"))
    rows = [(day.date(), clock(day), shop, value) for day, shop, value in long.to_numpy()]
    path = workbook(tmp_path / "a.xlsx", [("Date", "Hour", "shop", "units"), *rows])
    task = Table(path, **KEYS | {"time": ["Date", "Hour"]})
    assert_same_panel(task, long)
    Table.predict_file(*untrained(task), path, tmp_path / "b.xlsx")
    date, hour, *_ = openpyxl.load_workbook(tmp_path / "b.xlsx").active[2]
    assert (date.value, hour.value) in [(dt.datetime(2023, 3, 3), each) for each in (dt.time(12), 12)]


def test_excel_with_merged_cells_and_padded_labels(tmp_path):
    rows = [(day, int(shop), value) for day, shop, value in units(shops=["007", "010"]).to_numpy()]
    merged = [f"A{row}:A{row + 1}" for row in range(2, 82, 2)]
    path = workbook(tmp_path / "a.xlsx", [list(LONG), *rows, ("Total", None, 1)], merged, [("B", "000")])
    assert_same_panel(Table(path, **KEYS), units(shops=["007", "010"]))


def test_excel_errors_and_a_statisticians_dots_are_missing(tmp_path):
    marked = LONG.astype({"units": object})
    marked.loc[[4, 5, 6], "units"] = ["#DIV/0!", "..", ":"]
    assert_same_panel(
        Table(workbook(tmp_path / "a.xlsx", [list(LONG), *marked.to_numpy()]), **KEYS), LONG.drop([4, 5, 6])
    )


def test_a_workbook_that_unzips_past_the_limit(tmp_path):
    with (
        patch("tdtrain.tasks.panels.tables.workbooks.SHEET_BYTES", 1000),
        pytest.raises(UsageError, match="Save it as CSV"),
    ):
        Table(saved(tmp_path / "a.xlsx", LONG), **KEYS).read()


def test_excel_formulas_without_results_are_refused(tmp_path):
    path = workbook(tmp_path / "a.xlsx", [list(LONG), *LONG.to_numpy(), (dt.date(2022, 5, 1), "a", "=C2*2")])
    with pytest.raises(UsageError, match="formulas without results, from cell C122"):
        Table(path, **KEYS).read()


@pytest.mark.parametrize("spelling", ["%d.%m.%Y", "%b %Y", "%Y%m%d"])
def test_dates_in_a_workbook_are_date_cells(tmp_path, spelling):
    path = saved(tmp_path / "a.csv", LONG.assign(day=LONG["day"].dt.strftime(spelling)))
    Table.predict_file(*untrained(Table(path, **KEYS, dayfirst=True)), path, tmp_path / "b.xlsx")
    cell = openpyxl.load_workbook(tmp_path / "b.xlsx").active["A2"]
    assert (cell.is_date, cell.value) == (True, dt.datetime(2022, 5, 1))


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".csv.xz", ".xlsx", ".parquet"])
def test_a_truncated_file_is_refused(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    LONG.to_csv(path, index=False) if "csv" in suffix else saved(path, LONG)
    path.write_bytes(path.read_bytes()[: -7 if suffix == ".csv" else -40])
    with pytest.raises(UsageError, match=r"cut short|Cannot read"):
        Table(path, **KEYS).read()


def test_a_last_number_that_may_be_cut_is_noted(tmp_path, caplog):
    Table(saved(tmp_path / "a.csv", LONG.to_csv(index=False)[:-5]), **KEYS).read()
    assert "Was it cut short?" in caplog.text


def test_a_key_for_another_kind_of_source_is_not_ignored(tmp_path, caplog):
    with pytest.raises(UsageError, match=r"task\.revision has no meaning"):
        Table(saved(tmp_path / "a.csv", LONG), **KEYS, revision="v2").read()
    with pytest.raises(UsageError, match=r"task\.sheet has no meaning for a data frame"):
        Table(LONG, **KEYS, sheet="one").read()


@pytest.fixture
def hub():
    """The client's two calls, with their real signatures."""
    import datasets

    splits = {"2019": LONG[:36], "later": LONG[36:]}
    loaded = datasets.DatasetDict({name: datasets.Dataset.from_pandas(rows) for name, rows in splits.items()})
    with (
        patch(
            "huggingface_hub.HfApi.dataset_info", autospec=True, return_value=SimpleNamespace(sha="ab" * 20)
        ) as info,
        patch("datasets.load_dataset", autospec=True, return_value=loaded) as load,
    ):
        yield info, load


def test_a_hub_id_with_a_config_and_a_revision(hub):
    info, load = hub
    task = Table("someone/shops", **KEYS, config="monthly", revision="v2")
    assert_same_panel(task, LONG)
    assert info.call_args.kwargs == {"revision": "v2"}
    load.assert_called_once_with("someone/shops", "monthly", revision="ab" * 20)
    assert task.description.facts["revision"] == "ab" * 20


def test_offline_a_copy_of_another_revision_is_refused(hub):
    hub[0].side_effect = ConnectionError
    assert_same_panel(Table("someone/shops", **KEYS), LONG)
    with pytest.raises(UsageError, match=r"task\.revision=v2"):
        Table("someone/shops", **KEYS, revision="v2").read()


def test_a_local_folder_is_read_whole_and_reported_to_nobody(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "json").mkdir()  # the name of one of the library's builders
    for name, rows in {"train": LONG[:30], "rest": LONG[30:]}.items():
        rows.astype({"day": str}).to_json(tmp_path / "json" / f"{name}.jsonl", orient="records", lines=True)
    with patch("datasets.load.increase_load_count") as count:
        assert_same_panel(Table("json", **KEYS), LONG)
    count.assert_not_called()
