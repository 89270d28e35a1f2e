"""Generated data, for a first run without a file."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tdtrain.data.draws import mix_seed

if TYPE_CHECKING:
    import xarray as xr

SHOP_COLUMNS: tuple[list[str], list[str], list[str], list[str]] = (
    ["date"],
    ["shop", "product"],
    ["sales"],
    [],
)


def shop_sales(seed: int) -> pd.DataFrame:
    """Daily sales. A rush in one shop reaches the next a day later, which no lone series shows."""
    rng = np.random.default_rng(mix_seed("shops", seed))
    dates = pd.date_range("2022-01-01", periods=730).strftime("%Y-%m-%d")
    shops, products = ["east", "north", "south", "west"], ["bread", "coffee", "fruit"]
    rush = rng.normal(0, 0.15, len(dates) + len(shops))
    rushes = np.stack([rush[len(shops) - i :][: len(dates)] for i in range(len(shops))], 1)
    days = np.arange(len(dates))[:, None, None]
    week = 0.3 * np.sin(2 * np.pi * days / 7 + np.arange(len(products)))
    size = rng.uniform(3, 6, (len(shops), len(products)))
    sales = np.exp(
        size + days / 3000 + week + rushes[..., None] + rng.normal(0, 0.03, (len(dates), *size.shape))
    )
    index = pd.MultiIndex.from_product([dates, shops, products], names=["date", "shop", "product"])
    table = pd.DataFrame({"sales": sales.ravel().round(1)}, index).reset_index()
    unsold = (table["shop"] == "west") & (table["product"] == "fruit")
    return table[~unsold & (rng.random(len(table)) > 0.01)]


def drifting_waves(seed: int) -> "xr.Dataset":
    """A year of daily temperatures in a sea with an island: waves that drift east and wander in phase."""
    import xarray as xr

    rng = np.random.default_rng(mix_seed("waves", seed))
    days, y, x = np.ogrid[:365, :8, :12]
    phases = rng.normal(0, 0.15, (2, *days.shape)).cumsum(1)
    waves = np.sin(np.pi * (x - days) / 6 + phases[0]) + 0.5 * np.sin(np.pi * (x + y - days) / 4 + phases[1])
    field = 15 + y / 4 + waves + rng.normal(0, 0.2, waves.shape)
    field[:, 3:5, 4:7] = np.nan
    coords = {
        "time": pd.date_range("2022-01-01", periods=len(field)),
        "lat": 40.0 + y.ravel(),
        "lon": 1.0 * x.ravel(),
    }
    return xr.Dataset({"temperature": (("time", "lat", "lon"), field)}, coords)


def promoted_sales(seed: int, n_products: int = 60, n_days: int = 730) -> pd.DataFrame:
    """Daily counts whose mean is `usual`, times `uplift` on the days of a promotion."""
    rng = np.random.default_rng(mix_seed("promotions", seed))
    dates, products = pd.date_range("2022-01-01", periods=n_days), np.arange(n_products)
    table = pd.DataFrame({"date": dates.repeat(n_products), "number": np.tile(products, n_days)})
    number = table.pop("number")
    table["product"], table["category"] = (
        "p" + number.astype(str),
        np.array(["drinks", "snacks", "soap"])[number % 3],
    )
    table["promotion"] = (rng.random(len(table)) < 0.15).astype(int)
    table["usual"] = rng.uniform(30, 200, n_products)[number] * (
        1 + 0.25 * np.sin(2 * np.pi * table["date"].dt.day_of_week / 7)
    )
    table["uplift"] = np.array([2.0, 1.5, 1.2])[number % 3]
    return table.assign(
        units=rng.poisson(table["usual"] * table["uplift"] ** table["promotion"]).astype(float)
    )
