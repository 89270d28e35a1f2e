"""What earlier releases stored of each task, as today's keys and `Description`."""

from importlib import import_module
from typing import Any

from tdtrain.data import Description

SAMPLES = ("arrays", "datasets", "images", "segmentation", "trajectories")
FAMILIES = {
    "synthetic": ("cumsum", "diffusion", "gather", "occupancy", "recall", "transpose"),
    "readers": SAMPLES,
    "samples": SAMPLES,
    "panels": ("table", "grid", "impute"),
    "forecast": ("table", "grid"),
}
"""The modules here, in the order in which they apply, with the tasks of each."""


def upgrade(
    name: str, format: int, options: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    """`format` is that of the release that began the run, 1 or 2. `options` are its `task.*` keys but `name`.

    Format 1 lacks the keys that came with format 2. An object from Python stands as a placeholder.
    """
    for family, tasks in FAMILIES.items():
        if name in tasks:
            module = import_module(f".{family}", __name__)
            options, description = module.upgrade(name, format, options, description)
    return options, description
