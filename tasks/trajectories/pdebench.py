"""The three HDF5 layouts of PDEBench (Takamoto et al., 2022)."""

import math
import re
from pathlib import Path
from typing import Any

from tdtrain.errors import UsageError

from .axes import AXES, by_coordinates, ways_to_read
from .source import Source, Variable, numbers


def pdebench_source(path: Path, file: Any) -> Source:
    if "x-coordinate" in file or "tensor" in file:
        source = _side_by_side(path, file)
    elif "velocity" in file and "t" in file:
        source = _incompressible(path, file)
    elif groups := [name for name in file if f"{name}/data" in file]:
        source = _in_groups(path, file, groups)
    else:
        raise UsageError(
            f"{path} has neither The Well's layout nor PDEBench's. It holds: "
            f"{', '.join([*file][:8]) or 'nothing'}. Save other data as an .npy file of (trajectories, "
            "frames, *shape[, channels])."
        )
    # The files keep no boundary conditions, but those of compressible flow name them.
    if "periodic" in re.split("[_.]", path.name.lower()):
        source.periodic = source.axes
    return source


def _side_by_side(path: Path, file: Any) -> Source:
    """Advection, Burgers, reaction and compressible flow: `([N,] T, *shape)` for each quantity."""
    clocks = [name for name in file if name == "t-coordinate"]
    shapes = {
        name: getattr(item, "shape", ()) for name, item in file.items() if not name.endswith("-coordinate")
    }
    largest = max(shapes, key=lambda name: len(shapes[name]), default="")
    main: tuple[int, ...] = shapes.get(largest, ())
    ways = ways_to_read(main, True, [False]) + (ways_to_read(main, False, [False]) if clocks else [])
    if not ways or ways[0].length < 2:
        raise UsageError(
            f"{path} has no (trajectories, frames, *shape) with several frames; its largest dataset is "
            f"{main}. For a steady problem such as Darcy flow, use task=arrays."
        )
    found = by_coordinates(f"{largest} in {path}, of shape {main},", ways, _lengths(file, "{}-coordinate"))
    axes, steady = AXES[: len(found.shape)], (found.count, *found.shape) if found.is_stacked else found.shape
    names, velocity = [name for name in shapes if shapes[name] == main], tuple(f"V{axis}" for axis in axes)
    fields = [Variable(name, (name,), by_trajectory=found.is_stacked) for name in names]
    if set(velocity) <= set(names):
        fields = [variable for variable in fields if variable.name not in velocity]
        fields.append(Variable("V", velocity, len(axes), 1, found.is_stacked))
    source = Source.of(path, found, fields)
    source.constants = [
        Variable(name, (name,), by_trajectory=found.is_stacked) for name in shapes if shapes[name] == steady
    ]
    source.unused = [name for name in shapes if shapes[name] not in (main, steady)]
    source.parameters, source.clocks = numbers(file.attrs, found.count), clocks
    return source


def _incompressible(path: Path, file: Any) -> Source:
    """`velocity`, `particles` and a steady `force`, each with channels."""
    stored = file["velocity"].shape
    ways = [way for way in ways_to_read(stored, True, [True]) if len(way.shape) == stored[-1]]
    if not ways:
        raise UsageError(f"velocity in {path} is {stored}, not (N, T, *shape, components).")
    found = by_coordinates(f"velocity in {path}, of shape {stored},", ways, _lengths(file, "{}"))
    source = Source.of(path, found, [Variable("velocity", ("velocity",), stored[-1], 1)])
    if "particles" in file:
        source.fields.append(Variable("particles", ("particles",)))
    if "force" in file:
        source.constants.append(Variable("force", ("force",), stored[-1], 1))
    source.unused = [name for name in file if name not in ("velocity", "particles", "force", "t")]
    source.clocks = ["t"]
    return source


def _in_groups(path: Path, file: Any, groups: list[str]) -> Source:
    """Diffusion and shallow water: a group for each trajectory, with `data` and `grid`."""
    first = file[groups[0]]["data"].shape
    for group in groups:
        if (found := file[group]["data"].shape) != first or not 2 <= len(found) <= 5:
            raise UsageError(
                f"{group}/data in {path} has shape {found}. Each trajectory needs the same (frames, *shape, "
                "channels)."
            )
    what, lengths = f"{groups[0]}/data in {path}, of shape {first},", _lengths(file[groups[0]], "grid/{}")
    found = by_coordinates(what, ways_to_read(first, False, [True, False]), lengths)
    channels = math.prod(first[1 + len(found.shape) :])
    source = Source.of(path, found, [Variable("data", ("{}/data",), channels, by_trajectory=False)])
    source.count, source.groups = len(groups), groups
    source.clocks = [f"{group}/grid/t" for group in groups if f"{group}/grid/t" in file]
    source.unused = sorted(set(file) - set(groups))
    return source


def _lengths(group: Any, pattern: str) -> dict[str, int]:
    """Of the coordinates whose datasets `pattern` names."""
    shapes: dict[str, Any] = {
        name: getattr(group.get(pattern.format(name)), "shape", ()) for name in (*AXES, "t")
    }
    return {name: shape[-1] for name, shape in shapes.items() if 1 <= len(shape) <= 1 + (name == "t")}
