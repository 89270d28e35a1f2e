"""What a CPU can count of a GPU's work with a mask for each sample: padding, graphs and batches."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from timing import our_model, print_header, print_row
from torch import Tensor
from torch._dynamo.utils import counters
from torch.nn import functional as F

import tdtrain
from tdtrain.compose import COMPOSITIONS
from tdtrain.data.datamodule import ShardedBatches
from tdtrain.mixers import Mixer
from tdtrain.processes import keep_freed_memory
from tdtrain.tasks import Cumsum, Occupancy

CUBE = (64, 64, 64)
PROCESSES = 16


def slots(arguments: argparse.Namespace) -> None:
    """On the `meta` device, which takes a GPU's routes."""
    masks = [torch.rand(2, *CUBE) < share for share in (0.5, 0.1, 0.05)]
    masks[2][0, 0, 0] = masks[2][0, 0, :, 0] = masks[2][0, :, 0, 0] = True
    print_header("Slots for each present cell", "50%", "10%", "5%, one full line")
    for composition in ("axial", "window", "flatten"):
        for mixer, dtype in [("attention", "bfloat16"), ("attention", "float32"), ("mamba", "bfloat16")]:
            model = our_model(CUBE, composition, mixer=mixer, n_layers=3).to("meta", getattr(torch, dtype))
            print_row(f"{composition}, {mixer}, {dtype}", *(f"{_slots(model, mask):.2f}" for mask in masks))
    model = our_model(CUBE, "axial", mixer="conv", n_layers=3).to("meta")
    print_row("axial, conv", *(f"{_slots(model, mask):.2f}" for mask in masks))


@torch.no_grad()
def _slots(model: tdtrain.LatticeModel, present: Tensor) -> float:
    """The most that any layer gives to its mixer, or pads its attention's rows to."""
    given, attended, attention = list[int](), list[int](), F.scaled_dot_product_attention

    def begin_layer(*_: Any) -> None:
        given.append(0)
        attended.append(0)

    def count_rows(mixer: Mixer, inputs: tuple[Any, ...]) -> None:
        given[-1] += math.prod(inputs[0].shape[:2])

    def counted_attention(q: Tensor, *others: Any, **options: Any) -> Tensor:
        attended[-1] += q.shape[0] * q.shape[2]
        return attention(q, *others, **options)

    hooks = [block.register_forward_pre_hook(begin_layer) for block in model.stack.branches]
    hooks += [
        part.register_forward_pre_hook(count_rows) for part in model.modules() if isinstance(part, Mixer)
    ]
    with mock.patch.object(F, "scaled_dot_product_attention", counted_attention):
        model(model.embed.weight.new_empty(*present.shape, 1), present)
    for hook in hooks:
        hook.remove()
    return max(*given, *attended) / int(present.sum())


def graphs(arguments: argparse.Namespace) -> None:
    print_header(f"200 steps with compile=true, {arguments.backend}", "Graphs", "Breaks")
    for composition in arguments.compositions:
        for mixer in arguments.mixers:
            torch.compiler.reset()
            counters.clear()
            # The kernel has a mixer only along time.
            task = {"name": "diffusion" if composition == "kernel" else "occupancy"}
            model = {"name": composition, "d_model": 16, "n_layers": 2}
            trainer = {"max_steps": 200, "enable_progress_bar": False}
            compiler = partial(torch.compile, backend=arguments.backend)
            with TemporaryDirectory() as out, mock.patch.object(torch, "compile", compiler):
                tdtrain.train(task, model=model, mixer=mixer, compile=True, trainer=trainer, out=out)
            breaks = sum(counters["graph_break"].values())
            print_row(f"{composition}, {mixer}", counters["stats"]["unique_graphs"], breaks)


def batches(arguments: argparse.Namespace) -> None:
    """By CPU time, since the processes of a real run do not wait for one another's cores."""
    title = f"A batch of {PROCESSES} and its tables at 64³"
    print_header(title, "Whole, ms", f"A process, in 1/{PROCESSES}s of that", "The slowest one")
    tasks = {
        "cumsum, dense": Cumsum(shape=CUBE),
        "occupancy, 40%": Occupancy(shape=CUBE),
        "occupancy, 10%": Occupancy(shape=CUBE, occupancy=0.1),
    }
    indexer = our_model(CUBE, "axial").mask_indexer(bucketed=True)
    for name, task in tasks.items():
        sharded = partial(ShardedBatches, task, 0, PROCESSES, 1, 100, indexer=indexer)
        loaders = [sharded(0, 1), *(sharded(rank, PROCESSES) for rank in range(PROCESSES))]
        rounds = [[_cpu_time(partial(loader.__getitem__, step)) for loader in loaders] for step in range(21)]
        whole, *own = (1e3 * statistics.mean(times) for times in zip(*rounds[1:], strict=True))
        print_row(name, f"{whole:.0f}", f"{sum(own) / whole:.2f}", f"{PROCESSES * max(own) / whole:.2f}")


def _cpu_time(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def main() -> None:
    parts = {part.__name__: part for part in (slots, graphs, batches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--backend", default="inductor", help="aot_eager is much quicker")
    parser.add_argument("--compositions", choices=COMPOSITIONS, nargs="+", default=COMPOSITIONS)
    parser.add_argument("--mixers", nargs="+", default=["attention", "mamba"])
    arguments = parser.parse_args()
    keep_freed_memory()  # as `tdtrain train` does
    torch.manual_seed(0)
    for name in arguments.only:
        parts[name](arguments)


if __name__ == "__main__":
    main()
