"""What the framework adds to a step, and where compile=true pays."""

import copy
import statistics
import tempfile

import torch
from timing import Bench, our_model, print_header, print_row

import tdtrain
from tdtrain.data.draws import Draw
from tdtrain.tasks import Cumsum

STEPS, BATCH_SIZE = 100, 16


def overhead(bench: Bench) -> None:
    """The cumsum run with AdamW, against a bare loop with the same model on one fixed batch."""
    task, trainer = Cumsum(n_val=1, n_test=1), {"accelerator": bench.device.type, "max_steps": STEPS}
    model = tdtrain.LatticeModule.for_task(task).get_submodule("model.model").to(bench.device)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    batch = task.train_batch(Draw(0, 0, BATCH_SIZE)).to(bench.device)

    def bare() -> None:
        for _ in range(STEPS):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(batch.x), batch.y).backward()
            optimiser.step()

    def framework() -> float:
        with tempfile.TemporaryDirectory() as out:
            run = tdtrain.train(task, batch_size=BATCH_SIZE, optim="adamw", trainer=trainer, out=out)
            return float((BATCH_SIZE / run.history["samples_per_second"]).median())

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
