"""A folder is reused only for the same objects and data."""

import functools
import importlib
import os
import subprocess
import sys
import textwrap
import threading

import datasets
import h5py
import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
import xarray as xr
from commands import ROOT
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import tdtrain
from tdtrain.runs.digests import UNKNOWN, object_digest
from tdtrain.runs.digests.objects import Walk
from tdtrain.tasks import Arrays

pytestmark = pytest.mark.usefixtures("no_figures")
X = torch.randn(40, 3, 4, 1, generator=torch.Generator().manual_seed(0))
CELL = """
import dataclasses, enum, functools, math, torch
from torch import nn

SCALE, NAMES, SEEN = 2, {"a", "b", "c"}, []

class Kind(enum.Enum):
    PLAIN = 1

@dataclasses.dataclass
class Options:
    rate: float = 0.5

@functools.cache
def helper(x, shift=1):
    return math.e * x + shift

class Base(nn.Module):
    width = 3

    @property
    def gain(self):
        return 4

class Net(Base):
    def __init__(self, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(self.width, 3) for _ in range(depth))
        self.options, self.kind, self.act = Options(), Kind.PLAIN, torch.relu
        self.register_buffer("mix", torch.ones(3))

    @torch.no_grad()
    def forward(self, x):
        SEEN.append(x)
        return sum(helper(x) * SCALE for name in NAMES if name in {"b", "c"})

made = Net()
"""
EDITS = [
    ("SEEN = 2", "SEEN = 3"),
    ('"a", "b"', '"d", "b"'),
    ("shift=1", "shift=2"),
    ("math.e", "math.pi"),
    ("return 4", "return 5"),
    ("rate: float = 0.5", "rate: float = 0.6"),
    ("PLAIN = 1", "PLAIN = 2"),
    ("torch.relu", "torch.tanh"),
    ("torch.ones(3)", "torch.zeros(3)"),
    ("helper(x) * SCALE", "helper(x) + SCALE"),
    ("Net()", "Net(3)"),
    ("Net()", "Net().requires_grad_(False)"),
]


def run_cell(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names["made"]


def test_a_cell_run_again_is_the_same_whatever_its_comments():
    commented = CELL.replace(
        "        SEEN.append", '        """Why."""\n\n        # how\n        SEEN.append'
    )
    assert object_digest(run_cell(CELL)) == object_digest(run_cell(commented.replace("[]", "[1]")))


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_any_edit_to_what_a_cell_does_is_a_change(old, new):
    assert old in CELL
    assert object_digest(run_cell(CELL)) != object_digest(run_cell(CELL.replace(old, new)))


@pytest.mark.slow
def test_a_script_is_the_same_in_another_process():
    script = f"{CELL}\nfrom tdtrain.runs.digests import object_digest\nprint(object_digest(made))"
    env = os.environ | {"PYTHONHASHSEED": "5", "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.strip() == object_digest(run_cell(CELL))


def with_one(value):
    """Many samples, of which one has this value."""
    values = np.zeros((3001, 2))
    values[1234, 1] = value
    return values


class Noisy(Dataset):
    def __init__(self, values):
        self.values, self.lock, self.rng = values, threading.Lock(), np.random.default_rng(0)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        return self.values[row] + self.rng.normal()


class OnDisk(Dataset):
    def __init__(self, value):
        np.save("values.npy", np.full(3, value))

    def __len__(self):
        return 3

    def __getitem__(self, row):
        return np.load("values.npy")[row]


class Opaque(Dataset):
    def __init__(self, value):
        self.values = memoryview(with_one(value)[1200:1400, 1].copy())

    def __len__(self):
        return 200

    def __getitem__(self, row):
        return self.values[row]


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class Data(lightning.LightningDataModule):
    def __init__(self, value):
        super().__init__()
        self.save_hyperparameters()
        self.loader = DataLoader(TensorDataset(X), shuffle=True)


class Module(lightning.LightningModule):
    def __init__(self, value):
        super().__init__()
        self.save_hyperparameters()
        self.rnn, self.score = nn.LSTM(2, 2), torchmetrics.Accuracy("multiclass", num_classes=3)
        self.trainer = lightning.Trainer(logger=False)


def in_hdf5(value):
    file = h5py.File(f"{os.urandom(4).hex()}.h5", "w")
    file["x"] = with_one(value)
    return file


def table(value):
    return datasets.Dataset.from_dict({"x": with_one(value), "name": ["a"] * 3001})


MAKERS = {
    "array": with_one,
    "mask": lambda value: np.ma.masked_equal(with_one(1), value),
    "bfloat16": lambda value: torch.tensor(with_one(value)).bfloat16(),
    "sparse": lambda value: torch.tensor(with_one(value)).to_sparse(),
    "frame": lambda value: pd.DataFrame(with_one(value)).assign(name="a", day=pd.Timestamp("2020", tz="UTC")),
    "xarray": lambda value: xr.DataArray(with_one(value)),
    "units": lambda value: xr.DataArray([1.0], attrs={"units": f"m{value}"}),
    "hdf5": in_hdf5,
    "list": lambda value: [(row, 0) for row in with_one(value)],
    "subset": lambda value: Subset(TensorDataset(torch.tensor(with_one(value))), range(2000)),
    "noisy": lambda value: Noisy(with_one(value)),
    "on disk": OnDisk,
    "opaque": Opaque,
    "stream": lambda value: Stream(with_one(value)),
    "hugging face": table,
    "selection": lambda value: table(0).map(lambda row, i: {"i": i}, with_indices=True).select([value]),
    "transform": lambda value: table(0).with_transform(lambda rows: {"x": rows["x"] * value}),
    "streamed table": lambda value: table(value).to_iterable_dataset().shuffle(seed=0),
    "class weights": lambda value: nn.CrossEntropyLoss(torch.tensor([1.0, value])),
    "class": lambda value: [nn.L1Loss, nn.MSELoss][value - 1](),
    "activation": lambda value: nn.Sequential(nn.LazyLinear(2), [nn.ReLU, nn.Tanh][value - 1]()),
    "closure": lambda value: lambda x: x * value,
    "added to": lambda value: (lambda bias: lambda x: bias.add(x))(torch.tensor(value)),
    "partial": lambda value: functools.partial(nn.functional.huber_loss, delta=value),
    "traced": lambda value: torch.jit.trace(nn.Sequential(nn.LeakyReLU(value / 10)), X),
    "compiled": lambda value: torch.compile(nn.LeakyReLU(value / 10)),
    "optimizer": lambda value: torch.optim.SGD(nn.Linear(2, 2).parameters(), lr=value),
    "lattice model": lambda value: tdtrain.LatticeModel(tdtrain.Lattice((3, 4)), 1, 1, n_heads=value),
    "module": Module,
    "datamodule": Data,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_an_object_made_again_is_the_same_and_one_value_makes_it_another(make):
    first = make(1)
    digest = object_digest(first)
    assert not digest.startswith(UNKNOWN)
    assert digest == object_digest(first) == object_digest(make(1)) != object_digest(make(2))


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_an_xarray_dataset_is_the_same_once_saved_and_opened(format):
    values = np.where(X[:6, :, 0, 0] > 1, -np.nan, X[:6, :, 0, 0])
    times = np.arange("2020-01-01", "2020-01-07", dtype="M8[D]").astype("M8[s]")
    variables = {
        "v": (("time", "site"), values, {"units": "K", "valid_range": [-9, 9]}),
        "a": ("site", [1, 2, 3]),
    }
    dataset = xr.Dataset(variables, {"time": times, "site": ["x", "yy", "z"], "height": 2.0})
    dataset.to_netcdf("saved.nc", format=format)
    with xr.open_dataset("saved.nc") as opened:
        assert object_digest(opened) == object_digest(dataset)


class Counting(nn.Module):
    calls = 0

    def __init__(self, gain=1.0):
        super().__init__()
        self.norm, self.linear, self.gain = nn.BatchNorm2d(3), nn.LazyLinear(1), gain

    def forward(self, x):
        Counting.calls += 1
        self.last = self.linear(self.norm(x)) * self.gain
        self.last, output = self.last.detach(), self.last
        return output


def train(**keys):
    return tdtrain.train(Arrays(x=X, y=X.cumsum(2)), trainer={"max_steps": 2}, out="run", **keys)


def test_training_an_object_does_not_change_it_but_setting_an_attribute_does():
    model = Counting()
    result = train(model=model).result
    assert train(model=model).result == train(model=Counting()).result == result
    model.gain = 2.0
    with pytest.raises(tdtrain.UsageError, match="model: the contents"):
        train(model=model)


def test_what_one_object_was_trained_into_says_nothing_of_another():
    model = nn.Dropout(0.5)
    walk = Walk(model)
    model.p, model.stream = 0.1, (row for row in X)
    walk.accept_changes()
    assert not Walk(model).opaque
    del model.stream
    walk.accept_changes()
    assert Walk(model).digest == walk.digest != Walk(nn.Dropout(0.1)).digest


def test_what_cannot_be_compared_is_refused():
    gains = (1.0 for _ in range(99))

    def loss(prediction, target):
        return next(gains) * (prediction - target).square().mean()

    train(loss=loss)
    with pytest.raises(tdtrain.UsageError, match=r"loss cannot be compared.* generator"):
        train(loss=loss)


def test_an_importable_class_is_known_by_its_code(tmp_path, monkeypatch):
    def write(gain, comment=""):
        source = f"""
            import torch, edited_gains
            class Net(torch.nn.Linear):  # {comment}
                def forward(self, x):
                    return super().forward(x) * edited_gains.GAIN
            """
        (tmp_path / "edited_net.py").write_text(textwrap.dedent(source))
        (tmp_path / "edited_gains.py").write_text(f"GAIN = {gain}")
        for name in ("edited_net", "edited_gains"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return {"_target_": "edited_net.Net", "in_features": 1, "out_features": 1}

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert train(model=write(1)).result == train(model=write(1, "a remark")).result
    with pytest.raises(tdtrain.UsageError, match=r"model: the contents of edited_net\.Net"):
        train(model=write(2))
