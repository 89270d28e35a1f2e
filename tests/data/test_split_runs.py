"""Whole runs on a split lattice, against the same runs on one process. The processes start once for all."""

import json
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from commands import command, result, rows, weight_gap
from lightning import Callback
from patchy import patchy_grid
from torch import nn
from torch.nn import functional as F
from torchmetrics import MeanAbsoluteError
from warm import cold_workers

import tdtrain
from tdtrain.parallel.process_group import joined
from tdtrain.processes import call_on_devices
from tdtrain.tasks import (
    Arrays,
    Cumsum,
    Diffusion,
    Gather,
    Grid,
    Impute,
    Occupancy,
    Recall,
    Segmentation,
    Trajectories,
    Transpose,
)

pytestmark = pytest.mark.slow

FEW = {"n_val": 4, "n_test": 5, "draws": "parts"}


def fields(kind="numbers", shape=(5, 7), masks=None, **keys):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(17, *shape, 2))
    y = {
        "numbers": x.cumsum(2) * [1, 10],
        "classes": x[..., 0].cumsum(2) > 0.5,
        "pooled": x.reshape(17, -1)[:, :9].sum(1),
    }[kind]
    present = masks and rng.random({"own": (17, *shape), "fixed": shape}[masks]) < 0.6
    return Arrays(x=x, y=y, present=present, split=[10, 3, 4], **keys)


def flows(shape, **keys):
    frames = np.random.default_rng(0).normal(1, size=(4, 6, *shape, 2)).cumsum(1)
    frames[..., 1, 2, :] = 0.0 if "symmetries" in keys else np.nan
    keys |= {"context": 2, "rollout": 2, "split": [2, 1, 1], "rank": len(shape)}
    return Trajectories(1e4 + 1e-3 * frames, **keys)  # which float32 would blur


def scans():
    images = [np.random.default_rng(i).normal(size=(9, 8 + i)).astype("f") for i in range(5)]
    masks = [(image > 0).astype(int) + (image > 1) for image in images]
    return Segmentation(images=images, masks=masks, window=[6, 7], split=[3, 1, 1])


def smoothness(prediction, y):
    return F.mse_loss(prediction.diff(dim=2), y.diff(dim=2))


def median_error(prediction, y):
    return (prediction - y).abs().median()


class OwnStep(tdtrain.LatticeModule):
    def training_step(self, batch, batch_idx):
        return smoothness(self(batch.x, batch.present), batch.y)


def own_metrics():
    return {"absolute": MeanAbsoluteError().set_dtype(torch.float64), "median": median_error}


FORECAST = {
    "context": 4,
    "horizon": 2,
    "smoothing": False,
    "split": [36, 6, 6],
    "anchor": "persistence",
    "fallback": False,
}
IN_SLABS = {
    "cumsum": lambda: {"task": Cumsum(shape=(4, 7), **FEW), "optim": {"ema": 0.9}, "num_workers": 1},
    "occupancy": lambda: {
        "task": Occupancy(shape=(5, 3, 4), **FEW),
        "loss": nn.HuberLoss(),
        "metrics": own_metrics(),
    },
    "gather": lambda: {
        "task": Gather(shape=(4, 5), occupancy=0.7, mask="fixed", **FEW | {"draws": "whole"}),
        "batch_size": 1,
    },
    "transpose": lambda: {"task": Transpose(shape=(5, 5), **FEW), "trainer": {"accumulate_grad_batches": 2}},
    "recall": lambda: {
        "task": Recall(shape=(4, 5), n_pairs=2, n_values=3, **FEW),
        "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5], dtype=torch.float64)),
    },
    "diffusion": lambda: {"task": Diffusion(shape=(7, 4), occupancy=0.8, rollout=2, **FEW)},
    "relative L2": lambda: {"task": fields(masks="own", loss="rel_l2", symmetries=["flip"])},
    "classes of cells": lambda: {"task": fields("classes", masks="fixed")},
    "pooled": lambda: {"task": fields("pooled", masks="own")},
    "trajectories": lambda: {"task": flows((3, 4, 5), unroll=2), "model": {"d_model": 8, "n_layers": 3}},
    "turned trajectories": lambda: {"task": flows((5, 5), symmetries=["transpose"], periodic=["x", "y"])},
    "grid": lambda: {
        "task": Grid(patchy_grid(), target=["u", "v"], quantiles=[0.1, 0.9], refit=True, **FORECAST)
    },
    "segmentation": lambda: {"task": scans()},
}
WHOLE = {
    "own loss": lambda: {"task": Cumsum(shape=(4, 7), **FEW), "loss": smoothness, "metrics": own_metrics()},
    "own step": lambda: {"task": Cumsum(shape=(4, 7), **FEW), "module": OwnStep},
    "impute": lambda: {"task": Impute(patchy_grid(), target="u")},
}
CASES = IN_SLABS | WHOLE
EVALUATED = ("diffusion", "classes of cells", "pooled", "trajectories", "grid", "segmentation", "impute")


class CellsOfX(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.is_global_zero:
            module.log("cells", float(batch.x[0, ..., 0].numel()))


def save_numbers(figure, path):
    """In place of the picture, which is slow to render."""
    drawn = [image.get_array().filled(np.nan) for axes in figure.axes for image in axes.images]
    drawn += [line.get_ydata() for axes in figure.axes for line in axes.lines]
    path.parent.mkdir(exist_ok=True)
    np.save(path.with_suffix(".npy"), np.concatenate([[], *map(np.ravel, drawn)]).astype(float))


def train_all(folder, names, lattice_parallel=1):
    trainer = {"name": "cpu", "precision": "64-true", "max_steps": 3, "val_check_interval": 3}
    trainer |= {"log_every_n_steps": 1, "lattice_parallel": lattice_parallel, "enable_progress_bar": False}
    usual = {"model": {"d_model": 8, "n_layers": 2, "n_heads": 2}, "batch_size": 3}
    with (
        joined(torch.device("cpu")),
        patch("tdtrain.training.results.save_figure", save_numbers),
        patch("tdtrain.data.synthetic.PILOT_CELLS", 2**8),
        patch(
            "tdtrain.tasks.trajectories.rollouts.animation", lambda planes, *_: np.float64(planes).tobytes()
        ),
    ):
        for name in names:
            keys = usual | {"callbacks": {"cells": CellsOfX()}} | CASES[name]()
            run = tdtrain.train(**keys | {"trainer": trainer | keys.get("trainer", {})}, out=folder / name)
            if name in EVALUATED:
                split = {"lattice_parallel": lattice_parallel} if lattice_parallel > 1 else None
                run.evaluate(output=folder / f"{name}.json", trainer=split)
            if name == "grid":
                run.evaluate(output=folder / "backtest.nc", trainer=split)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    train_all(folder := tmp_path_factory.mktemp("alone"), CASES)
    return folder


@pytest.fixture(scope="module", params=[2, 4], ids=["pair", "mesh"])
def split(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    with cold_workers():
        call_on_devices(partial(train_all, folder, list(CASES), 2), request.param, 1)
    return folder


def numbers(value, prefix=""):
    if not isinstance(value, dict):
        return {f"{prefix}={value}": 0} if isinstance(value, str | None) else {prefix: value}
    return {
        name: leaf for key, own in value.items() for name, leaf in numbers(own, f"{prefix}/{key}").items()
    }


def assert_same_scores(found, expected):
    found, expected = numbers(found), numbers(expected)
    assert found.keys() == expected.keys()
    for name in found.keys() - {"/seconds"}:
        in_float32 = any(part in name for part in ("/linear/", "/nearest_neighbours/", "/absolute"))
        assert found[name] == pytest.approx(expected[name], rel=1e-5 if in_float32 else 1e-8), name


@pytest.mark.parametrize("name", CASES)
def test_a_split_run_is_that_of_one_process(alone, split, name):
    ours, theirs = split / name, alone / name
    assert weight_gap(ours, theirs) < 1e-9
    last, others = (torch.load(out / "checkpoints" / "last.ckpt")["state_dict"] for out in (ours, theirs))
    torch.testing.assert_close(last, others, rtol=0, atol=1e-9)  # the best may be the starting weights
    assert_same_scores(result(ours), result(theirs))
    for row, other in zip(rows(ours), rows(theirs), strict=True):
        for key in filter(other.get, ("step", "train/loss", "val/loss", "grad_norm")):
            assert float(row[key]) == pytest.approx(float(other[key]), rel=1e-6), key
    cells, whole = (max(float(row["cells"] or 0) for row in rows(out)) for out in (ours, theirs))
    assert cells == whole if name in WHOLE else 0 < cells <= whole / 2

    files = {file.relative_to(theirs) for file in theirs.rglob("*")}
    assert {file.relative_to(ours) for file in ours.rglob("*")} == files
    for file in files:
        if file.parent.name == "tables":
            pd.testing.assert_frame_equal(pd.read_csv(ours / file), pd.read_csv(theirs / file))
        elif file.parent.name == "figures":
            read = np.load if file.suffix == ".npy" else np.fromfile
            np.testing.assert_allclose(read(ours / file), read(theirs / file), 1e-6, 1e-12, err_msg=file.name)


@pytest.mark.parametrize("name", EVALUATED)
def test_a_split_evaluation_is_that_of_one_process(alone, split, name):
    assert_same_scores(*(json.loads((folder / f"{name}.json").read_text()) for folder in (split, alone)))
    if name == "grid":
        xr.testing.assert_allclose(*(xr.load_dataset(folder / "backtest.nc") for folder in (split, alone)))


def test_the_commands_start_their_own_processes(alone, tmp_path):
    run, finer = alone / "relative L2", np.random.default_rng(0).normal(size=(3, 10, 14, 2))
    np.savez("finer.npz", x=finer, y=finer, present=finer[..., 0] > -1)
    for name, keys in {"one": [], "two": ["trainer=ddp", "trainer.lattice_parallel=2"]}.items():
        command("predict", f"run={run}", "input=finer.npz", f"output={name}.npy", "device=cpu", *keys)
        command("evaluate", f"run={run}", "task.path=finer.npz", f"output={name}.json", *keys)
    np.testing.assert_allclose(np.load("two.npy"), np.load("one.npy"), rtol=1e-9)
    assert_same_scores(*(json.loads((tmp_path / f"{name}.json").read_text()) for name in ("two", "one")))


def test_a_split_that_cannot_predict_is_refused_before_any_process_starts(alone, refused, monkeypatch):
    monkeypatch.delattr("tdtrain.runs.team.call_on_devices")
    line = ["predict", f"run={alone / 'pooled'}", "input=x.npy", "output=y.npy", "device=cpu"]
    assert "n_heads must be at least 8" in refused(*line, "trainer.lattice_parallel=8")
    assert "must share each" in refused(*line, "trainer.lattice_parallel=2", "trainer.devices=4")
