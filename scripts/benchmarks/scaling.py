"""How tdtrain's own cost follows occupancy and size. Draws docs/images/scaling.png."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from timing import Bench, our_model, print_header, print_row, random_mask

from tdtrain.figures.style import new_figure, save_figure

COMPOSITIONS = ("flatten", "axial", "kernel")
CUBE = (16, 16, 16)
Point = tuple[tuple[int, ...], float, float]  # shape, occupancy, and place on the horizontal axis
SLOW_SECONDS = 1.0  # a curve ends after its first point above this


def sparsity(bench: Bench) -> None:
    print_header("16×16×16, 40% present", "Time over dense", "Mask per sample over fixed")
    for composition in COMPOSITIONS:
        batch = (1 if composition == "flatten" else 2, *CUBE)
        dense, fixed = (our_model(CUBE, composition, occupancy) for occupancy in (1, 0.4))
        masked = bench.one_pass(dense, batch, random_mask(batch, 0.4))
        times = bench.seconds(bench.one_pass(dense, batch), bench.one_pass(fixed, batch), masked)
        print_row(composition, f"{times[1] / times[0]:.0%}", f"{times[2] / times[1]:.2f}×")


def flatten_memory(bench: Bench) -> None:
    print_header("flatten, one layer", "MB at 1,280 tokens", "MB at 12,800", "Growth")
    for name in ("dense", "causal by time step", "masked per sample", "causal and masked"):
        peaks = []
        for length in (10, 100):
            batch = (2, length, 128)
            model = our_model(
                batch[1 + ("causal" in name) :], "flatten", time="causal" in name, n_layers=1, n_heads=1
            )
            peaks.append(
                bench.peak_bytes(
                    bench.one_pass(model, batch, random_mask(batch, 0.7 if "masked" in name else 1))
                )
            )
        print_row(name, *(round(peak / 1e6) for peak in peaks), f"{peaks[1] / peaks[0]:.1f}×")


def large_cube(bench: Bench) -> None:
    print_header("64×64×64, 6 layers, batch 1", "Checkpointing", "Peak GiB of the process", "Seconds a step")
    for composition in ("axial", "kernel"):
        for checkpoint in (True, False):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak, seconds = fresh.submit(_one_large_step, bench, composition, checkpoint).result()
            print_row(composition, checkpoint, f"{peak / 2**30:.1f}", f"{seconds:.0f}")


def _one_large_step(bench: Bench, composition: str, checkpoint: bool) -> tuple[int, float]:
    model = our_model((64, 64, 64), composition, checkpoint=checkpoint)
    seconds = bench.timed(bench.one_pass(model, (1, 64, 64, 64)))
    torch.optim.AdamW(model.parameters()).step()
    if bench.device.type == "cuda":
        return torch.cuda.max_memory_allocated(), seconds
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, seconds


def plot(bench: Bench) -> None:
    figure = new_figure(9, 6.4)
    panels = figure.subplots(2, 2, sharex="col")
    by_size: list[Point] = [((side,) * 3, 1.0, side**3) for side in (3, 4, 6, 8, 12, 16, 24, 32)]
    by_occupancy: list[Point] = [((24, 24, 24), share, share) for share in (0.01, 0.03, 0.1, 0.3, 1.0)]
    for column, points in zip(panels.T, (by_size, by_occupancy), strict=True):
        for composition in COMPOSITIONS:
            curve = []
            for shape, occupancy, place in points:
                run = bench.one_pass(our_model(shape, composition, occupancy, n_layers=3), (1, *shape))
                curve.append((place, 1e3 * bench.seconds(run)[0], bench.peak_bytes(run) / 1e6))
                if curve[-1][1] > 1e3 * SLOW_SECONDS:
                    break
            places, *measures = zip(*curve, strict=True)
            for axes, values in zip(column, measures, strict=True):
                axes.loglog(places, values, marker="o", label=composition)
    panels[0, 0].set(title="dense cubes", ylabel="ms a pass")
    panels[0, 1].set(title="24×24×24")
    panels[1, 0].set(xlabel="cells", ylabel="peak MB of tensors")
    panels[1, 1].set(xlabel="share of cells present")
    panels[0, 0].legend(frameon=False)
    save_figure(figure, Path(__file__).parents[2] / "docs" / "images" / "scaling.png")


if __name__ == "__main__":
    Bench.run_parts(__doc__, sparsity, flatten_memory, large_cube, plot)
