"""The runs that each release wrote into `fixtures/VERSION.tar.xz`, and how to look at them.

`fixtures/write_release.py` runs this under the release itself, so it keeps to what every release has. Paths
are relative to the unpacked archive. An archive is never written again: a later release adds its own.
"""

import signal
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import lightning
import nibabel
import numpy as np
import pandas as pd
import torch
import xarray as xr
from PIL import Image
from torch import nn

import tdtrain

HERE = "@HERE@"  # stands in an archive's text files for the folder that it is unpacked in
STEPS, STOPPED_AT = 6, 3
TRAINER = {"accelerator": "cpu", "max_steps": STEPS, "val_check_interval": 2}
SMALL = {"d_model": 4, "n_layers": 2, "n_heads": 2}
COMPARED = {
    "candidates": ["axial/conv", "flatten/attention"],
    "seeds": 2,
    "lrs": [0.01],
    "match": "none",
    "jobs": 1,
    "model": SMALL,
    "batch_size": 4,
    "checkpoint": {"every_n_steps": 10},
    "trainer": TRAINER | {"max_steps": 40, "val_check_interval": 20, "log_every_n_steps": 1},
}


class Case(NamedTuple):
    keys: dict
    """For `tdtrain.train`, beside `TRAINER`."""
    input: str | None = None
    """The file or folder that was given to `predict`."""
    output: str = ""
    """The suffix of what it wrote."""
    objects: Callable[[], dict] = dict
    """The keys that hold objects, which must be given again."""
    data: Callable[[], object] | None = None
    """The object that was given to `predict`."""


class Net(nn.Module):
    def __init__(self, d_input=1, d_output=1):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(d_input, 3), nn.Tanh(), nn.Linear(3, d_output))

    def forward(self, x):
        return self.layers(x)


class Pairs(torch.utils.data.Dataset):
    def __init__(self, start, stop):
        self.x, self.y = (torch.from_numpy(fields()[name][start:stop, ..., None]) for name in "xy")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def fields():
    return dict(np.load("data/fields.npz"))


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def built_in(name, **keys):
    from tdtrain import tasks

    return getattr(tasks, name)(**keys)


def small(task, model="axial", mixer="attention", keys=(), **model_keys):
    chosen = {"model": {"name": model} | SMALL | model_keys, "mixer": mixer}
    return chosen | ({"task": task} if task else {}) | {"batch_size": 4} | dict(keys)


def generated(name, *model, shape=(4, 4), task=(), **model_keys):
    task = {"name": name, "shape": list(shape), "n_val": 6, "n_test": 6} | dict(task)
    return Case(small(task, *model, **model_keys))


def sales(**keys):
    columns = {"time": "day", "axes": ["store", "product"], "target": "units"}
    return {"name": "table", "path": "data/sales.csv", "context": 7, "horizon": 2} | columns | keys


FIELDS = {"name": "arrays", "path": "data/fields.npz"}
WEATHER = {"name": "grid", "path": "data/weather.nc", "target": "heat", "context": 4, "horizon": 2}
PICTURES = {"name": "images", "path": "data/pictures"}
GAPS = {"name": "impute", "context": 6, "quantiles": [0.1, 0.9]}
RIVAL = {"batch_size": 4}
COLUMNS = {"time": "day", "axes": ["store", "product"], "target": "units", "context": 7, "horizon": 2}

FIRST = {
    "arrays": Case(small(FIELDS | {"symmetries": ["flip"]}, mixer="gru"), "data/new_fields.npz", ".npz"),
    "images": Case(small(PICTURES | {"flip": True}, "vit", patch=4), "data/pictures/dark", ".csv"),
    "grid": Case(small(WEATHER | {"quantiles": [0.1, 0.9]}), "data/weather.nc", ".nc"),
    "table": Case(small(sales(covariates=["visits"], quantiles=[0.1, 0.9])), "data/sales.csv", ".csv"),
}
SECOND = {
    "cumsum": generated("cumsum", "flatten", "lstm"),
    "occupancy": generated("occupancy", "axial", "mamba", task={"mask": "fixed"}, d_model=16),
    "gather": generated("gather", "kernel", positions="rotary", d_model=8),
    "transpose": generated("transpose", "flatten", directions="forward", norm="rms"),
    "recall": generated("recall", "axial", "s4d", task={"n_pairs": 3}, dropout=0.1),
    "diffusion": generated("diffusion", "axial", "conv", task={"rollout": 2}, mixers={"time": "gru"}),
    "arrays": Case(small(FIELDS, mixer="longconv"), "data/new_fields.npz", ".npz"),
    "arrays_classes": Case(
        small({"name": "arrays", "path": "data/classes.npz", "missing": [-9999]}, "flatten", pool="cls"),
        "data/classes.npz",
        ".npz",
    ),
    "arrays_fno": Case(
        RIVAL | {"task": FIELDS | {"loss": "rel_l2"}, "model": {"name": "fno", "d_model": 4, "modes": 2}},
        "data/new_fields.npz",
        ".npz",
    ),
    "arrays_in_memory": Case(
        small(None),
        objects=lambda: {"task": built_in("Arrays", **fields()), "loss": nn.HuberLoss(delta=0.5)},
        data=lambda: fields()["x"][:3],
    ),
    "datasets": Case(
        {"batch_size": 4},
        objects=lambda: {
            "task": built_in("Datasets", train=Pairs(0, 24), val=Pairs(24, 40)),
            "model": seeded(Net),
        },
        data=lambda: fields()["x"][:3, ..., None],
    ),
    "own_lattice_model": Case(
        {"task": FIELDS, "batch_size": 4},
        "data/new_fields.npz",
        ".npz",
        lambda: {"model": seeded(lambda: tdtrain.LatticeModel(tdtrain.Lattice((4, 5)), 1, 1, **SMALL))},
    ),
    "own_file": Case(
        {"task": FIELDS, "model": "data/own.py:Wide", "optim": {"_target_": "torch.optim.SGD", "lr": 0.01}},
        "data/new_fields.npz",
        ".npz",
    ),
    "images": Case(small(PICTURES, "vit"), "data/pictures/dark", ".csv"),
    "segmentation": Case(
        small({"name": "segmentation", "path": "data/cells"}, mixer="longconv"), "data/cells/images"
    ),
    "segmentation_volumes": Case(
        RIVAL
        | {"task": {"name": "segmentation", "path": "data/scans"}}
        | {"model": {"name": "unet", "d_model": 4, "levels": 2}},
        "data/scans/imagesTr",
    ),
    "trajectories": Case(
        small(
            {"name": "trajectories", "path": "data/drift.npy", "context": 2, "rollout": 2}
            | {"rank": 2, "periodic": ["x", "y"], "symmetries": ["shift"]},
            mixer="longconv",
        ),
        "data/drift.npy",
        ".npy",
    ),
    "table_mixed": Case(
        small(
            sales(mix=True, covariates=["visits"], future_covariates=["price"], quantiles=[0.1, 0.9])
            | {"smoothing": False, "fallback": False}
        ),
        "data/sales_ahead.csv",
        ".csv",
    ),
    "table_per_series": Case(
        small(
            sales(mix=False, covariates=["visits"], future_covariates=["price"], quantiles=[0.1, 0.9])
            | {"static_covariates": ["region"], "refit": True, "smoothing": False, "fallback": False}
        ),
        "data/sales_ahead.csv",
        ".csv",
    ),
    "table_sparse": Case(
        small(sales(target=["units", "returns"], smoothing=False, time_tokens=7)), "data/sales.csv", ".csv"
    ),
    "table_in_memory": Case(
        small(None),
        objects=lambda: {
            "task": built_in("Table", path=pd.read_csv("data/sales.csv"), smoothing=False, **COLUMNS)
        },
        data=lambda: pd.read_csv("data/sales.csv"),
    ),
    "grid": Case(
        small(WEATHER | {"covariates": ["wind"], "quantiles": [0.1, 0.9], "smoothing": False}),
        "data/weather.nc",
        ".nc",
    ),
    "grid_in_memory": Case(
        small(None),
        objects=lambda: {
            "task": built_in(
                "Grid", path=xr.load_dataset("data/weather.nc"), target="heat", context=4, smoothing=False
            )
        },
        data=lambda: xr.load_dataset("data/weather.nc"),
    ),
    "impute": Case(
        small(
            GAPS
            | {"path": "data/sales.csv", "time": "day", "axes": ["store", "product"]}
            | {"target": "visits"}
        ),
        "data/sales.csv",
        ".csv",
    ),
    "impute_grid": Case(
        small(GAPS | {"path": "data/weather.nc", "target": "wind"}), "data/weather.nc", ".nc"
    ),
}
CASES = {"0.1.0": FIRST, "0.2.0": SECOND}


class Stop(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def watching_fit(*callbacks):
    """Adds callbacks that the config does not name. Yields a list, which gets the task of each fit."""
    fit, tasks = lightning.Trainer.fit, []

    class Watch(lightning.Callback):
        def on_fit_start(self, trainer, module):
            tasks.append(trainer.datamodule.task)

    def watched(trainer, *arguments, **options):
        trainer.callbacks[:0] = [Watch(), *callbacks]
        return fit(trainer, *arguments, **options)

    with patch.object(lightning.Trainer, "fit", watched):
        yield tasks


def split_of(task, split):
    """Its size, and then the sum of the targets of each of its first samples."""
    size = task.size(split)
    samples = (task.batch(split, torch.tensor([i])) for i in range(min(size, 12)))
    return [size, *(sample.y.double().nansum().item() for sample in samples)]


def columns_of(prediction):
    """By name, the arrays in what `predict` returned or wrote."""
    if isinstance(prediction, Path):
        if prediction.is_dir():
            return {file.name: columns_of(file)[""] for file in prediction.iterdir()}
        readers = {".csv": pd.read_csv, ".nc": xr.load_dataset, ".png": Image.open, ".gz": _read_volume}
        prediction = readers.get(prediction.suffix, np.load)(prediction)
    if not hasattr(prediction, "keys"):
        return {"": np.asarray(prediction)}
    arrays = {str(name): np.asarray(prediction[name]) for name in prediction}
    return {name: array.astype(str) if array.dtype.hasobject else array for name, array in arrays.items()}


def _read_volume(path):
    return nibabel.load(path).get_fdata()
