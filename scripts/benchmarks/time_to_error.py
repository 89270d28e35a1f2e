"""How soon tdtrain reaches the validation error that torch-dimensions has after 15 seconds.

    OMP_NUM_THREADS=1 python scripts/benchmarks/time_to_error.py DATA_FOLDER OUT_FOLDER [--only darcy]

Each run has a time budget, with its schedule fitted to that, and is validated once, at its end. Budgets are
halved or doubled until two enclose the error, and the time is interpolated between them. Runs are kept in
OUT_FOLDER, and are not repeated.
"""

import argparse
import json
import logging
import math
import statistics
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch
from rivals import PeerModel
from timing import print_header, print_row

from tdtrain import GlobalLossCount, LatticeDataModule, LatticeModule
from tdtrain.config.build import build_task, with_task_defaults
from tdtrain.config.request import Request
from tdtrain.files import write_json
from tdtrain.processes import keep_freed_memory

PEER_SECONDS, SHORTEST, LONGEST = 15.0, 0.2, 30.0
SEEDS = (0, 1, 2)
BEIJING = {
    "time": ["year", "month", "day", "hour"],
    "axes": ["station"],
    "target": ["PM2.5", "PM10", "SO2", "NO2", "CO", "O3"],
}
RACES: dict[str, tuple[str, dict[str, Any]]] = {
    "cumsum": ("flatten", {"name": "cumsum"}),
    "sparse cumsum": ("axial", {"name": "cumsum", "shape": [24, 24], "occupancy": 0.2, "mask": "fixed"}),
    "darcy": (
        "axial",
        {"name": "arrays", "path": "grids/darcy_train_16.npz", "loss": "rel_l2", "shuffle": True},
    ),
    "fashion": (
        "vit",
        {"name": "images", "path": "images/fashion_mnist", "shuffle": True, "allow_copies": True},
    ),
    "beijing": ("axial", {"name": "table", "path": "panels/beijing_air.csv.gz", "mix": True} | BEIJING),
}
PEER_DEPTHS = {"fashion": (2, 4)}
"""Elsewhere the peer has tdtrain's depth. Here that counts on a convolution, which the peer lacks."""
Curve = dict[float, float]
"""The median error after each budget of seconds."""


class Setting(NamedTuple):
    """Of the peer."""

    optimiser: str
    rate: float
    layers: int


class Race:
    """Both sides get the same batches, width and patches, and the same loop."""

    def __init__(self, name: str, data: Path, out: Path) -> None:
        self.composition, self.keys = RACES[name]
        self.name = name
        self.keys = self.keys | ({"path": str(data / self.keys["path"])} if "path" in self.keys else {})
        self.file = out / f"{name}.json"
        self.errors: dict[str, float] = json.loads(self.file.read_text()) if self.file.exists() else {}
        self.prepared = cache(self._prepare)

    def best_setting(self) -> Setting:
        depths = PEER_DEPTHS.get(self.name, [len(self._our_model().stack.plan)])
        found = [self._best_rate(optimiser, layers) for optimiser in ("adamw", "muon") for layers in depths]
        return min(found, key=partial(self.peer, PEER_SECONDS, SEEDS[0]))

    def _best_rate(self, optimiser: str, layers: int) -> Setting:
        """From tdtrain's own rate, in steps of about three, for as long as the error falls."""
        best, error = (
            Setting(optimiser, self.prepared()[1].optim.lr, layers),
            partial(self.peer, PEER_SECONDS, SEEDS[0]),
        )
        start = best
        for factor in (10**0.5, 10**-0.5):
            while error(tried := best._replace(rate=_rounded(best.rate * factor))) < error(best):
                best = tried
            if best != start:
                break
        return best

    def ours(self, seconds: float, seed: int) -> float:
        return self._kept(f"tdtrain {seconds} {seed}", seconds, seed, lambda: {"model": self.composition})

    def peer(self, seconds: float, seed: int, setting: Setting) -> float:
        def keys() -> dict[str, Any]:
            (task, config), patches = self.prepared(), self._our_model().patches
            torch.manual_seed(seed)
            sizes = config.model.d_model, setting.layers, patches.sizes[0] if patches else 1
            model = PeerModel(task.description, self.composition, *sizes)
            optim = {"name": setting.optimiser, "lr": setting.rate}
            return {"model": model, "standardize": True, "optim": optim}

        return self._kept(f"peer {seconds} {seed} {setting}", seconds, seed, keys)

    def _our_model(self) -> Any:
        return LatticeModule.for_task(self.prepared()[0], model=self.composition).get_submodule("model.model")

    def _prepare(self) -> tuple[Any, Any]:
        config = Request({"task": self.keys, "model": self.composition}).config()
        task = build_task(config)
        return task, with_task_defaults(config, task)

    def _kept(self, name: str, seconds: float, seed: int, keys: Callable[[], dict[str, Any]]) -> float:
        if name not in self.errors:
            task, config = self.prepared()
            module = LatticeModule.for_task(task, seed=seed, **keys())
            data = LatticeDataModule(task, config.batch_size, seed=seed)
            quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
            lightning.Trainer(
                max_time={"seconds": seconds},  # type: ignore[dict-item]
                max_epochs=-1,
                limit_val_batches=0,
                gradient_clip_val=config.trainer.gradient_clip_val,
                callbacks=[GlobalLossCount()],
                enable_checkpointing=False,
                enable_model_summary=False,
                **quiet,
            ).fit(module, data)
            (scores,) = lightning.Trainer(**quiet).validate(module, data, verbose=False)
            score = scores[f"val/{task.objective.metric}"]
            self.errors[name] = 1 - score if task.objective.higher_is_better else score
            write_json(self.file, self.errors)
        return self.errors[name]


def _rounded(rate: float) -> float:
    return float(f"{rate:.1g}")


def seconds_to(error: float, train: Callable[[float, int], float], start: float) -> float:
    curve: Curve = {}
    budget = start
    while SHORTEST <= budget <= LONGEST and budget not in curve:
        curve[budget] = statistics.median(train(budget, seed) for seed in SEEDS)
        budget = budget / 2 if curve[budget] <= error else budget * 2
    enough = min((seconds for seconds in curve if curve[seconds] <= error), default=math.inf)
    if enough / 2 not in curve:
        return enough
    return enough / 2 ** (math.log(error / curve[enough]) / math.log(curve[enough / 2] / curve[enough]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=RACES, default=RACES)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the peer's notices
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    keep_freed_memory()
    gains = []
    print_header("Task", "Error", "Peer's optimiser", "Rate", "Layers", "tdtrain's seconds", "Sooner")
    for name in options.only:
        race = Race(name, options.data, options.out)
        setting = race.best_setting()
        error = statistics.median(race.peer(PEER_SECONDS, seed, setting) for seed in SEEDS)
        seconds = seconds_to(error, race.ours, PEER_SECONDS / 4)
        gains.append(PEER_SECONDS / seconds)
        print_row(name, f"{error:.3g}", *setting, f"{seconds:.1f}", f"{gains[-1]:.1f}×")
    print(f"\nGeometric mean: {math.prod(gains) ** (1 / len(gains)):.1f}×")


if __name__ == "__main__":
    main()
