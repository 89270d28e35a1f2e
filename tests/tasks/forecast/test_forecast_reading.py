"""A table as people save it gives the clean table's result, or a message that names the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest
from forecast_samples import COLUMNS, sales, task_of

from tdtrain.errors import UsageError
from tdtrain.tasks.forecast.table import Table

CLEAN = sales(steps=20)
TEXT = CLEAN.to_csv(index=False)
VALUES = CLEAN.pivot(index="date", columns="shop", values="sales").to_numpy()


def assert_clean(task):
    assert task.panel.index.axes == {"shop": ["a", "b", "c"]}
    assert task.panel.calendar.span(range(task.panel.calendar.length)) == "2021-01-04 to 2021-01-23"
    np.testing.assert_array_equal(task.panel.values[..., 0], VALUES)


FORMS = {
    "shuffled": CLEAN.sample(frac=1, random_state=0).to_csv(index=False),
    "blank rows": TEXT.replace("\n", "\n\n,,\n"),
    "title": 'Sales, by shop\n"Printed on Monday"\n\n' + TEXT,
    "BOM": "\ufeff" + TEXT,
    "CRLF": TEXT.replace("\n", "\r\n"),
    "semicolons": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "header": TEXT.replace("date,shop,sales", " DATE , Shop,Sales "),
    "other columns": CLEAN.assign(note="fine, thanks").to_csv(),
    "currency": CLEAN.assign(sales=CLEAN["sales"].map("${:.2f}".format)).to_csv(index=False),
    "per cent": CLEAN.assign(sales=CLEAN["sales"].map("{} %".format)).to_csv(index=False),
    "units": TEXT.replace("sales\n", "sales\n,,EUR\n"),
    "total and remark": TEXT + "Total,,5\n,All shops,5\n\nSource: the tills\n",
    "invisible letter": TEXT.replace(",a,", ",a\u200b,", 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_text_files(tmp_path, form):
    assert_clean(task_of(tmp_path, FORMS[form]))


def test_compressed_file_with_brackets_in_its_name(tmp_path):
    assert_clean(task_of(tmp_path, gzip.compress(TEXT.encode()), "h[1].csv.gz"))


def test_an_unnamed_first_column_is_the_index(tmp_path):
    assert_clean(task_of(tmp_path, CLEAN.set_index("date").rename_axis(None).to_csv(), time="index"))


def test_yes_and_no_are_one_and_zero(tmp_path):
    task = task_of(tmp_path, CLEAN.assign(open=CLEAN["shop"] == "b"), covariates="open")
    assert (task.panel.values[..., 1] == [0, 1, 0]).all()


def test_parquet(tmp_path):
    assert_clean(task_of(tmp_path, CLEAN.set_index("date").to_parquet(), "data.parquet"))


def test_workbook_with_a_title_on_its_second_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame({"About": ["nothing"]}).to_excel(book, sheet_name="notes")
        CLEAN.to_excel(book, sheet_name="data", index=False, startrow=2)
    assert_clean(Table(path=str(tmp_path / "data.xlsx"), **COLUMNS))


def test_saved_dataset_with_its_splits_joined(tmp_path):
    import datasets

    parts = {"train": CLEAN[:30], "test": CLEAN[30:]}
    splits = {name: datasets.Dataset.from_pandas(rows) for name, rows in parts.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert_clean(Table(path=str(tmp_path / "saved"), **COLUMNS))


def test_labels_keep_their_spelling(tmp_path):
    task = task_of(tmp_path, sales(shops=("NA", "007", "7")))
    assert task.panel.index.axes == {"shop": ["007", "7", "NA"]}


def test_labels_that_look_alike_and_rows_left_out_are_named(tmp_path, caplog):
    text = sales(shops=("Co", "b", "CO")).to_csv(index=False) + "Total,,5\n"
    assert task_of(tmp_path, text).panel.index.axes == {"shop": ["CO", "Co", "b"]}
    notes = caplog.text
    assert "['Co', 'CO'] are different labels" in notes
    assert "row 182 of data.csv" in notes


def test_numeric_labels_are_ordered_by_value(tmp_path):
    assert task_of(tmp_path, sales(shops=(10, 9, 100))).panel.index.axes == {"shop": ["9", "10", "100"]}


def test_a_first_decimal_after_many_integers(tmp_path):
    text = "date,shop,sales\n" + "".join(f"{i},a,{i}\n" for i in range(10_001)) + "10001,a,0.5\n"
    assert task_of(tmp_path, text).panel.values[-2:].ravel().tolist() == [10_000, 0.5]


def test_a_missing_row_is_no_zero(tmp_path):
    rows = [f"{day},a,{day}" for day in range(10)] + ["0,b,10"]
    task = task_of(tmp_path, "\n".join(["date,shop,sales", *rows]), context=1)
    assert task.preprocessor.scales.mean[1, 0] == 10
    assert all(batch.y[:, 1].isnan().all() for batch in task.batches("train", 8))


def test_a_nested_axis_takes_no_room(tmp_path):
    table = sales(shops=list("abcd")).assign(town=lambda rows: np.where(rows["shop"] < "c", "x", "y"))
    task = task_of(tmp_path, table, axes=["town", "shop"])
    assert (task.description.lattice.names, task.description.lattice.shape) == (("shop",), (4,))
    assert task.panel.values.shape == (60, 4, 1)


def test_several_targets_are_an_axis_and_may_be_absent(tmp_path):
    table = sales().assign(visits=lambda rows: rows["sales"].where(rows["shop"] != "b"))
    lattice = task_of(tmp_path, table, target=["sales", "visits"]).description.lattice
    assert lattice.names == ("shop", "target")
    assert lattice.mask.int().tolist() == [[1, 1], [1, 0], [1, 1]]


ROWS = "date,shop,sales\n2021-01-13,a,1\n2021-01-14,a,{}\n"
DOUBTS = {
    "day or month": (
        "date,shop,sales\n01/02/2021,a,1\n02/02/2021,a,2\n",
        "task.dayfirst",
        {"dayfirst": True},
        2,
    ),
    "text": (
        ROWS.format("closed"),
        "'sales'.*'closed'.*row 3.*task.missing",
        {"missing": ["closed"]},
        np.nan,
    ),
    "encoding": (
        ROWS.format("2\n2021-01-13,é,1").encode("cp1252"),
        "row 4.*task.encoding",
        {"encoding": "cp1252"},
        2,
    ),
    "duplicate": (
        ROWS.format("2\n2021-01-14,a,4"),
        "'a', in rows 3, 4.*task.duplicates",
        {"duplicates": "mean"},
        3,
    ),
    "to be summed": (ROWS.format("2\n2021-01-14,a,4"), "task.axes", {"duplicates": "sum"}, 6),
    "comma": (ROWS.format('"1,234"'), "'1,234' .row 3.*task.decimal", {"decimal": "comma"}, 1.234),
    "thousands": (ROWS.format('"1,234"'), "task.decimal", {"decimal": "point"}, 1234),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_doubt_is_named_and_its_option_settles_it(tmp_path, doubt):
    text, message, option, last_value = DOUBTS[doubt]
    with pytest.raises(UsageError, match=message):
        task_of(tmp_path, text).read()
    np.testing.assert_equal(task_of(tmp_path, text, **option).panel.values[-1, 0, 0], last_value)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        ("date,shop,sales\n", {}, "no rows"),
        (TEXT, {"target": "sale"}, "no column 'sale'. Did you mean 'sales'"),
        (TEXT, {"time": None}, "Set task.time"),
        (TEXT, {"axes": None, "target": "shop"}, "holds text.*task.axes"),
        (TEXT, {"covariates": "sales"}, "named twice"),
        (TEXT + ",a,5\n", {}, "no time.*row 62"),
        (TEXT + "Total,,5\n2021-01-24,a,1\n", {}, "'Total'.*row 62"),
        (TEXT + "2021-01-24,,5\n", {}, "no label in row 62"),
        (TEXT + "2021-01-24,a,1,5\n", {}, "Row 62.*more fields"),
        (TEXT + "2021-01-24,a,inf\n", {}, "'inf'.*row 62"),
        (TEXT, {"context": 14}, "train split has 14 steps.*task.context=14"),
        (TEXT, {"split": [0.5, 0.1, 0.1]}, "add up to 1"),
        (TEXT, {"split": [10, 10, 10]}, "30 steps, but the data has 20"),
        (TEXT, {"frequency": "fortnight"}, "task.frequency=fortnight"),
        (TEXT, {"context": 4, "time_tokens": 3}, "must divide"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_mistakes_are_named(tmp_path, text, options, message):
    with pytest.raises(UsageError, match=message):
        task_of(tmp_path, text, **options).summary()


def test_columns_without_a_file_do_not_run_the_example():
    with pytest.raises(UsageError, match=r"task\.path"):
        Table(**COLUMNS).read()


def test_an_id_as_an_axis_is_refused(tmp_path):
    table = sales(steps=12_000, frequency="h").reset_index(names="id")
    with pytest.raises(UsageError, match=r"task.max_values=100000000.\nAxis 'id' has 36,000 labels"):
        task_of(tmp_path, table, axes=["id", "shop"]).read()


def test_a_stray_date_is_refused(tmp_path):
    text = sales(frequency="s").to_csv(index=False) + "1921-01-04 00:00:00,a,1\n"
    with pytest.raises(UsageError, match=r"task.max_values.*\n.*between 1921-01-04 00:00:00 and 2021"):
        task_of(tmp_path, text).read()
