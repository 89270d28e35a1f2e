"""The HDF5 layout of The Well (Ohana et al., 2024)."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from tdtrain.errors import UsageError

from .source import Source, Variable, numbers, texts


def is_well(file: Any) -> bool:
    return "dimensions" in file and any(f"t{order}_fields" in file for order in range(3))


def well_source(path: Path, file: Any) -> Source:
    dimensions = file["dimensions"]
    axes = tuple(texts(dimensions.attrs["spatial_dims"]))
    shape = tuple(dimensions[axis].shape[-1] for axis in axes)
    count, length = int(file.attrs["n_trajectories"]), dimensions["time"].shape[-1]
    source = Source(path, count, length, shape, axes, [], periodic=_periodic(file, axes))
    source.clocks = ["dimensions/time"]
    for order in range(3):
        for name, dataset in _members(file, f"t{order}_fields", source):
            flags = dataset.attrs
            varies = tuple(map(bool, np.broadcast_to(flags["dim_varying"], len(axes))))
            key = f"t{order}_fields/{name}"
            variable = Variable(
                name, (key,), len(axes) ** order, order, bool(flags["sample_varying"]), varies
            )
            lead = (*[count] * variable.by_trajectory, *[length] * bool(flags["time_varying"]))
            _require_shape(source, variable, dataset.shape, lead)
            (source.fields if flags["time_varying"] else source.constants).append(variable)
    listed = texts(file.attrs.get("simulation_parameters", []))
    source.parameters = numbers({name: file.attrs[name] for name in listed if name in file.attrs}, count)
    for name, dataset in _members(file, "scalars", source):
        if dataset.attrs["time_varying"]:  # its future is not known in a rollout
            source.unused.append(name)
        elif dataset.size in (1, count):
            source.parameters[name] = np.broadcast_to(np.ravel(dataset[()]), count).astype(np.float64)
        else:
            raise UsageError(f"scalars/{name} in {path} has {dataset.size} values for {count} trajectories.")
    return source


def _members(file: Any, group: str, source: Source) -> list[tuple[str, Any]]:
    if group not in file:
        return []
    names = texts(file[group].attrs["field_names"])
    source.unused += [name for name in file[group] if name not in names]
    return [(name, file[group][name]) for name in names]


def _require_shape(source: Source, variable: Variable, found: tuple[int, ...], lead: tuple[int, ...]) -> None:
    """An axis without variation has length 1 or is left out, and a tensor's components may be flat."""
    cells = [length for length in source.stored_shape(variable) if length > 1]
    rest = [length for length in found[len(lead) :] if length > 1]
    if (
        found[: len(lead)] != lead
        or rest[: len(cells)] != cells
        or math.prod(rest[len(cells) :]) != variable.channels
    ):
        wanted = (*lead, *source.stored_shape(variable), *[len(source.axes)] * variable.order)
        raise UsageError(
            f"{variable.keys[0]} in {source} has shape {found}, but its attributes say {wanted}."
        )


def _periodic(file: Any, axes: tuple[str, ...]) -> tuple[str, ...]:
    """The axes at both of whose ends a periodic condition holds."""
    periodic = set()
    for boundary in file.get("boundary_conditions", {}).values():
        if texts(boundary.attrs["bc_type"])[0].lower() == "periodic":
            dims = texts(boundary.attrs["associated_dims"])
            for dim, axis in enumerate(dims):
                if len(dims) == 1 or np.take(boundary["mask"][()], [0, -1], dim - len(dims)).all():
                    periodic.add(axis)
    return tuple(axis for axis in axes if axis in periodic)
