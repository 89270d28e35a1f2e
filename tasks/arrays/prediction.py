"""A trained run on other arrays."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tdtrain.data import Description
from tdtrain.data.task import Forward
from tdtrain.errors import UsageError
from tdtrain.files import replacing, write_csv
from tdtrain.lattice.geometry import Lattice

from .files import ArrayFile, Samples
from .values import chunks, inputs_at, scan_inputs

VALUES_PER_CALL = 2**14


def check_fit(samples: Samples, trained: Description) -> Description:
    """`trained`, on the grid of `samples`: its own, or the same domain sampled more or less finely."""
    lattice = trained.lattice
    shape = samples.x.shape[1 + lattice.time : -1]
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
        outputs = samples.y[0].size // (samples.x[0, ..., 0].size if per_cell else 1)
        if per_cell == trained.pooled or outputs != (1 if "classes" in trained.facts else trained.d_output):
            raise UsageError(
                f"y in {samples.source} has shape {samples.y.shape}, unlike the targets of the run."
            )
    if not lattice.is_dense:
        if samples.present is not None and samples.present[:, ~lattice.mask.numpy()].any():
            raise UsageError(f"{samples.source} has cells that are absent from the run's fixed mask.")
        if samples.present is None:
            samples = samples._replace(present=np.broadcast_to(lattice.mask.numpy(), samples.x.shape[:-1]))
    if scan_inputs(samples)[0] and not trained.missing_inputs:
        raise UsageError(
            f"x in {samples.source} has NaN, and the run never saw a missing input. "
            "Fill those values, mark their cells false in an array named present, or train on data with gaps."
        )
    return (
        trained
        if shape == lattice.shape
        else replace(trained, lattice=Lattice(shape, lattice.names, time=lattice.time))
    )


def predict_arrays(
    trained: Description, forward: Forward, file: ArrayFile, x_name: str, target: Path
) -> None:
    """`y` has the form that it had in training. Classes also get their `probabilities`."""
    suffixes = (".npz", ".npy", *[".csv"] * trained.pooled)
    if target.suffix not in suffixes:
        raise UsageError(f"output={target} must end in {' or '.join(suffixes)}.")
    samples = Samples.read(file, file.inputs(x_name), None, len(trained.lattice.axis_names))
    lattice = check_fit(samples, trained).lattice
    pieces = chunks(samples, values=VALUES_PER_CALL)
    output = torch.cat([forward(*inputs_at(samples, rows, lattice)) for rows in pieces])
    if classes := trained.facts.get("classes"):
        arrays = {
            "y": np.array(classes)[output.argmax(-1).numpy()],
            "probabilities": output.softmax(-1).numpy(),
        }
    else:
        arrays = {"y": (output if trained.facts["y_has_channels"] else output.squeeze(-1)).numpy()}
    if target.suffix == ".csv":
        import pandas as pd

        columns = arrays["y"].reshape(len(output), -1).T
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
