"""Timing and weighing one forward-and-backward pass. Shared by the benchmarks."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tdtrain import Lattice, LatticeModel
from tdtrain.costs.meter import FlopMeter, MemoryMeter
from tdtrain.lattice import MaskIndex
from tdtrain.ops import linear
from tdtrain.processes import keep_freed_memory

WIDTH = 64
Pass = Callable[[], None]


class Bench(NamedTuple):
    device: torch.device = torch.device("cpu")
    precision: str = "float32"
    repeats: int = 5
    clock: Callable[[], float] = time.perf_counter

    @classmethod
    def run_parts(cls, description: str | None, *parts: Callable[["Bench"], None]) -> None:
        """A benchmark's command line."""
        by_name, parser = (
            {part.__name__: part for part in parts},
            argparse.ArgumentParser(description=description),
        )
        parser.add_argument("--only", choices=by_name, nargs="+", default=by_name)
        parser.add_argument("--device", default="cpu")
        parser.add_argument("--precision", default="float32", choices=["float32", "bf16"])
        parser.add_argument("--repeats", default=5, type=int)
        parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
        arguments = parser.parse_args()
        clock = time.process_time if arguments.cpu_time else time.perf_counter
        keep_freed_memory()  # as `tdtrain train` does; it holds for every model in this process
        torch.manual_seed(0)
        print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads")
        for name in arguments.only:
            by_name[name](cls(torch.device(arguments.device), arguments.precision, arguments.repeats, clock))

    def one_pass(
        self, model: nn.Module, shape: Sequence[int], present: Tensor | MaskIndex | None = None
    ) -> Pass:
        """On inputs of `shape` with one channel."""
        model, x = model.to(self.device), torch.randn(*shape, 1, device=self.device)
        inputs = (x,) if present is None else (x, present.to(self.device))

        def run() -> None:
            model.zero_grad()
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16"):
                y = model(*inputs)
            if torch.is_grad_enabled():
                y.float().square().mean().backward()

        return run

    def seconds(self, *passes: Pass) -> list[float]:
        """The median of each. They take turns, so that a busy moment slows all alike."""
        rounds = [[self.timed(run) for run in passes] for _ in range(1 + self.repeats)]
        return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]

    def peak_bytes(self, run: Pass) -> int:
        """Of the tensors that a pass makes."""
        with MemoryMeter() as meter:
            run()
        return meter.peak

    def flops(self, run: Pass) -> int:
        """Three times those of the forward half."""
        with FlopMeter() as meter, torch.no_grad():
            run()
        return 3 * sum(meter.flops.values())

    def matrix_peak(self) -> float:
        """FLOP/s of a large matrix product. On some CPUs, tdtrain's kernel is faster than PyTorch's."""
        dtype = torch.bfloat16 if self.precision == "bf16" else None

        def rate(product: Callable[[Tensor, Tensor], Tensor], rows: int, size: int) -> float:
            x, weight = (torch.randn(n, size, device=self.device, dtype=dtype) for n in (rows, size))
            seconds = min(self.timed(lambda: product(x, weight)) for _ in range(1 + self.repeats))
            return 2 * rows * size**2 / seconds

        size = 8192 if self.device.type == "cuda" else 2048
        return max(rate(nn.functional.linear, size, size), rate(linear, 8192, 256))

    def timed(self, run: Callable[[], object]) -> float:
        start = self.clock()
        run()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return self.clock() - start


def random_mask(shape: Sequence[int], occupancy: float) -> Tensor | None:
    return (
        None if occupancy == 1 else torch.rand(*shape, generator=torch.Generator().manual_seed(0)) < occupancy
    )


def depth(shape: Sequence[int]) -> int:
    """tdtrain's default."""
    return max(4, 2 * len(shape))


def our_model(shape: Sequence[int], composition: str, occupancy: float = 1, **options: Any) -> LatticeModel:
    lattice = Lattice(shape, valid=random_mask(shape, occupancy), time=options.pop("time", False))
    options = {"d_model": WIDTH, "n_layers": depth(shape)} | options
    return LatticeModel(lattice, 1, 1, composition, **options)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
