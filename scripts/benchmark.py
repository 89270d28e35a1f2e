"""tdtrain against torch-dimensions, side by side in one process. Needs the `bench` extra."""

import os
import statistics
import warnings
from functools import partial
from typing import Any, NamedTuple

from timing import WIDTH, Bench, depth, our_model, print_header, print_row, random_mask
from torch import nn

from tdtrain.mixers import S4D


class Case(NamedTuple):
    composition: str
    mixer: str
    shape: tuple[int, ...]
    batch: int
    occupancy: float = 1
    target: float = 1
    """How many times faster tdtrain should be."""

    def __str__(self) -> str:
        present = f", {self.occupancy:.0%} present" if self.occupancy < 1 else ""
        return f"{self.composition}, {self.mixer}, {'×'.join(map(str, self.shape))}{present}"


HEADLINE = [
    Case("flatten", "attention", (8, 8, 8), 8, target=2.5),
    Case("flatten", "attention", (16, 16, 16), 1, 0.4, target=3.5),
    Case("axial", "attention", (16, 16, 16), 2, target=1.1),
    Case("axial", "attention", (128, 128), 1, target=1.6),
    Case("axial", "attention", (32, 32, 32), 1, 0.1, target=5),
    Case("axial", "attention", (128, 128), 1, 0.1, target=10),
    Case("kernel", "pooled", (32, 32, 32), 1, 0.4, target=2),
    Case("kernel", "pooled", (256, 256), 1, target=2.5),
    Case("axial", "mamba", (32, 32), 4, target=2.5),
    Case("axial", "mamba", (1024,), 2, target=3),
    Case("axial", "s4d", (1024,), 2, target=2),
]
OTHERS = [
    *(Case("axial", mixer, (32, 32), 4) for mixer in ("lstm", "gru", "conv", "s4d")),
    *(Case("flatten", mixer, (16, 16), 8) for mixer in ("lstm", "gru", "conv", "s4d", "mamba")),
    Case("kernel", "per_line", (32, 32), 4),
]


def ours(case: Case, directions: str = "forward") -> nn.Module:
    """As the peer: only attention has an MLP, kernels have one head, and S4D has 64 states."""
    options: dict[str, Any] = {"mlp_ratio": 0}
    if case.mixer == "attention":
        options = {"mlp_ratio": 2, "n_heads": 4}
    elif case.composition == "kernel":
        options |= {"kernel": case.mixer, "n_heads": 1}
    else:
        mixer = partial(S4D, d_state=64) if case.mixer == "s4d" else case.mixer
        options |= {"mixer": mixer, "directions": directions}
    return our_model(case.shape, case.composition, case.occupancy, **options)


def peers(case: Case) -> list[nn.Module]:
    """The peer's models for a case, between the same two linear maps as ours. The fastest counts."""
    os.environ["TD_NO_AUTO_INSTALL"] = "1"
    import torch_dimensions as td

    lattice, layers = td.Lattice(case.shape, valid=random_mask(case.shape, case.occupancy)), depth(case.shape)
    if case.composition == "kernel":
        plan = td.ScanPlan.cyclic(lattice.axis_names, layers)
        stacks = [td.AxialKernel(None, plan, lattice, WIDTH, per_line=case.mixer == "per_line")]
    else:
        kinds = {
            "attention": [td.Transformer],
            "mamba": [td.Mamba, partial(td.Mamba2, d_state=16)],
            "s4d": [td.S4D],
            "lstm": [td.LSTM],
            "gru": [td.GRU],
            "conv": [td.TCN],
        }[case.mixer]
        method = td.flatten if case.composition == "flatten" else td.axial_scan
        stacks = [kind(WIDTH, layers, lattice, nd_method=method) for kind in kinds]
    return [nn.Sequential(nn.Linear(1, WIDTH), stack, nn.Linear(WIDTH, 1)) for stack in stacks]


def table(bench: Bench, cases: list[Case]) -> list[float]:
    peak = bench.matrix_peak()
    print(f"\nMatrix peak: {peak / 1e9:.0f} GFLOP/s")
    print_header(
        "Case", "Batch", "tdtrain ms", "Peer ms", "Speed-up", "Target", "tdtrain MB", "Peer MB", "Of peak"
    )
    gains = []
    for case in cases:
        own, *theirs = (
            bench.one_pass(model, (case.batch, *case.shape)) for model in (ours(case), *peers(case))
        )
        peer = min(theirs, key=bench.timed) if len(theirs) > 1 else theirs[0]
        seconds, best = bench.seconds(own, peer)
        memory, peer_memory, flops = bench.peak_bytes(own), bench.peak_bytes(peer), bench.flops(own)
        gains.append(best / seconds)
        speed = (f"{1e3 * seconds:.0f}", f"{1e3 * best:.0f}", f"{gains[-1]:.2f}×", f"{case.target:g}×")
        print_row(
            case,
            case.batch,
            *speed,
            round(memory / 1e6),
            round(peer_memory / 1e6),
            f"{flops / seconds / peak:.0%}",
        )
    return gains


def directions(bench: Bench) -> None:
    print_header("Case", "Two directions over one")
    for case in HEADLINE[-3:]:
        passes = (bench.one_pass(ours(case, way), (case.batch, *case.shape)) for way in ("both", "forward"))
        both, one = bench.seconds(*passes)
        print_row(case, f"{both / one:.2f}×")


def wide_flatten(bench: Bench) -> None:
    """On a GPU only."""
    if bench.device.type == "cuda":
        run = bench.one_pass(our_model((16, 16, 16), "flatten", d_model=512, n_heads=8), (8, 16, 16, 16))
        share = bench.flops(run) / bench.seconds(run)[0] / bench.matrix_peak()
        print(f"\nflatten, 16×16×16, width 512: {share:.0%} of the peak")


def headline(bench: Bench) -> None:
    print(f"\nGeometric mean: {statistics.geometric_mean(table(bench, HEADLINE)):.2f}×")


def others(bench: Bench) -> None:
    table(bench, OTHERS)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peer's notices
    Bench.run_parts(__doc__, headline, others, directions, wide_flatten)
