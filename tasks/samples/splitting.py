"""Shuffled splits of independent samples."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

import torch
from pydantic import Field
from torch import Tensor

from tdtrain.data.draws import generator
from tdtrain.errors import UsageError, note

Shares = Annotated[Sequence[Annotated[float, Field(ge=0)]], Field(min_length=3, max_length=3)]
"""Train, validation and test: fractions that add up to 1, or numbers of samples."""
SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
Item = TypeVar("Item")


def shuffled_splits(n: int, shares: Shares, seed: int, given: dict[str, int]) -> dict[str, Tensor]:
    """Each split's sample indices. `given` has the sizes of the splits that come from files of their own."""
    shares = list(shares)
    counted = all(share == int(share) for share in shares) and sum(shares) > 1
    if not counted and abs(sum(shares) - 1) > 1e-6:
        raise UsageError(f"task.split={shares} must add up to 1, or be three numbers of samples.")
    wanted = dict(zip(("train", "val", "test"), shares, strict=True))
    drawn = [split for split in ("val", "test") if split not in given]
    sizes = {split: int(wanted[split]) if counted else max(round(wanted[split] * n), 1) for split in drawn}
    sizes["train"] = int(wanted["train"]) if counted else n - sum(sizes.values())
    if min(sizes.values()) < 1 or sum(sizes.values()) > n or min(shares[: 2 + ("test" in drawn)]) <= 0:
        raise UsageError(
            f"task.split={shares} cannot be cut from {n:,} samples: each split needs at least one."
        )
    order = torch.randperm(n, generator=generator("split", seed))[: sum(sizes.values())]
    splits = {
        split: part.sort().values for split, part in zip(sizes, order.split([*sizes.values()]), strict=True)
    }
    for split, size in given.items():
        order = torch.randperm(size, generator=generator("split", split, seed))
        splits[split] = order[: int(wanted[split]) or size if counted else size].sort().values
    if unused := n + sum(given.values()) - sum(map(len, splits.values())):
        note(f"task.split={[int(share) for share in shares]} leaves {unused:,} samples unused.")
    return splits


def split_groups(groups: dict[str, list[Item]], shares: Shares, seed: int) -> dict[str, list[Item]]:
    """From the items of each split that has a folder. The other splits are drawn from those of `train`."""
    if "train" not in groups:
        raise UsageError(f"There are folders for {' and '.join(groups)}, but no train folder.")
    given = {split: len(items) for split, items in groups.items() if split != "train"}
    chosen = shuffled_splits(len(groups["train"]), shares, seed, given)
    return {
        split: [groups.get(split, groups["train"])[i] for i in chosen[split].tolist()]
        for split in ("train", "val", "test")
    }
