"""A score of hidden values is one that real gaps would get, in units that mean something."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from impute_samples import LONG, filled, levels, long_form, untrained

import tdtrain
from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError
from tdtrain.tasks import Impute, Table

STEPS = 600
DAYS = pd.date_range("2021-01-04", periods=STEPS, name="day")
TINY = {"model": {"d_model": 8, "n_layers": 2}, "trainer": {"max_steps": 2}}


def long_noise(rng, level=0.0):
    """Four sites. No input can tell anything of the noise, whose variance is 1."""
    wide = pd.DataFrame(level + rng.normal(size=(STEPS, 4)), DAYS, pd.Index(list("abcd"), name="site"))
    return long_form(wide)


def with_gaps(table, rng):
    return table.assign(level=table["level"].mask(rng.random(len(table)) < 0.05))


def repeated(rng):
    noise = rng.normal(size=STEPS)
    return pd.DataFrame({"a": noise, "copy": noise, "other unit": 32 - noise}, DAYS), {"time": "day"}


def failing_together(rng):
    """Near copies, behind one logger that seldom fails."""
    wide = pd.DataFrame(rng.normal(size=(STEPS, 1)) + rng.normal(0, 0.05, (STEPS, 4)), DAYS, list("abcd"))
    return wide.drop(DAYS[rng.choice(np.arange(1, STEPS - 1), 3)]), {"time": "day"}


def drifting(rng):
    return with_gaps(long_noise(rng, np.linspace(0, 20, STEPS)[:, None]), rng), LONG


def grouped(rng):
    table = with_gaps(long_noise(rng, np.array([0, 0, 50, 50])), rng)
    return table.assign(group=table["site"] > "b"), LONG | {"static_covariates": "group"}


def with_covariate(make):
    def data(rng):
        table = with_gaps(long_noise(rng), rng)
        return table.assign(other=make(table)), LONG | {"covariates": "other"}

    return data


def absent_rows(rng):
    table = long_noise(rng).assign(other=lambda rows: rows["level"] + rng.normal(0, 0.1, len(rows)))
    return table[rng.random(len(table)) > 0.05], LONG | {"future_covariates": "other"}


def sales(rng):
    table = long_noise(rng).assign(level=lambda rows: 2.0 * (rows["level"] > 0))
    return table.assign(price=pd.Series(rng.uniform(5, 9, len(table))).where(table["level"] > 0)), LONG | {
        "covariates": "price"
    }


def list_of_sales(rng):
    table, keys = sales(rng)
    return table.dropna(), keys | {"absent_rows": "zero"}


LEAKY = {
    "repeated": repeated,
    "failing together": failing_together,
    "a multiple": with_covariate(lambda table: 3 * table["level"]),
    "0 in a gap": with_covariate(lambda table: table["level"].fillna(0)),
    "a flag": with_covariate(
        lambda table: np.select([table["level"] > 0, table["level"] <= 0], ["high", "low"], "lost")
    ),
    "a lag": with_covariate(lambda table: table.groupby("site")["level"].shift()),
    "absent rows": absent_rows,
    "a price at each sale": sales,
}


def probed_error(task):
    """The test MSE of a linear model of each value's inputs, and of those a step before and after."""

    def rows(batch):
        x = torch.cat([batch.x.roll(shift, 1) for shift in (-1, 0, 1)] + [torch.ones_like(batch.y)], -1)
        scored = ~batch.y[..., 0].isnan()
        return x[scored].double().numpy(), (batch.y - batch.extra["anchor"])[scored].numpy()

    x, y = map(
        np.concatenate, zip(*(rows(task.train_batch(Draw(0, step, 32))) for step in range(4)), strict=True)
    )
    weights = np.linalg.solve(x.T @ x + 3 * np.eye(x.shape[1]), x.T @ y)
    x, y = rows(task.batch("test", torch.arange(task.size("test"))))
    return np.square(y - x @ weights).mean()


@pytest.mark.parametrize(
    "kind", [*LEAKY.values(), list_of_sales, drifting, grouped], ids=[*LEAKY, "list", "drifting", "grouped"]
)
@settings(max_examples=2)
@given(seed=st.integers(0, 10**6))
def test_noise_cannot_be_filled(kind, seed):
    data, keys = kind(np.random.default_rng(seed))
    assert probed_error(Impute(data, **keys, split=[0.4, 0.1, 0.5], context=8)) > 0.6


@pytest.mark.parametrize("name", LEAKY)
def test_the_probe_finds_the_leak_if_values_are_hidden_alone(name):
    data, keys = LEAKY[name](np.random.default_rng(0))
    assert probed_error(Impute(data, **keys, split=[0.4, 0.1, 0.5], context=8, hide_together=False)) < 0.6


def test_a_covariate_that_real_gaps_have_stays_in_view():
    table = long_noise(rng := np.random.default_rng(0))
    task = Impute(with_gaps(table.assign(other=table["level"]), rng), **LONG, covariates="other", context=8)
    assert probed_error(task) < 0.1 and "hidden too" not in task.summary()


def scored_cells(task, data):
    steps, series = np.nonzero(task.held["test"])
    return set(zip(data.index[steps], task.values[steps, series], strict=True))


@pytest.mark.parametrize(
    ("change", "keys"),
    [
        (lambda wide: wide[:400], {"seed": 1}),
        (lambda wide: wide, {}),
        (lambda wide: wide[200:], {"split": [0.4, 0.3, 0.3]}),
        (lambda wide: wide[["c", "a"]].add_prefix("site "), {}),
    ],
)
def test_what_the_starting_run_trained_on_is_not_tested(change, keys):
    wide = levels(STEPS) + np.random.default_rng(0).normal(size=(STEPS, 4))
    first, data = Impute(wide[:400], time="day"), change(wide)
    trained = set(wide[:400].stack().dropna().droplevel(1).items()) - scored_cells(first, wide)
    plain = Impute(data, time="day", **keys)
    second = plain.starting_from(first.description)
    assert scored_cells(plain, data) & trained and not scored_cells(second, data) & trained
    third = Impute(wide, time="day", seed=2).starting_from(second.description)
    assert not scored_cells(third, wide) & trained
    resumed = plain.resuming(second.description)
    assert scored_cells(resumed, data) == scored_cells(second, data)


def test_what_a_forecaster_trained_on_is_not_tested():
    forecaster = Table(levels(STEPS), time="day", context=4, smoothing=False)
    task = Impute(levels(STEPS), time="day").starting_from(forecaster.description)
    assert np.nonzero(task.held["test"])[0].min() >= 0.7 * STEPS


def test_evaluating_never_scores_what_was_trained_on(caplog, no_figures):
    wide = levels(300)
    wide[:200].to_csv("first.csv")
    run = tdtrain.train(Impute("first.csv", time="day", seed=3), **TINY)
    with pytest.raises(UsageError, match=r"task\.seed=3, so 5 would score values that it was trained on"):
        run.evaluate(seed=5)
    assert run.evaluate(wide[:200])["test"]["mae"] == pytest.approx(run.result["test"]["mae"])
    assert run.evaluate(wide[200:], seed=5)["test"]["mae"] != run.evaluate(wide[200:])["test"]["mae"]
    assert "no effect" not in caplog.text
    again = tdtrain.train(
        Impute("first.csv", time="day", seed=4), init_from=run.path, trainer={"max_steps": 1}
    )
    assert again.result["baselines"]["linear"]["test"] == run.result["baselines"]["linear"]["test"]


def test_targets_in_different_units_are_scored_apart(no_figures):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"p": rng.normal(1e5, 500, STEPS), "u": rng.normal(0, 3, STEPS)}, DAYS)
    task = Impute(data, time="day", target=["p", "u"], split=[0.4, 0.1, 0.5], anchor="linear")
    assert task.choices() == {
        "frequency": "1day",
        "context": 24,
        "season": 7,
        "bounds": [None, None],
        "metric": "z_mae",
    }
    scores = tdtrain.train(task, **TINY).result["baselines"]["linear"]["test"]
    errors = (pd.DataFrame(task.visible).interpolate(limit_direction="both") - task.values).where(
        task.held["test"]
    )
    assert [scores["mae_p"], scores["mae_u"]] == pytest.approx(errors.abs().mean().tolist(), rel=1e-4)
    assert "mae" not in scores and scores["r2"] < 0


def test_a_series_that_hardly_varies_does_not_swamp_the_scaled_scores():
    wide = levels().assign(d=lambda table: table["d"] * 1e-7)
    wide["d"] += 5 * Impute(wide, time="day", split=[0.4, 0.1, 0.5]).held["test"][:, 3]
    task = Impute(long_form(wide), **LONG, split=[0.4, 0.1, 0.5])
    batch = task.batch("test", torch.arange(task.size("test")))
    total, count = task.objective.tally(batch.extra["linear"], batch)["z_mse"]
    assert wide["d"].max() > 4 and total.sum() / count.sum() < 2


@pytest.mark.parametrize(
    ("bounds", "expected"), [("auto", (0, 1)), ([0.2, None], (0.2, None)), (None, (None, None))]
)
def test_fills_keep_to_the_bounds(bounds, expected):
    fractions = (levels() - levels().mean()).clip(0, 1)
    task = Impute(fractions, time="day", bounds=bounds, quantiles=[0.1, 0.9])
    trained, keys, forward = untrained(task)
    for push, bound in zip((-1e9, 1e9), expected, strict=True):
        found = task.predict_data(
            trained, keys, lambda x, present, push=push: forward(x, present) + push, fractions
        )
        made = found.loc[fractions["a"].isna(), ["a", "a_q0.1", "a_q0.9"]].to_numpy()
        assert (np.abs(made) > 2).all() if bound is None else (made == bound).all()


def test_a_bound_that_later_data_passes_is_dropped():
    fractions = (levels() - levels().mean()).clip(0, 1)
    found = filled(Impute(fractions, time="day", anchor="linear"), 3 * fractions)
    np.testing.assert_allclose(found, 3 * fractions.interpolate(), atol=1e-5)


@pytest.mark.parametrize("as_grid", [False, True])
def test_a_large_offset_loses_no_digit(as_grid):
    small, offset = levels() / 1000, 1e9
    data = (small + offset).stack().to_xarray() if as_grid else small + offset
    task, plain = (
        Impute(data, time="day", anchor="neighbours"),
        Impute(data - offset, time="day", anchor="neighbours"),
    )
    np.testing.assert_allclose(filled(task) - offset, filled(plain), atol=1e-6)


@pytest.mark.parametrize(
    "key",
    [
        {"context": 5},
        {"season": 3},
        {"anchor": "eof"},
        {"quantiles": [0.5]},
        {"calendar_features": False},
        {"loss": "mse"},
        {"hide_together": False},
        {"seed": 1},
        {"split": [0.6, 0.2, 0.2]},
    ],
)
def test_a_finished_run_refuses_a_key_that_it_cannot_obey(key):
    task = Impute(levels(), time="day", anchor="linear", quantiles=[0.1, 0.9])
    trained, keys, forward = untrained(task)
    with pytest.raises(UsageError, match=f"trained with task.{next(iter(key))}="):
        task.predict_data(trained, keys | key, forward, levels())
    assert list(task.predict_data(trained, keys | {"quantiles": []}, forward, levels())) == list("abcd")
