"""A trained run on other arrays."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from tdtrain.data import Description
from tdtrain.data.task import Forward, Inputs
from tdtrain.errors import UsageError, note
from tdtrain.files import replacing, write_csv
from tdtrain.lattice.geometry import Lattice

from .labels import labels_of
from .samples import Samples
from .values import check_inputs, chunks, inputs_at

VALUES_PER_CALL = 2**14


def fitted(samples: Samples, trained: Description) -> tuple[Samples, Lattice]:
    """`samples` under the run's mask, and their grid: the run's, or a finer or coarser one."""
    lattice = trained.lattice
    shape = samples.x.shape[1 + lattice.time : -1]
    if trained.upsampling:
        if list(samples.x.shape[1:]) != trained.sample_shape or samples.mask is not None:
            raise UsageError(
                f"x in {samples.source} has samples of shape {samples.x.shape[1:]}, and the run upsamples "
                f"those of {trained.sample_shape}, with every cell present."
            )
        shape = lattice.shape
    scales = [new / old for new, old in zip(shape, lattice.shape, strict=True) if new != old or old > 1]
    even = max(scales, default=1) <= 1.1 * min(scales, default=1) and (
        shape == lattice.shape or 1 not in scales
    )
    if (
        samples.x.shape[-1] != trained.d_input
        or not even
        or (shape != lattice.shape and not lattice.is_dense)
    ):
        raise UsageError(
            f"x in {samples.source} has {samples.x.shape[-1]} channel(s) on {shape}, and the run takes "
            f"{trained.d_input} on {lattice}. Another grid must scale all axes alike, and have no fixed mask."
        )
    if samples.y is not None:
        per_cell = samples.is_per_cell()
        outputs = samples.y[0].size // (math.prod(samples.target_cells) if per_cell else 1)
        is_alike = per_cell != trained.pooled and samples.upsampling == trained.upsampling
        if not is_alike or outputs != (1 if trained.classes else trained.d_output):
            raise UsageError(
                f"y in {samples.source} has shape {samples.y.shape}, unlike the targets of the run."
            )
    if not lattice.is_dense:
        if samples.present is not None and samples.present[:, ~lattice.mask.numpy()].any():
            raise UsageError(f"{samples.source} has cells that are absent from the run's fixed mask.")
        if samples.present is None:
            samples = samples._replace(mask=lattice.mask.numpy())
    if samples.mask is None and trained.occupancy < 1:
        note(f"The run was trained with absent cells. There is no present in {samples.source}, so all exist.")
    if check_inputs(samples) and not trained.missing_inputs:
        raise UsageError(
            f"x in {samples.source} has NaN or a missing code, and the run never saw a missing input. "
            "Fill those values, mark their cells false in an array named present, or train on data with gaps."
        )
    return samples, lattice if shape == lattice.shape else lattice.resized(shape)


def input_batches(samples: Samples, lattice: Lattice) -> Iterator[Inputs]:
    return (Inputs(*inputs_at(samples, rows, lattice)) for rows in chunks(samples, values=VALUES_PER_CALL))


def predict(
    trained: Description, forward: Forward, samples: Samples, channels_first: bool | None
) -> dict[str, np.ndarray]:
    """`y` has the form that it had in training. Classes also get their `probabilities`."""
    samples, lattice = fitted(samples, trained)
    output = torch.cat([forward(x, present) for x, present, _ in input_batches(samples, lattice)])
    present = None if samples.present is None else samples.present.astype(bool)
    if present is not None:
        exists = present.reshape(len(present), -1).any(1) if trained.pooled else present
        output[~torch.from_numpy(exists)] = torch.nan
    channels = 1 if channels_first else -1
    if classes := trained.classes:
        index = torch.where(output[..., 0].isnan(), -1, output.argmax(-1)).numpy()
        probabilities = output.softmax(-1).movedim(-1, channels).numpy()
        arrays = {"y": labels_of(index, classes), "probabilities": probabilities}
    else:
        y = output.movedim(-1, channels) if trained.facts["y_has_channels"] else output.squeeze(-1)
        arrays = {"y": y.numpy()}
    return arrays if present is None or trained.pooled else arrays | {"present": present}


def write_predictions(arrays: dict[str, np.ndarray], target: Path) -> None:
    if target.suffix == ".csv":
        import pandas as pd

        columns = arrays["y"].reshape(len(arrays["y"]), -1).T
        table = pd.DataFrame(
            {"y" if len(columns) == 1 else f"y{i}": column for i, column in enumerate(columns)}
        )
        return write_csv(target, table.reset_index(names="sample"))
    with replacing(target) as partial, partial.open("wb") as stream:
        return (
            np.save(stream, arrays["y"])
            if target.suffix == ".npy"
            else np.savez(stream, allow_pickle=False, **arrays)
        )
