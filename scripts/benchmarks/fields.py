"""The figures for flow and volumes in docs/results.md.

    python scripts/benchmarks/fields.py flow FOLDER [--rivals fno unet neuralop]
    python scripts/benchmarks/fields.py volumes FOLDER [--experiment hippocampus] [--rivals unet]
    python scripts/benchmarks/fields.py memory SCRATCH_FOLDER

The axial model trains first. Each rival then gets the same task and regularisation, and the steps that fill
the same CPU time. A seed also draws the split, unless folders fix it.
Set OMP_NUM_THREADS=1 to measure one core. `neuralop` is neuraloperator's FNO, which must be installed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import h5py
import nibabel
import numpy as np
from lightning import Callback
from torch import Tensor, nn

import tdtrain

TRIAL_STEPS = 40
LEAST_SHARE = 0.94  # of our time, that a rival must have had
TASKS = {"flow": "trajectories", "volumes": "segmentation"}
REPORTED = ("vrmse", "rollout_vrmse", "blown_up", "dice")
RIVAL_KEYS: dict[tuple[str, str], dict[str, Any]] = {
    ("volumes", "unet"): {"model": {"name": "unet", "d_model": 8}, "optim": {"lr": 0.01}},
}
"""Settings that beat a rival's defaults on validation."""


class PeerFNO(nn.Module):
    def __init__(self, lattice: tdtrain.Lattice, d_input: int, d_output: int) -> None:
        from neuralop.models import FNO

        super().__init__()
        self.net = FNO((16,) * lattice.rank, d_input, d_output, hidden_channels=32)
        # Its own state_dict adds an entry that is no tensor.
        self.net.state_dict = nn.Module.state_dict.__get__(self.net)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x.movedim(-1, 1)).movedim(1, -1)


class CpuClock(Callback):
    """Counts training steps with their loading, and no validation."""

    def __init__(self) -> None:
        self.steps: list[float] = []
        self.since = 0.0

    def on_train_start(self, *arguments: Any) -> None:
        self.since = time.process_time()

    def on_validation_end(self, *arguments: Any) -> None:
        self.since = time.process_time()

    def on_train_batch_end(self, *arguments: Any) -> None:
        self.steps.append(time.process_time() - self.since)
        self.since = time.process_time()


def timed(keys: dict[str, Any], **trainer: Any) -> tuple[list[float], dict[str, Any]]:
    """The seconds of each training step, and the run's result with its config."""
    clock, trainer = CpuClock(), {"name": "cpu", "enable_progress_bar": False} | trainer
    with tempfile.TemporaryDirectory() as out:
        run = tdtrain.train(**keys, trainer=trainer, callbacks=[clock], out=out)
        return clock.steps, run.result | {"config": run.config}


def report(name: str, seed: int, seconds: list[float], result: dict[str, Any]) -> None:
    scores = ", ".join(
        f"{key} {result['test'][key]:.4g}" for key in REPORTED if result["test"].get(key) is not None
    )
    print(
        f"== {name}, seed {seed}: {result['parameters']:,} parameters, {result['steps']:,} steps in "
        f"{sum(seconds):.0f} s; "
        f"val {result['val'][result['metric']]:.4g}; test {scores}",
        flush=True,
    )


def race(options: argparse.Namespace) -> None:
    for seed in options.seeds:
        task: dict[str, object] = {"name": TASKS[options.what], "path": str(options.folder)}
        if options.what == "volumes":  # flow has its own splits
            task |= {"seed": seed, "shuffle": True}
        seconds, result = timed({"task": task, "seed": seed, "experiment": options.experiment})
        report("axial", seed, seconds, result)
        config = result["config"]
        optim = {key: config["optim"][key] for key in ("weight_decay", "ema")}
        for name in options.rivals:
            model = {"model": PeerFNO, "standardize": True} if name == "neuralop" else {"model": name}
            best = RIVAL_KEYS.get((options.what, name), {})
            keys = {"task": config["task"], "seed": seed, **model, **best}
            keys["optim"] = optim | best.get("optim", {})
            report(name, seed, *for_as_long(sum(seconds), keys, config["trainer"]))


def for_as_long(
    seconds: float, keys: dict[str, Any], ours: dict[str, Any]
) -> tuple[list[float], dict[str, Any]]:
    """A run that is validated as often as `ours`. A machine's speed drifts, so a short run is repeated."""
    times, _ = timed(keys, max_steps=TRIAL_STEPS, limit_val_batches=1, limit_test_batches=1)
    while True:
        steps = round(seconds / statistics.median(times))  # the first steps are slower
        interval = max(round(ours["val_check_interval"] * steps / ours["max_steps"]), 1)
        times, result = timed(keys, max_steps=steps, val_check_interval=interval)
        if sum(times) >= LEAST_SHARE * seconds:
            return times, result


def peak_gibibytes(*arguments: object) -> float:
    process = subprocess.Popen(
        [sys.executable, "-m", "tdtrain", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"tdtrain {arguments[0]} failed.")
    return usage.ru_maxrss / 2**20


def memory(folder: Path) -> None:
    """On generated data: 10 GiB in PDEBench's layout, and a volume of 512 × 512 × 200."""
    rng, quiet = np.random.default_rng(0), ["trainer=cpu", "trainer.enable_progress_bar=false"]
    frames = rng.standard_normal((20, 256, 256), np.float32)
    with h5py.File(folder / "large.hdf5", "w") as file:
        dataset = file.create_dataset("tensor", (2048, *frames.shape), np.float32)
        for number in range(len(dataset)):
            dataset[number] = frames + number / 1000
    keys = [f"task.path={folder / 'large.hdf5'}", "task.split=[2040,4,4]", "trainer.max_steps=100"]
    peak = peak_gibibytes("train", "task=trajectories", *keys, *quiet, f"out={folder / 'flow'}")
    print(f"== training from 10 GiB of HDF5: {peak:.2f} GiB", flush=True)

    for number in range(4):
        mask = rng.integers(0, 3, (64, 64, 64), np.uint8)
        for part, values in {
            "images": mask + rng.standard_normal(mask.shape, np.float32),
            "masks": mask,
        }.items():
            (folder / "small" / part).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / "small" / part / f"{number}.nii")
    keys = [f"task.path={folder / 'small'}", "trainer.max_steps=1"]
    peak_gibibytes("train", "task=segmentation", *keys, *quiet, f"out={folder / 'volumes'}")
    large = nibabel.Nifti1Image(rng.standard_normal((512, 512, 200), np.float32), np.eye(4))
    nibabel.save(large, folder / "large.nii")
    keys = [f"run={folder / 'volumes'}", f"input={folder / 'large.nii'}", f"output={folder / 'masks'}"]
    print(f"== predicting 512 × 512 × 200 voxels: {peak_gibibytes('predict', *keys):.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=[*TASKS, "memory"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rivals", nargs="*", default=[])
    parser.add_argument("--experiment")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    if options.what != "memory":
        return race(options)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        return memory(Path(scratch))


if __name__ == "__main__":
    main()
