"""New rows are matched to a finished run by label, and the forecast is written as the input was."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from forecast_samples import COLUMNS, baseline_scores, random_network, sales, task_of

from tdtrain.errors import UsageError
from tdtrain.tasks.forecast.table import Table

OPTIONS = {"context": 8, "horizon": 2, "quantiles": [0.1, 0.9]}
RECENT = sales()[-24:]


@pytest.fixture
def predict(tmp_path):
    def run(rows, trained_on=None, output="forecast.csv", source="recent.csv", **options):
        trained = task_of(
            tmp_path, sales() if trained_on is None else trained_on, **OPTIONS | options
        ).description
        write = rows.to_parquet if source.endswith("parquet") else rows.to_csv
        write(tmp_path / source, index=False)
        files = tmp_path / source, tmp_path / output
        Table.predict_file(trained, COLUMNS | OPTIONS | options, random_network(trained), *files)
        return (
            pd.read_csv(files[1], dtype={"shop": str}, na_filter=False)
            if output.endswith("csv")
            else files[1]
        )

    return run


def test_recent_rows_give_the_forecast_that_was_tested(tmp_path, predict):
    task = task_of(tmp_path, sales(), **OPTIONS)
    batch = task.batch("test", torch.tensor([task.size("test") - 1]))
    tested = task.objective.predict(random_network(task.description)(batch.x, None), batch)
    forecast = predict(sales()[-30:-6].sample(frac=1, random_state=0))
    assert list(forecast) == ["date", "shop", "sales", "sales_q0.1", "sales_q0.9"]
    assert forecast["date"].tolist() == ["2021-03-03", "2021-03-04"] * 3
    assert forecast["shop"].tolist() == list("aabbcc")
    np.testing.assert_allclose(forecast.iloc[:, 2:], tested.reshape(6, 3))


def test_a_series_keeps_its_place_when_another_is_left_out(predict, caplog):
    fewer = predict(RECENT[RECENT["shop"] != "a"])
    assert "get no forecast: a." in caplog.text
    pd.testing.assert_frame_equal(fewer, predict(RECENT)[2:].reset_index(drop=True))


def test_the_input_names_the_columns(predict):
    assert list(predict(RECENT.rename(columns=str.upper)))[:3] == ["DATE", "SHOP", "SALES"]


def test_several_targets_and_no_axis(predict):
    table = sales().pivot(index="date", columns="shop", values="sales").reset_index()
    forecast = predict(table[-8:], table, axes=[], target=["c", "a"], quantiles=[])
    assert list(forecast) == ["date", "c", "a"]
    np.testing.assert_allclose(forecast[["c", "a"]], table[["c", "a"]][-2:], atol=10)


def test_a_short_series_is_named(predict, caplog):
    assert len(predict(RECENT.drop(RECENT.index[1:18:3]))) == 6
    assert "too short a history, under 8 steps, so their forecasts are rough: b." in caplog.text


def test_empty_rows_at_the_end_are_what_is_forecast(predict):
    waiting = pd.concat([RECENT, sales(steps=62)[-6:].assign(sales=np.nan)])
    pd.testing.assert_frame_equal(predict(waiting), predict(RECENT))


def test_the_order_of_day_and_month_is_remembered(predict):
    table = sales(steps=66).assign(date=lambda rows: rows["date"].dt.strftime("%d/%m/%Y"))
    assert predict(table[-24:], table)["date"][0] == "11/03/2021"


@pytest.mark.parametrize(
    ("rows", "output", "message"),
    [
        (sales(frequency="W"), "forecast.csv", "steps of 1 day.*7 such steps apart"),
        (RECENT.assign(sales=np.nan), "forecast.csv", "no values of sales"),
        (RECENT, "forecast.json", "must end in one of .csv"),
    ],
)
def test_refusals_leave_an_earlier_forecast_alone(tmp_path, predict, rows, output, message):
    (tmp_path / output).write_text("earlier")
    with pytest.raises(UsageError, match=message):
        predict(rows, output=output)
    assert (tmp_path / output).read_text() == "earlier"


def test_a_formula_stays_text(predict):
    table = sales(shops=("=1+1", "@x", "-5"))
    assert set(predict(table, table)["shop"]) == {"'=1+1", "'@x", "-5"}
    cells = openpyxl.load_workbook(predict(table, table, "forecast.xlsx")).active["B"][1:]
    assert {(cell.value, cell.data_type) for cell in cells} == {("=1+1", "s"), ("@x", "s"), ("-5", "s")}


def test_parquet_keeps_its_types_and_matches_a_csv_run(predict):
    table = sales(shops=(7, 10, 11))
    forecast = pd.read_parquet(predict(table, table, "forecast.parquet", "recent.parquet"))
    assert forecast["shop"].tolist() == [7, 7, 10, 10, 11, 11]
    assert forecast["date"][0] == pd.Timestamp("2021-03-05")


def test_evaluation_keeps_the_scaling_of_training(tmp_path):
    task = task_of(tmp_path, sales(), **OPTIONS)
    trained, before = task.description, baseline_scores(task, "persistence")
    sales().assign(sales=lambda rows: 2 * rows["sales"]).to_csv(tmp_path / "other.csv")
    options = COLUMNS | OPTIONS | {"path": str(tmp_path / "other.csv")}
    assert baseline_scores(Table.for_evaluation(trained, **options), "persistence")["z_mse"] == pytest.approx(
        4 * before["z_mse"]
    )
    with pytest.raises(UsageError, match=r"trained with task\.horizon=2"):
        Table.for_evaluation(trained, **options | {"horizon": 3})


def test_labels_that_are_floats_match_between_csv_and_parquet(predict):
    table = sales(shops=(1.0, 2.0, 2.5))
    forecast = predict(table[-24:], trained_on=table, source="recent.parquet")
    pd.testing.assert_frame_equal(forecast, predict(table[-24:], trained_on=table))


def test_a_series_that_lags_the_others_is_named(predict, caplog):
    predict(sales()[-30:-1])
    assert "no value at 2021-03-04, so their forecasts rest on older ones: c." in caplog.text
