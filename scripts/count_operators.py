"""The operators in a default training step, and the shapes that a mask per sample gives. Needs no GPU.

A step is the forward pass, a squared error and the backward pass of the default cumsum model, under bf16
autocast. Launches are the operators that are neither views nor allocations.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from tdtrain import Lattice, LatticeModel
from tdtrain.testing.emulation import Call, OperatorLog, cuda_autocast

BATCH, SHAPE, STEPS = 16, (8, 8), 200
MODELS = [
    ("flatten", "attention"),
    ("kernel", "attention"),
    *((composition, mixer) for mixer in ("mamba", "s4d") for composition in ("axial", "flatten")),
]
PATHS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "GPU": cuda_autocast,
    "CPU": partial(torch.autocast, "cpu", torch.bfloat16),
}


def default_model(composition: str, mixer: str) -> LatticeModel:
    return LatticeModel(Lattice(SHAPE), 1, 1, composition, mixer, d_model=32, n_layers=4)


def step(model: LatticeModel, path: str, present: Tensor | None = None) -> list[Call]:
    x = torch.randn(BATCH, *SHAPE, 1, device=model.head.weight.device)
    model.zero_grad()
    with OperatorLog() as log:
        with PATHS[path]():
            loss = (model(x, present) - x).square().mean()
        loss.backward()
    return log.calls


def operators() -> None:
    print("| Model | GPU's path: launches | With views | CPU's path: launches | With views |")
    print("|---|--:|--:|--:|--:|")
    for names in MODELS:
        logs = [step(default_model(*names), path) for path in PATHS]
        counts = [f"{sum(call.launches for call in calls)} | {len(calls)}" for calls in logs]
        print("|", " | ".join([", ".join(names), *counts]), "|")


def shapes() -> None:
    print(f"\n| Half the cells present | Steps that differ in any shape, of {STEPS} |\n|---|--:|")
    for composition in ("flatten", "axial", "kernel"):
        model, masks = (
            default_model(composition, "attention").to("meta"),
            torch.rand(STEPS, BATCH, *SHAPE) < 0.5,
        )
        logs = (step(model, "CPU", present) for present in masks)  # autocast leaves meta tensors alone
        seen = {tuple(call.shapes for call in calls if call.devices == {"meta"}) for calls in logs}
        print(f"| {composition} | {len(seen)} |")


if __name__ == "__main__":
    torch.manual_seed(0)
    operators()
    shapes()
