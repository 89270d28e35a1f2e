"""Another value for any key of any task changes what the task gives, is refused, or gets a note."""

import hashlib
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from own_parts import samples
from PIL import Image

from tdtrain import UsageError
from tdtrain.config import presets
from tdtrain.config.build import build_task
from tdtrain.config.request import Request
from tdtrain.data.draws import Draw

OTHER = {
    **{
        "seed": 1,
        "split": [0.6, 0.2, 0.2],
        "names": ["a", "b"],
        "path": "./nowhere",
        "test_path": "./nowhere",
    },
    **{"shape": [4, 4], "axis": 0, "occupancy": 0.7, "n_val": 3, "n_test": 3, "frames": 2, "substeps": 2},
    "draws": "parts",
    **{"spread": 0.1, "drift": 0.1, "rollout": 2, "permutation": "shared", "n_pairs": 2, "n_values": 3},
    **{"swap": [0, 0], "tile": 2, "x": "y", "y": "x", "present": "holes", "missing": [1], "rank": 3},
    **{
        "channels_first": True,
        "time": True,
        "kind": "classification",
        "loss": "rel_l2",
        "symmetries": ["flip"],
        "periodic": ["axis0"],
    },
    **{"train": samples(9, 3), "val": samples(9, 4), "test": samples(9, 5), "n_classes": 3},
    **{"image": "a", "label": "a", "config": "a", "revision": "a", "split_names": {"a": "val"}, "size": 4},
    **{
        "channels": 3,
        "mean": [0.1],
        "std": [0.9],
        "value_range": [0, 100],
        "flip": True,
        "crop": 1,
        "stretch": 0.1,
    },
    **{"axes": [], "target": "price", "covariates": ["price"], "context": 5, "horizon": 2, "season": 5},
    **{"quantiles": [0.1, 0.9], "frequency": "30min", "calendar_features": False, "time_tokens": 2},
    **{"anchor": "last", "metric": "mse", "max_values": 10, "time_format": "%H", "timezone": "Asia/Tokyo"},
    **{"encoding": "utf-16", "sheet": "a", "header": False, "decimal": "comma"},
    **{"future_covariates": ["price"], "static_covariates": ["price"], "bounds": [2, 3], "smoothing": False},
    **{"recency": 5, "max_forecasts": 4, "fallback": False, "refit": True, "mark": True},
    **{"shuffle": True, "groups": "a", "same_units": False},
}
WITH_OTHER_KEYS = {
    "mask": ({"occupancy": 0.5}, "fixed"),
    "resample": ({"size": 5}, "nearest"),
    "dayfirst": ({"path": "either_order.csv"}, True),
    "duplicates": ({"path": "twice.csv"}, "sum"),
    "not_missing": ({"path": "coded"}, [-9999]),
    "absent_rows": ({"path": "holes.csv"}, "zero"),
    "hide_together": ({"absent_rows": "zero", "covariates": ["price"]}, False),
}
"""Keys that matter only beside others, or for some files."""
BASES = {
    "arrays": {"path": "arrays.npz"},
    "datasets": {"train": samples(9), "val": samples(9, 1)},
    "images": {"path": "images"},
    "table": {"path": "table.csv", "time": "day", "axes": ["shop"], "target": "sold", "context": 4},
    "grid": {"path": "grid.nc", "target": "sold", "context": 4},
}
BASES["impute"] = BASES["table"]
OF_ONE_TASK = {
    "table": {"mix": ({}, True)},
    "grid": {"mix": ({}, False), "periodic": ({}, ["shop"]), "weights": ({}, "latitude")},
    "datasets": {"x": ({}, "image"), "y": ({}, "label")},
    "trajectories": {
        **{"context": ({}, 2), "unroll": ({}, 2), "start": ({}, 6), "periodic": ({}, ["x"]), "rank": ({}, 1)},
        "ignore": ({}, ["diffusivity"]),
        "split_names": ({"path": "frames.h5"}, {"a": "val"}),
        "vectors": ({"symmetries": ["flip"]}, ["density"]),
        "pseudo": ({"symmetries": ["flip"]}, ["density"]),
    },
    "segmentation": {
        **{"images": ({}, [0]), "masks": ({}, [0]), "ignore": ({}, 2), "window": ({}, [16, 16])},
        **{"overlap": ({"window": [16, 16]}, 0.8), "spacing": ({}, [1, 1]), "normalize": ({}, "dataset")},
        **{"foreground": ({"window": [16, 16]}, 1), "augment": ({}, 0), "flip": ({}, ["width"])},
        **{"distort": ({}, 1), "slice_axis": ({}, "height")},
        "split": ({}, [4, 2, 2]),
    },
}
BASES |= {"trajectories": {"rollout": 3}, "segmentation": {"split": [4, 1, 1]}}
PANELS = ("table", "grid", "impute")
MASKED = [(np.ma.masked_equal(np.arange(i, i + 6.0).reshape(3, 2), 9), i % 2) for i in range(12)]
TAGGED = {
    "arrays": {"path": "tagged.h5"},
    "datasets": {"train": MASKED[:8], "val": MASKED[8:]},
    "images": {"path": "tagged"},
    "segmentation": {"path": "tagged"},
    "trajectories": {"path": "frames.h5"},
}
"""Data in which 9 is marked as missing, and whose images have 16-bit colour and a further band."""
for task, data in TAGGED.items():
    OF_ONE_TASK[task] = OF_ONE_TASK.get(task, {}) | {
        **{"missing": (data, [1]), "not_missing": (data, [9]), "mask_and_scale": (data, False)},
        **{"bands": (data, "visible"), "colour_bits": (data, 8)},
        "allow_copies": (
            data
            | (
                {"test": data["train"]}
                if "train" in data
                else {"test_path": data["path"], "split": [12, 4, 20]}
            ),
            True,
        ),
    }
OF_ONE_TASK["datasets"]["not_missing"] = (
    {"train": [(np.full((3, 2), -9999.0), 0), *MASKED[:8]], "val": MASKED[8:]},
    [-9999],
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    x, y = random.integers(0, 4, (2, 20, 3, 4)).astype(np.float32)
    np.savez(folder / "arrays.npz", x=x, y=y, holes=random.random(x.shape) < 0.8)
    for i in range(20):
        (folder / "images" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 255, (8, 8), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "images" / "ab"[i % 2] / f"{i}.png")
    write_tagged(folder, random.integers(1, 9, (20, 8, 8, 4), dtype=np.uint16))
    index = pd.MultiIndex.from_product(
        [pd.date_range("2020", periods=120, freq="h"), ["a", "b"]], names=["day", "shop"]
    )
    table = pd.DataFrame(random.integers(1, 20, (240, 2)) / 2, index, ["sold", "price"])
    coded = table.assign(sold=[-9999, *table.sold[1:]])
    for name, each in {"table": table, "twice": pd.concat([table, table]), "coded": coded}.items():
        each.to_csv(folder / f"{name}.csv")
    table.drop(table.index[5]).to_csv(folder / "holes.csv")
    table.to_xarray().to_netcdf(folder / "grid.nc")
    coded.to_xarray().to_netcdf(folder / "coded.nc")
    days = [f"01/{month:02}/{year}" for year in range(2000, 2010) for month in range(1, 13) for _ in "ab"]
    table.reset_index().assign(day=days).to_csv(folder / "either_order.csv", index=False)
    return folder


def write_tagged(folder, values):
    values[..., 0, :] = 9
    for file, name, others in (("tagged.h5", "x", {"y": values}), ("frames.h5", "tensor", {})):
        with h5py.File(folder / file, "w") as store:
            store.create_dataset(name, data=values).attrs["_FillValue"] = 9
            store.update(others)
    for part in ("images", "masks"):  # which are two classes to `images`
        (folder / "tagged" / part).mkdir(parents=True)
    for i, bands in enumerate(values):
        options = {"photometric": "rgb", "extrasamples": [0], "extratags": [(42113, "s", 0, "9", True)]}
        tifffile.imwrite(folder / "tagged" / "images" / f"{i}.tif", bands, **options)
        tifffile.imwrite(
            folder / "tagged" / "masks" / f"{i}.tif", np.ascontiguousarray(bands[..., [0] * 4] % 2), **options
        )


def outcome(name, keys):
    try:
        return digest(name, build_task(Request({"task": {"name": name} | keys}).config()))
    except UsageError as error:
        assert "There is no key" not in str(error)
        return str(error)


def digest(name, task):
    """Of all that training takes from the task."""
    batches = [task.train_batch(Draw(0, step, 8)) for step in range(3)] + [
        task.batch("test", torch.arange(1))
    ]
    values, _ = task.description.stored()
    values.pop("facts")  # a key that was only written down has had no effect
    objective = {key: each for key, each in vars(task.objective).items() if isinstance(each, str | bool)}
    sizes = [task.size(split) for split in ("val", "test")]
    tensors = [part.numpy() for batch in batches for part in batch[:3] if part is not None]
    findings = (
        task.findings(lambda batch: batch.x.nan_to_num(), 8).test_metrics if name == "diffusion" else {}
    )
    if name == "trajectories":
        findings = task.start, task.rollout
    if name == "segmentation":
        findings = task.objective.windows
    if name in PANELS:
        after = task.calibrated(lambda x, present: torch.zeros(*x.shape[:-1], values["d_output"]), 8)
        findings = after is task, task.for_refit() is None, getattr(task, "mark", None)
        tensors += [
            batches[-1].extra[key].numpy() for key in ("floor", "ceiling") if key in batches[-1].extra
        ]
    text = repr([values, objective, sizes, findings, task.summary(), sorted(task.baselines())])
    return hashlib.sha256(pickle.dumps([text, [each.tobytes() for each in tensors]])).digest()


@pytest.mark.parametrize("name", presets.choices("task"))
@pytest.mark.slow
def test_each_key_of_a_task_has_an_effect(name, files, monkeypatch, caplog):
    monkeypatch.chdir(files)
    base = BASES.get(name, {"n_val": 4, "n_test": 4})
    usual, idle = outcome(name, base), []
    assert isinstance(usual, bytes), usual
    assert outcome(name, base) == usual
    for key in presets.preset("task", name)["task"].keys() - {"name"}:
        beside, other = OF_ONE_TASK.get(name, {}).get(key) or WITH_OTHER_KEYS.get(key) or ({}, OTHER[key])
        if beside.get("path") == "coded":
            beside = {"path": "coded.nc" if name == "grid" else "coded.csv"}
        if name in PANELS:
            other = {"time": "shop", "axes": ["price"], "loss": "mse"}.get(key, other)
        if outcome(name, base | beside | {key: other}) == (outcome(name, base | beside) if beside else usual):
            idle.append(key)
    assert not [key for key in idle if f"task.{key} has no" not in caplog.text]
