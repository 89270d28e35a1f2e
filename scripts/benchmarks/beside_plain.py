"""A pass of tdtrain's attention models beside the same in plain PyTorch, eager and then compiled.

It runs in bf16 on a GPU that has it, and otherwise in float32.
"""

import argparse
from typing import NamedTuple

import torch
from rivals import PlainTransformer
from timing import Bench, our_model, print_header, print_row
from torch import nn


class Case(NamedTuple):
    composition: str
    shape: tuple[int, ...]
    batch: int
    width: int
    layers: int

    def __str__(self) -> str:
        sizes = f"batch {self.batch}, width {self.width}, {self.layers} layers"
        return f"{self.composition}, {'×'.join(map(str, self.shape))}, {sizes}"

    def models(self) -> tuple[nn.Module, nn.Module]:
        sizes = {"d_model": self.width, "n_layers": self.layers, "n_heads": 4, "mlp_ratio": 2}
        ours = our_model(self.shape, self.composition, checkpoint=False, **sizes)
        return ours, PlainTransformer(self.shape, self.composition == "axial", self.width, self.layers)


CASES = [Case("axial", (32, 32, 32), 8, 256, 3), Case("flatten", (16, 16, 16), 8, 256, 3)]
SMALL_CASES = [Case("axial", (8, 8), 2, 32, 2)]


def measure(bench: Bench, case: Case, compiled: bool) -> None:
    models = case.models()
    passes = [bench.one_pass(model, (case.batch, *case.shape)) for model in models]
    flops = bench.flops(passes[0])
    if compiled:
        for model in models:
            model.compile()
    first = bench.timed(passes[0])
    ours, plain = bench.seconds(*passes)
    times = f"{first:.1f}", f"{1e3 * ours:.2f}", f"{1e3 * plain:.2f}"
    print_row(
        case,
        "compiled" if compiled else "eager",
        *times,
        f"{plain / ours:.2f}×",
        f"{flops / ours / 1e12:.3g}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="one small case")
    cases = SMALL_CASES if parser.parse_args().small else CASES
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    bench = Bench(device, "bf16" if has_bf16 else "float32", repeats=15)
    print(f"{device}, {bench.precision}")
    print_header("Case", "Mode", "First pass, s", "ms", "Plain PyTorch ms", "Speed-up", "TFLOP/s")
    for compiled in (False, True):
        for case in cases:
            measure(bench, case, compiled)


if __name__ == "__main__":
    main()
