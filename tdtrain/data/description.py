"""What a task tells the model, and what a run folder keeps of the task."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tdtrain.lattice.geometry import Lattice

BATCH_CELLS = 2**18


class Scaling(NamedTuple):
    """The mean and standard deviation of each channel."""

    mean: list[float]
    std: list[float]

    @classmethod
    def fit(cls, chunks: Iterable[np.ndarray]) -> "Scaling":
        """From arrays with channels last, one at a time, skipping NaN. A constant channel gets std 1."""
        count = mean = squares = np.zeros(1)
        for chunk in chunks:
            values = chunk.reshape(-1, chunk.shape[-1]).astype(np.float64)
            added = (~np.isnan(values)).sum(0)
            chunk_mean = np.nansum(values, 0) / np.maximum(added, 1)
            gap, share = chunk_mean - mean, added / np.maximum(count + added, 1)
            squares = squares + np.nansum((values - chunk_mean) ** 2, 0) + gap**2 * count * share
            count, mean = count + added, mean + gap * share
        std = np.sqrt(squares / np.maximum(count, 1))
        return cls(mean.tolist(), np.where(std > 1e-12 * np.abs(mean), std, 1.0).tolist())


@dataclass(frozen=True)
class Description:
    """The shapes and scaling that a model is built from. Plain data, stored with each run."""

    lattice: Lattice
    d_input: int
    d_output: int
    pooled: bool = False
    """One output per sample, rather than one per cell."""
    input_scaling: Scaling | None = None
    output_scaling: Scaling | None = None
    missing_inputs: bool = False
    """Inputs may be NaN; the model then gets a flag beside each channel."""
    zero_head: bool = False
    """Start from an output of 0, for a task whose model corrects a baseline."""
    patch: int = 1
    """The patch size that `model.patch=auto` takes."""
    steps: int = 1
    """The usual length of the time axis, for cost estimates."""
    occupancy: float = 1.0
    """The usual share of the lattice's valid cells that a sample has, for cost estimates."""
    other_shape: str = "finer"
    """What another lattice size means: `finer`, the same domain in other cells, or `larger`, more of it."""
    classes: list[Any] | None = None
    """The label of each output, where those are classes. Weights for other classes get a new head."""
    sample_shape: list[int] | None = None
    """Of one sample's `x`, for a task that hands it on as it found it, perhaps without axes of length 1."""
    upsampling: list[int] | None = None
    """Where `x` is coarse: along each axis, how many cells of the lattice one of its cells covers."""
    inherited_keys: dict[str, Any] = field(default_factory=dict)
    """Keys of the task that the weights depend on. `init_from` gives them to a task that has them all."""
    labels: dict[str, list[Any]] = field(default_factory=dict)
    """By axis, where its places stand for fixed things. `init_from` matches learned positions by them."""
    facts: dict[str, Any] = field(default_factory=dict)
    """JSON data that the task needs to evaluate or predict later."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """Numeric or boolean arrays, for the same purpose."""

    def input_shape(self, steps: int) -> list[int]:
        """Of one sample."""
        usual = [*[steps] * self.lattice.time, *self.lattice.shape, self.d_input]
        shape = usual if self.sample_shape is None else self.sample_shape
        return [steps, *shape[1:]] if self.lattice.time else list(shape)

    def on_lattice(self, x: Tensor) -> Tensor:
        """A batch of `sample_shape`, with all the axes of the lattice and the channels."""
        if self.sample_shape is None:
            return x
        if self.upsampling:
            x = x.reshape(x.shape[0], *self.sample_shape)
            for axis, factor in enumerate(self.upsampling, 1):
                x = x.repeat_interleave(factor, axis)
            return x
        return x.reshape(x.shape[0], *[-1] * self.lattice.time, *self.lattice.shape, self.d_input)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """As JSON data and arrays."""
        values, lattice = {entry.name: getattr(self, entry.name) for entry in fields(self)}, self.lattice
        arrays = {f"task/{name}": array for name, array in values.pop("arrays").items()}
        values["lattice"] = {"shape": lattice.shape, "names": lattice.names, "time": lattice.time}
        values["lattice"] |= {"periodic": lattice.periodic} if lattice.periodic else {}
        return values, arrays | ({} if lattice.is_dense else {"valid": lattice.mask.numpy()})

    @classmethod
    def restore(cls, values: dict[str, Any], arrays: dict[str, np.ndarray]) -> "Description":
        scalings = {key: values[key] and Scaling(*values[key]) for key in ("input_scaling", "output_scaling")}
        own = {name.removeprefix("task/"): array for name, array in arrays.items() if name != "valid"}
        lattice = Lattice(**values["lattice"], valid=arrays.get("valid"))
        keys: dict[str, Any] = values | scalings | {"lattice": lattice, "arrays": own}
        return cls(**keys)


def fitting_batch(description: Description, usual: int = 16) -> int:
    """Fewer samples than usual, where each has so many cells that a step would take gigabytes."""
    return min(max(BATCH_CELLS // (description.lattice.n_cells * description.steps), 1), usual)
