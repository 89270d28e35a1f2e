"""What the framework adds to a step, and where compile=true pays."""

import copy
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd
import torch
from timing import Bench, our_model, print_header, print_row

from tdtrain.cli.assemble import build_architecture, build_task
from tdtrain.cli.config import resolve
from tdtrain.cli.main import main as tdtrain
from tdtrain.data.draws import Draw
from tdtrain.training.settings import Settings

STEPS = 100


def overhead(bench: Bench) -> None:
    """The default cumsum run against a bare loop with the same model and optimiser, on one fixed batch."""
    keys = [
        f"trainer.accelerator={bench.device.type}",
        f"trainer.max_steps={STEPS}",
        "task.n_val=1",
        "task.n_test=1",
    ]
    settings = Settings.check(resolve(keys))
    task = build_task(settings.task)
    model = build_architecture(settings, task.description).build(task.description).model.to(bench.device)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    batch = task.train_batch(Draw(0, 0, settings.batch_size)).to(bench.device)

    def bare() -> None:
        for _ in range(STEPS):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(batch.x), batch.y).backward()
            optimiser.step()

    def framework() -> float:
        with tempfile.TemporaryDirectory() as out, redirect_stdout(sys.stderr):
            tdtrain(["train", *keys, f"out={out}"])
            return (
                settings.batch_size / pd.read_csv(Path(out, "metrics.csv"))["samples_per_second"]
            ).median()

    rounds = [(framework(), bench.timed(bare) / STEPS) for _ in range(bench.repeats)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"A step takes {1e3 * ours:.1f} ms, and {1e3 * theirs:.1f} ms in a bare loop: {ours / theirs:.2f}×")


def compiling(bench: Bench) -> None:
    print_header("axial, 32×32, batch 4, 2 layers", "Seconds to compile", "Speed-up")
    for mixer in ("attention", "conv", "s4d", "mamba"):
        model = our_model((32, 32), "axial", mixer=mixer, n_layers=2)
        shape, graph = (4, 32, 32), copy.deepcopy(model)
        graph.compile(fullgraph=True)
        eager, compiled = bench.one_pass(model, shape), bench.one_pass(graph, shape)
        waited, (before, after) = bench.timed(compiled), bench.seconds(eager, compiled)
        print_row(mixer, round(waited), f"{before / after:.2f}×")


if __name__ == "__main__":
    Bench.run_parts(__doc__, overhead, compiling)
