"""Short runs: with each trainer preset, and on two processes that are killed, split or sharded."""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from safetensors.torch import load_file

from tdtrain.api import train
from tdtrain.doctor.checkup import Finding, attempt
from tdtrain.processes import Killed

STEPS, KILLED_AT = 12, 7
PRESET_STEPS, LEAST_R2 = 40, 0.5


def check_presets(scratch: Path) -> Iterator[Finding]:
    presets = ["cpu", "default", "gpu", "ddp"] if torch.cuda.device_count() else ["cpu", "default", "ddp"]
    for preset in presets:
        yield attempt(f"trainer={preset}", partial(_train_with, preset, scratch / preset))


def _train_with(preset: str, out: Path) -> Finding:
    task = {"name": "cumsum", "shape": [2, 3], "occupancy": 0.7, "n_val": 32, "n_test": 32}
    trainer = {"name": preset, "max_steps": PRESET_STEPS, "enable_progress_bar": False}
    run = train(task, model="axial", trainer=trainer, out=out)
    used, r2 = run.config["trainer"], run.result["test"]["r2"]
    setting = f"{used['devices']} × {used['accelerator']}, {used['precision']}"
    detail = f"{setting}; R² {r2:.2f} after {PRESET_STEPS} steps; limit {LEAST_R2}"
    return Finding(f"trainer={preset}", "ok" if r2 > LEAST_R2 else "FAILED", detail)


class KillMidway(Callback):
    def on_train_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        if trainer.global_step == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)


def check_resume(scratch: Path) -> Iterator[Finding]:
    """Against one process, which also shows that the two add up their gradients correctly."""
    accelerator = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    trainer = {
        "accelerator": accelerator,
        "precision": "64",
        "max_steps": STEPS,
        "enable_progress_bar": False,
    }

    def run(name: str, devices: int, way: Any = (), **keys: Any) -> dict[str, torch.Tensor]:
        task = {"name": "cumsum", "shape": [3, 4], "occupancy": 0.7, "n_val": 8, "n_test": 8}
        keys |= {"trainer": trainer | dict(way, devices=devices), "checkpoint": {"every_n_steps": 5}}
        return load_file(train(task, model="axial", out=scratch / name, **keys).path / "model.safetensors")

    with suppress(Killed):
        run("two", 2, callbacks={"kill": KillMidway()})
    if (scratch / "two" / "result.json").exists() or not any((scratch / "two").rglob("*.ckpt")):
        yield Finding("kill and resume", "FAILED", "the first attempt did not get as far as its kill")
        return
    resumed, unbroken = run("two", 2, callbacks={"kill": None}), run("one", 1)

    def compared(check: str, how: str, weights: dict[str, torch.Tensor]) -> Finding:
        gap = max(float((weights[name] - weight).abs().max()) for name, weight in unbroken.items())
        detail = f"two processes on {accelerator}, {how}; weights {gap:.0e} from one unbroken"
        return Finding(check, "ok" if gap < 1e-6 else "FAILED", detail)

    yield compared("kill and resume", f"killed at step {KILLED_AT}", resumed)
    check, way = "split and sharded", {"lattice_parallel": 2, "strategy": "fsdp"}
    yield attempt(check, lambda: compared(check, "with a slab each and FSDP", run("split", 2, way)))
