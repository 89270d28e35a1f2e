"""A training step of tdtrain against torch-dimensions and plain PyTorch. Needs the `bench` extra."""

import statistics
import warnings
from functools import partial
from typing import Any, NamedTuple

from rivals import PlainTransformer, peer_stacks
from timing import WIDTH, Bench, depth, our_model, print_header, print_row, random_mask
from torch import nn

from tdtrain.mixers import S4D, Conv


class Case(NamedTuple):
    composition: str
    mixer: str
    shape: tuple[int, ...]
    batch: int
    occupancy: float = 1

    def __str__(self) -> str:
        present = f", {self.occupancy:.0%} present" if self.occupancy < 1 else ""
        return f"{self.composition}, {self.mixer}, {'×'.join(map(str, self.shape))}{present}"


CASES = [
    Case("flatten", "attention", (8, 8, 8), 8),
    Case("flatten", "attention", (16, 16, 16), 1, 0.4),
    Case("axial", "attention", (16, 16, 16), 2),
    Case("axial", "attention", (128, 128), 1),
    Case("axial", "attention", (32, 32, 32), 1, 0.1),
    Case("axial", "attention", (128, 128), 1, 0.1),
    Case("kernel", "pooled", (32, 32, 32), 1, 0.4),
    Case("kernel", "pooled", (256, 256), 1),
    Case("kernel", "per_line", (32, 32), 4),
    *(Case("axial", mixer, (1024,), 2) for mixer in ("s4d", "mamba")),
    *(Case("axial", mixer, (32, 32), 4) for mixer in ("lstm", "gru", "conv", "s4d", "mamba")),
    *(Case("flatten", mixer, (16, 16), 8) for mixer in ("lstm", "gru", "conv", "s4d", "mamba")),
]
AS_THE_PEERS = {"s4d": partial(S4D, d_state=64), "conv": partial(Conv, levels=2)}


def ours(case: Case, directions: str = "forward") -> nn.Module:
    """At equal work: only attention has an MLP, kernels have one head, and mixers have the peer's sizes."""
    options: dict[str, Any] = {"mlp_ratio": 0}
    if case.mixer == "attention":
        options = {"mlp_ratio": 2, "n_heads": 4}
    elif case.composition == "kernel":
        options |= {"kernel": case.mixer, "n_heads": 1}
    else:
        options["mixer"] = AS_THE_PEERS.get(case.mixer, case.mixer)
        options["directions"] = directions if case.composition == "axial" else None
    return our_model(case.shape, case.composition, case.occupancy, **options)


def peers(case: Case) -> list[nn.Module]:
    """Between the same two linear maps as ours."""
    valid = random_mask(case.shape, case.occupancy)
    stacks = peer_stacks(case.composition, case.mixer, case.shape, valid, WIDTH, depth(case.shape))
    return [nn.Sequential(nn.Linear(1, WIDTH), stack, nn.Linear(WIDTH, 1)) for stack in stacks]


def peer(bench: Bench) -> None:
    peak, gains = bench.matrix_peak(), []
    print(f"\nMatrix peak: {peak / 1e9:.0f} GFLOP/s")
    print_header("Case", "Batch", "ms", "Peer ms", "Speed-up", "MB", "Peer MB", "Of peak")
    for case in CASES:
        own, *theirs = (
            bench.one_pass(model, (case.batch, *case.shape)) for model in (ours(case), *peers(case))
        )
        best = (
            min(theirs, key=lambda run: min(bench.timed(run) for _ in range(2))) if theirs[1:] else theirs[0]
        )
        seconds = bench.seconds(own, best)
        gains.append(seconds[1] / seconds[0])
        times, memory = (
            [f"{1e3 * median:.0f}" for median in seconds],
            [bench.peak_bytes(run) for run in (own, best)],
        )
        share = f"{bench.flops(own) / seconds[0] / peak:.0%}"
        print_row(
            case, case.batch, *times, f"{gains[-1]:.2f}×", *(round(size / 1e6) for size in memory), share
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}×")


def plain(bench: Bench) -> None:
    print_header("Case", "Batch", "ms", "Plain PyTorch ms", "Speed-up")
    gains = []
    for case in CASES:
        if case.mixer == "attention" and case.occupancy == 1:
            theirs = PlainTransformer(case.shape, case.composition == "axial", WIDTH, depth(case.shape))
            seconds = bench.seconds(
                *(bench.one_pass(model, (case.batch, *case.shape)) for model in (ours(case), theirs))
            )
            gains.append(seconds[1] / seconds[0])
            print_row(case, case.batch, *(f"{1e3 * median:.0f}" for median in seconds), f"{gains[-1]:.2f}×")
    print(f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}×")


def directions(bench: Bench) -> None:
    print_header("Case", "Two directions over one")
    for case in CASES[9:11]:
        passes = (bench.one_pass(ours(case, way), (case.batch, *case.shape)) for way in ("both", "forward"))
        both, one = bench.seconds(*passes)
        print_row(case, f"{both / one:.2f}×")


def wide_flatten(bench: Bench) -> None:
    """On a GPU only."""
    if bench.device.type == "cuda":
        run = bench.one_pass(our_model((16, 16, 16), "flatten", d_model=512, n_heads=8), (8, 16, 16, 16))
        share = bench.flops(run) / bench.seconds(run)[0] / bench.matrix_peak()
        print(f"\nflatten, 16×16×16, width 512: {share:.0%} of the peak")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peer's notices
    Bench.run_parts(__doc__, peer, plain, directions, wide_flatten)
