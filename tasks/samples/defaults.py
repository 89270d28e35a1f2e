"""Defaults that follow the size and kind of the data, the same for arrays, images and Datasets."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tdtrain.data import Task
from tdtrain.data.description import fitting_batch

from .augmentation import is_pictures, is_series, mirrored, shifted, stretched
from .simple_models import QUERIES, Examples

SMALL = 32  # the longest side that is cut into about 16 tokens, rather than 64
SHORT = 16  # the longest series that keeps a token for each cell
COLOURS = 4  # the most channels of a picture
SMOOTH = 0.5  # the least correlation of neighbouring targets in a field
WIDEST_WINDOW = 512  # the most values that a cell's neighbourhood may hold
KEPT_HITS = 0.6  # of each class's, for a move to count as harmless
NO_MOVES = {"flip": False, "crop": 0}
STRETCH = 0.04  # of a series' length
FEW_LABELS = 200  # with fewer in validation, luck would pick the weights, and the last ones are better


def sample_defaults(task: Task) -> dict[str, Any]:
    described, n = task.description, task.size("train")
    shape = [size for size in described.lattice.shape if size > 1]
    steps = min(100 * max(round(math.sqrt(n) / 4), 5), 6000)
    has_patches = described.pooled and math.prod(shape) > (SHORT if len(shape) == 1 else SMALL)
    if described.output_scaling or not has_patches:  # a quantity gains from more steps than a class does
        steps = max(steps, 1000)
    if not has_patches:
        return {
            "batch_size": fitting_batch(described),
            "model": {"overlap": 1, "position_scale": 0.2} if _is_field(task) else {},
            "trainer": {"max_steps": steps, "val_check_interval": steps // 10},
        }
    patch = _patch_for(shape, tokens=16 if max(shape) <= SMALL else 64)
    model: dict[str, Any] = {"patch": patch, "overlap": min(patch // 3, 4), "d_model": 64}
    if len(shape) == 1:  # many tokens that each read a long stretch, and hardly know where it lies
        patch = max(math.ceil(shape[0] / 128), 4)
        overlap = min(7 * patch // 2, WIDEST_WINDOW // (2 * described.d_input))
        model = {"patch": patch, "overlap": overlap, "d_model": 48, "n_layers": 2, "position_scale": 0.1}
    elif is_pictures(described) and max(shape) <= SMALL and described.d_input <= COLOURS:
        # A convolution gains more than two further layers would, in less time.
        model |= {"d_cell": 16, "overlap": 0, "n_layers": 2}
    has_few_labels = not described.output_scaling and task.size("val") < FEW_LABELS
    return {
        "keep_weights": "last" if has_few_labels else "best",
        "batch_size": min(64, max(n // 8, 8)),
        "model": model,
        "optim": {"name": "muon", "lr": 0.0015, "weight_decay": 0.3, "ema": 0.995},
        "scheduler": {"name": "trapezoid"},
        "trainer": {"max_steps": steps, "val_check_interval": steps // 5},
    }


def sample_pretraining_defaults(task: Task) -> dict[str, Any]:
    """Most tokens are hidden, so whole samples get more of them, and the usual depth."""
    keys, shape = task.defaults(), [size for size in task.description.lattice.shape if size > 1]
    if task.description.pooled and "patch" in keys.get("model", {}):
        keys["model"] = {"patch": _patch_for(shape, tokens=64), "d_model": keys["model"]["d_model"]}
    return keys | {"keep_weights": "best"}


def _patch_for(shape: list[int], tokens: int) -> int:
    return math.ceil(max(shape) / round(tokens ** (1 / len(shape))))


def _is_field(task: Task) -> bool:
    """Whether the targets vary smoothly along each of two or three axes, so that neighbours matter most."""
    described, lattice = task.description, task.description.lattice
    window = 3**lattice.rank * max(described.d_input, described.d_output)
    if described.pooled or lattice.rank not in (2, 3) or min(lattice.shape) < 8 or window > WIDEST_WINDOW:
        return False
    batch = task.batch("train", torch.arange(min(task.size("train"), fitting_batch(described))))
    if not batch.y.is_floating_point() or batch.y.shape[-1 - lattice.rank : -1] != lattice.shape:
        return False
    exists = lattice.mask if batch.present is None else lattice.mask & batch.present
    y = torch.where(exists.unsqueeze(-1), batch.y.double(), torch.nan)

    def mean(values: Tensor) -> Tensor:
        return values.flatten(0, -2).nanmean(0)

    variance = mean((y - mean(y)).square())
    changes = [mean(y.diff(dim=-2 - axis).square()) for axis in range(lattice.rank)]
    return all(1 - (change / variance).nanmean() / 2 > SMOOTH for change in changes)


def harmless_moves(task: Task, fill: float) -> dict[str, Any]:
    """A shift or a mirror is used if nearest neighbours still know the class afterwards.

    So digits are not mirrored, and nothing is shifted where the class is a position.
    """
    if not is_pictures(task.description) or not (kept_after := _kept_hits(task)):
        return NO_MOVES
    reach, aside = round(min(task.description.lattice.shape) / 28), torch.tensor([[[0.0, 0.5]], [[0.5, 0.0]]])
    shifts = all(kept_after(partial(shifted, reach=reach, luck=luck, fill=fill), KEPT_HITS) for luck in aside)
    flips = kept_after(partial(mirrored, luck=torch.zeros(1)), KEPT_HITS)
    return {"crop": reach if shifts else 0, "flip": flips}


def harmless_stretch(task: Task) -> float:
    """Half of each extreme is tried, since that takes neighbours halfway to a class that is within reach."""
    if not is_series(task.description) or not (kept_after := _kept_hits(task)):
        return 0.0
    extremes = torch.cartesian_prod(*torch.eye(2)).unsqueeze(1)
    moves = (partial(stretched, share=STRETCH / 2, luck=luck) for luck in extremes)
    return STRETCH if all(kept_after(move, KEPT_HITS / 2) for move in moves) else 0.0


def _kept_hits(task: Task) -> Callable[[Callable[[Tensor], Tensor], float], bool] | None:
    """Whether each class keeps a share of its hits after a move. None if the neighbours know too little."""
    described = task.description
    examples = Examples.of(task) if described.classes and described.lattice.n_cells > SMALL else None
    if not examples:
        return None
    usual = examples.hits_after(lambda x: x)
    if usual.sum() / min(len(examples.y), QUERIES) < examples.mean.max() + 0.1:
        return None
    return lambda move, share: bool((examples.hits_after(move) >= (share * usual).floor()).all())
