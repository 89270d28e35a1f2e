"""The three HDF5 layouts of PDEBench (Takamoto et al., 2022)."""

import re
from pathlib import Path
from typing import Any

from tdtrain.errors import UsageError

from .source import Source, Variable, numbers

AXES = ("x", "y", "z")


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
    """Advection, Burgers, reaction and compressible flow: a dataset `(N, T, *shape)` for each quantity."""
    clocks = [name for name in file if name == "t-coordinate"]  # it may have one time more than the data
    shapes = {
        name: getattr(each, "shape", ()) for name, each in file.items() if not name.endswith("-coordinate")
    }
    main: tuple[int, ...] = max(shapes.values(), key=len, default=())
    if not 3 <= len(main) <= 5 or main[1] < 2:
        raise UsageError(
            f"{path} has no (trajectories, frames, *shape) with several frames; its largest dataset is "
            f"{main}. For a steady problem such as Darcy flow, use task=arrays."
        )
    count, length, *shape = main
    axes = AXES[: len(shape)]
    names, velocity = [name for name in shapes if shapes[name] == main], tuple(f"V{axis}" for axis in axes)
    fields = [Variable(name, (name,)) for name in names]
    if set(velocity) <= set(names):
        fields = [each for each in fields if each.name not in velocity] + [
            Variable("V", velocity, len(axes), 1)
        ]
    constants = [Variable(name, (name,)) for name in shapes if shapes[name] == (count, *shape)]
    unused = [name for name in shapes if shapes[name] not in (main, (count, *shape))]
    parameters = numbers(file.attrs, count)
    return Source(
        path, count, length, tuple(shape), axes, fields, constants, parameters, clocks=clocks, unused=unused
    )


def _incompressible(path: Path, file: Any) -> Source:
    """`velocity`, `particles` and a steady `force`, each with channels."""
    count, length, *shape, rank = file["velocity"].shape
    if rank != len(shape):
        raise UsageError(f"velocity in {path} is {file['velocity'].shape}, not (N, T, *shape, components).")
    fields = [Variable("velocity", ("velocity",), rank, 1)]
    fields += [Variable("particles", ("particles",))] * ("particles" in file)
    constants = [Variable("force", ("force",), rank, 1)] * ("force" in file)
    unused = [name for name in file if name not in ("velocity", "particles", "force", "t")]
    return Source(
        path, count, length, tuple(shape), AXES[:rank], fields, constants, clocks=["t"], unused=unused
    )


def _in_groups(path: Path, file: Any, groups: list[str]) -> Source:
    """Diffusion and shallow water: a group for each trajectory, with `data` and `grid`."""
    first = file[groups[0]]["data"].shape
    for group in groups:
        if (found := file[group]["data"].shape) != first or not 3 <= len(found) <= 5:
            raise UsageError(
                f"{group}/data in {path} has shape {found}. Each trajectory needs the same (frames, *shape, "
                "channels)."
            )
    length, *shape, channels = first
    fields = [Variable("data", ("{}/data",), channels, by_trajectory=False)]
    clocks = [f"{group}/grid/t" for group in groups if f"{group}/grid/t" in file]
    unused = [name for name in file if name not in set(groups)]
    axes = AXES[: len(shape)]
    return Source(
        path, len(groups), length, tuple(shape), axes, fields, groups=groups, clocks=clocks, unused=unused
    )
