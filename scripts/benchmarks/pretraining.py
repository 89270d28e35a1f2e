"""What masked pretraining costs and gains on Fashion-MNIST: python pretraining.py FOLDER_OF_PARQUET OUT"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from timing import Bench, print_header, print_row

import tdtrain
from tdtrain.tasks import Arrays

LABELS = 200  # of which a tenth validate


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    rows = datasets.load_dataset(str(folder), split=split).with_format("numpy")[:]
    return np.stack(rows["image"])[..., None], rows["label"]


def encoder_cost(run: tdtrain.Run) -> None:
    """A forward and backward pass of the encoder on a batch of 64, with a quarter of its patches."""
    bench = Bench(repeats=31, clock=time.process_time)
    model: Any = run.model.model.requires_grad_()
    x, patch = torch.randn(64, 28, 28, 1), run.config["model"]["patch"]
    luck = torch.rand(64, 28 // patch, 28 // patch)
    kept = luck <= luck.flatten(1).quantile(0.25, 1, interpolation="lower").view(-1, 1, 1)
    tables = model.mask_indexer()(kept.repeat_interleave(patch, 1).repeat_interleave(patch, 2))

    def encode(present: object) -> None:
        total = model.encode(x, present).tokens.square().mean()
        if torch.is_grad_enabled():
            total.backward()

    passes = partial(encode, tables), partial(encode, None)
    (hidden, full), (flops, all_flops) = bench.seconds(*passes), map(bench.flops, passes)
    print(
        f"The encoder takes {hidden / full:.2f} of a full one's time, {flops / all_flops:.2f} of its FLOPs."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", default="test", help="to tune, use train: its last 5,000 images")
    arguments = parser.parse_args()
    x, y = read(arguments.folder, "train")
    x_test, y_test = read(arguments.folder, "test") if arguments.split == "test" else (x[-5000:], y[-5000:])
    arguments.out.mkdir(parents=True, exist_ok=True)
    np.savez(tested := arguments.out / "test.npz", x=x_test, y=y_test)
    print_header("Seed", "Seconds of pretraining", "Pretrained", "The default from scratch")
    scores = []
    for seed in arguments.seeds:
        out, few = arguments.out / str(seed), slice(seed * LABELS, (seed + 1) * LABELS)
        encoder = tdtrain.train(Arrays(x=x[:15000]), pretrain="masked", seed=seed, out=out / "encoder")
        labelled = Arrays(x=x[few], y=y[few], test_path=tested)
        runs = (
            tdtrain.train(labelled, init_from=encoder.path, seed=seed, out=out / "tuned"),
            tdtrain.train(labelled, model="vit", seed=seed, out=out / "scratch"),
        )
        scores.append([run.result["test"]["accuracy"] for run in runs])
        print_row(seed, f"{encoder.result['seconds']:.0f}", *(f"{score:.3f}" for score in scores[-1]))
    print_row("mean", "", *(f"{statistics.mean(own):.3f}" for own in zip(*scores, strict=True)))
    encoder_cost(encoder)


if __name__ == "__main__":
    main()
