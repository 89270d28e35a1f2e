"""Telling a code for a missing value from data, by how it lies among the values."""

import numpy as np
import pandas as pd
import pytest
from commands import SHARED_DATA
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtrain.tasks.missing_codes import CodeSearch, is_code, suspects_in_series

PANELS = SHARED_DATA / "panels"
RNG, N = np.random.default_rng(0), 2000
NORMAL, SKEWED, COUNTS = RNG.normal(size=N), RNG.lognormal(5, 0.8, N).round(), RNG.poisson(4, N)


def spiked(values, *codes):
    values = np.array(values, float)
    for place, code in enumerate(codes):
        values[place::20] = code
    return values


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (10 + 3 * NORMAL, [-200]),
        (10 + 3 * NORMAL, [500]),
        (10 + 3 * NORMAL, [-300, -200, 8000]),
        (10 + 3 * NORMAL, [-9999, -200]),
        (10 + 8 * NORMAL, [-273.15]),
        (SKEWED, [-200]),
        (SKEWED, [-999.25]),
        (COUNTS, [-9, -8, -7]),
        (COUNTS, [88]),
        (RNG.random(N), [-1]),
        (RNG.integers(0, 600, N), [999]),
        (NORMAL, [-1e10]),
    ],
)
def test_codes_are_found_whether_or_not_they_are_usual(values, codes, dtype):
    assert CodeSearch().add(spiked(values, *codes).astype(dtype)).suspects() == codes


def standardised(values):
    return (values - values.mean()) / values.std()


DATA = {
    "rain": np.maximum(NORMAL, 0),
    "closed on Sundays": spiked(500 + 20 * NORMAL, 0),
    "the same, standardised": standardised(spiked(500 + 20 * NORMAL, 0)),
    "idle power": spiked(500 + 20 * NORMAL, 5),
    "depths below 0": spiked(-500 + 20 * NORMAL, 0),
    "saturated": np.minimum(400 + 100 * NORMAL, 500),
    "a floor in decibels": np.maximum(-60 + 20 * NORMAL, -80),
    "fully open": spiked(10 + NORMAL, 100),
    "returns": spiked(COUNTS, -1),
    "a marker": spiked(NORMAL / 10, 5),
    "padding round a CT scan": spiked(RNG.integers(-1024, 2000, N), -2048),
    "populations, repeated in time": np.repeat([*range(100, 140), 9000], 50),
    "coins": RNG.choice([1, 2, 5, 10, 20, 50, 100, 200, 1000], N),
    "one outlier": np.append(NORMAL, 300),
    "a mask": 65535 * (NORMAL > 0),
}


@pytest.mark.parametrize("name", DATA)
def test_a_spike_at_zero_or_at_a_bound_is_data(name):
    assert CodeSearch().add(DATA[name]).suspects() == []


@settings(derandomize=True, deadline=None, max_examples=60)
@given(seed=st.integers(0, 999), parts=st.integers(1, 7), power=st.integers(-3, 6), digits=st.integers(0, 3))
def test_long_tails_hold_no_code_and_a_search_in_parts_finds_a_planted_one(seed, parts, power, digits):
    rng = np.random.default_rng(seed)
    values = (rng.pareto(1.5, 20_000) * 10.0**power).round(digits)
    assert CodeSearch().add(values).suspects() == []
    values[rng.choice(len(values), 3, replace=False)], search = -9999, CodeSearch()
    for part in np.array_split(values, parts):
        search.add(part)
    assert search.suspects() == [-9999] and search.ends.counts[0] == 3


def test_the_user_may_say_that_a_value_or_any_spike_is_real():
    values = spiked(NORMAL, -9999, -200)
    assert CodeSearch([-200]).add(values).suspects() == [-9999]
    assert CodeSearch(["spikes"]).add(values).suspects() == [-9999]
    assert CodeSearch([-9999, -200]).add(values).suspects() == []


def test_a_code_may_stand_apart_in_one_series_alone():
    values, series = np.concatenate([spiked(NORMAL, -200), 500 * NORMAL]), np.repeat([0, 1], N)
    assert CodeSearch().add(values).suspects() == []
    assert suspects_in_series(values, series, []) == [-200]


def test_a_series_that_is_constant_holds_no_spike():
    assert suspects_in_series(np.concatenate([NORMAL, np.full(N, 1e9)]), np.repeat([0, 1], N), []) == []


def test_a_hot_pixel_and_saturation_are_data_in_an_image():
    dim = RNG.integers(0, 400, N)
    for values in (np.append(dim, 65535), spiked(dim, 3000)):
        assert CodeSearch().add(values).suspects() and not CodeSearch(is_image=True).add(values).suspects()


def test_a_code_matches_at_the_precision_of_the_values_and_never_matches_infinity():
    assert is_code(np.array([-999.9, -999.8], "f4").astype("f8"), [-999.9]).tolist() == [True, False]
    assert is_code(np.array([-9999, np.inf], "f2"), [-9999, 1e20]).tolist() == [True, False]


@pytest.mark.skipif(not PANELS.exists(), reason="needs ../shared/data")
@pytest.mark.parametrize(
    ("name", "codes"), [("air_quality", {-200}), ("noaa_north_dakota", {-9999}), ("car_parts", set())]
)
def test_real_tables(name, codes):
    table = pd.read_csv(PANELS / f"{name}.csv.gz").select_dtypes("number")
    assert {
        code for column in table.to_numpy(float).T for code in CodeSearch().add(column).suspects()
    } == codes
