"""A tiny instance of each shipped task, with new data to predict from. Files go to the working folder."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import tdtrain
from tdtrain.data.draws import Draw

FEW = {"n_val": 5, "n_test": 5}
TINY_MODEL = {"d_model": 16, "n_layers": 3}


class Small(NamedTuple):
    task: Any
    new_data: Any


def keys(preset="gpu", model=None, trainer=None, **others):
    """For a run of four steps with a trainer preset as it is shipped."""
    steps = {"max_steps": 4, "val_check_interval": 2, "log_every_n_steps": 1}
    trainer = {"name": preset} | steps | (trainer or {})
    return {"model": model or TINY_MODEL, "trainer": trainer, "batch_size": 4} | others


def slow_but(quick, names):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def synthetic(name, **options):
    batch = getattr(tdtrain.tasks, name.title())(**options, **FEW).train_batch(Draw(0, 0, 2))
    return Small(
        {"name": name} | options | FEW, batch.x if batch.present is None else (batch.x, batch.present)
    )


def arrays():
    x = noise(30, 3, 4)
    y = x.cumsum(-1)
    y[::3, 0, 0] = np.nan
    np.savez("fields.npz", x=x, y=y)
    return Small({"name": "arrays", "path": "fields.npz"}, x[:2])


def datasets():
    x = torch.from_numpy(noise(30, 3, 4, 1))
    splits = [TensorDataset(part, (part.mean((1, 2, 3)) > 0).long()) for part in x.split(10)]
    return Small(tdtrain.tasks.Datasets(*splits), x[:2])


def images():
    pytest.importorskip("datasets")
    for index, pixels in enumerate(noise(24, 8, 8)):
        folder = Path("pictures", "dark" if index % 2 else "light")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((160 - 80 * (index % 2) + 10 * pixels).astype(np.uint8)).save(folder / f"{index}.png")
    return Small({"name": "images", "path": "pictures"}, ["pictures/dark/1.png", "pictures/light/0.png"])


def segmentation():
    pictures = noise(10, 8, 8)
    masks = (pictures > 0).astype(np.uint8)
    return Small(tdtrain.tasks.Segmentation(images=list(pictures), masks=list(masks)), pictures[0])


def trajectories():
    frames = noise(10, 8, 4, 4).cumsum(1)
    np.save("frames.npy", frames)
    return Small(
        {"name": "trajectories", "path": "frames.npy", "context": 2, "unroll": 2, "rollout": 3}, frames[:2]
    )


def sales(name, **options):
    days = pd.date_range("2020-01-01", periods=120)
    table = pd.MultiIndex.from_product([days, ["a", "b", "c"]], names=["day", "shop"]).to_frame(index=False)
    table["units"] = np.where(noise(len(table)) > 1.3, np.nan, 20 + noise(120, 3).cumsum(0).ravel())
    table.to_csv("sales.csv", index=False)
    columns = {"time": "day", "axes": ["shop"], "target": "units"}
    return Small(
        {"name": name, "path": "sales.csv", "context": 6, "quantiles": [0.1, 0.9]} | columns | options, table
    )


def grid():
    xr = pytest.importorskip("xarray")
    field = 280 + noise(60, 3, 4).cumsum(0)
    field[:, 0, 1] = np.nan
    coords = {"time": pd.date_range("2000-01-01", periods=60), "y": [0, 1, 2], "x": [0, 1, 2, 3]}
    data = xr.Dataset({"heat": (("time", "y", "x"), field)}, coords)
    return Small(tdtrain.tasks.Grid(data, context=4), data)


TASKS = {
    "cumsum": partial(synthetic, "cumsum", shape=[3, 4], occupancy=0.7),
    "diffusion": partial(synthetic, "diffusion", shape=[3, 4]),
    "gather": partial(synthetic, "gather", shape=[3, 4]),
    "occupancy": partial(synthetic, "occupancy", shape=[3, 4]),
    "recall": partial(synthetic, "recall", shape=[4, 4]),
    "transpose": partial(synthetic, "transpose", shape=[3, 3]),
    "arrays": arrays,
    "datasets": datasets,
    "images": images,
    "segmentation": segmentation,
    "trajectories": trajectories,
    "table": partial(sales, "table", horizon=2),
    "grid": grid,
    "impute": partial(sales, "impute"),
}
