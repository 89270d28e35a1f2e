"""A pass of tdtrain's attention models beside the same in plain PyTorch, each eager and compiled.

It runs on a GPU if there is one, in bf16 if the card has it. A sparse case has a mask for each sample.
"""

import argparse
import math
import random
import statistics
from typing import NamedTuple

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from rivals import PlainTransformer
from timing import Bench, Pass, our_model, print_header, print_row, random_mask

from tdtrain import LatticeModel
from tdtrain.processes import keep_freed_memory
from tdtrain.training.compiling import compile_in_place, graph_input


class Case(NamedTuple):
    composition: str
    shape: tuple[int, ...]
    batch: int
    width: int
    occupancy: float = 1
    layers: int = 3

    def __str__(self) -> str:
        present = f", {self.occupancy:.0%} present" if self.occupancy < 1 else ""
        sizes = f"batch {self.batch}, width {self.width}"
        return f"{self.composition}, {'×'.join(map(str, self.shape))}{present}, {sizes}"

    def models(self) -> tuple[LatticeModel, PlainTransformer]:
        heads = max(4, self.width // 64)
        sizes = {"d_model": self.width, "n_layers": self.layers, "n_heads": heads, "mlp_ratio": 2}
        ours = our_model(self.shape, self.composition, checkpoint=False, **sizes)
        return ours, PlainTransformer(self.shape, self.composition == "axial", self.width, self.layers, heads)


SIZES = {
    "tiny": [Case("axial", (8, 8), 2, 32, layers=2)],
    "cpu": [
        Case("flatten", (24, 20), 8, 64),
        Case("axial", (14, 18, 16), 2, 64),
        Case("axial", (14, 18, 16), 1, 256),
        Case("flatten", (14, 14), 8, 384),
        Case("flatten", (14, 14), 4, 768),
        Case("axial", (14, 18, 16), 2, 256, 0.1),
        Case("flatten", (16, 16, 16), 2, 256, 0.1),
    ],
    "gpu": [
        Case("axial", (8, 8), 16, 32),
        Case("axial", (32, 32, 32), 8, 256),
        Case("flatten", (16, 16, 16), 8, 512),
        Case("axial", (32, 32, 32), 8, 256, 0.1),
    ],
}


def passes_of(bench: Bench, case: Case, compiled: bool) -> tuple[Pass, Pass]:
    """Ours is given its mask's tables, which a run builds in the loader."""
    shape, (ours, plain) = (case.batch, *case.shape), case.models()
    present = random_mask(shape, case.occupancy)
    tables = present if present is None else ours.to(bench.device).mask_indexer()(present)
    if compiled:
        compile_in_place(ours, varying_mask=present is not None)
        tables = graph_input(ours, present, torch.empty(0, device=bench.device))
        plain.compile()
    if present is not None and case.composition == "flatten":
        plain.longest = int(present.flatten(1).sum(1).max())
    return bench.one_pass(ours, shape, tables), bench.one_pass(plain, shape, present)


def measure(bench: Bench, case: Case) -> None:
    torch.compiler.reset()
    (ours, plain), (ours_compiled, plain_compiled) = (passes_of(bench, case, mode) for mode in (False, True))
    flops = bench.flops(ours)
    times: dict[Pass, list[float]] = {run: [] for run in (ours, ours_compiled, plain, plain_compiled)}
    for _ in range(bench.repeats):
        for run in random.sample([*times], len(times)):
            bench.timed(run)  # a pass that follows another model's finds the caches cold
            times[run].append(bench.timed(run))
    medians = [statistics.median(seconds) for seconds in times.values()]
    rate, peak = flops / min(medians[:2]), _peak(bench)
    print_row(
        case,
        *(f"{1e3 * seconds:.3g}" for seconds in medians),
        *(f"{min(medians[2:]) / seconds:.2f}×" for seconds in medians[:2]),
        f"{rate / 1e12:.3g}" + (f", {rate / peak:.0%} of the peak" if math.isfinite(peak) else ""),
    )


def _peak(bench: Bench) -> float:
    dtype = torch.bfloat16 if bench.precision == "bf16" else torch.float32
    return (bench.device.type == "cuda" and get_available_flops(bench.device, dtype)) or math.inf


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", choices=SIZES, default="cpu" if device.type == "cpu" else "gpu")
    parser.add_argument("--precision", choices=["float32", "bf16"], default="bf16" if has_bf16 else "float32")
    arguments = parser.parse_args()
    keep_freed_memory()  # as `tdtrain train` does; it holds for both models
    bench = Bench(device, arguments.precision, repeats=11)
    print(f"{device}, {bench.precision}. Speed-ups are over the faster of plain PyTorch's two.")
    times = "ms", "Compiled", "Plain PyTorch", "Compiled"
    print_header("Case", *times, "Speed-up", "Compiled", "TFLOP/s")
    for case in SIZES[arguments.sizes]:
        measure(bench, case)


if __name__ == "__main__":
    main()
