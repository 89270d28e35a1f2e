"""The built-in tasks. `task=NAME` is the class of that name, capitalised."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .arrays import Arrays
    from .datasets import Datasets
    from .forecast.grid import Grid
    from .forecast.table import Table
    from .images import Images
    from .impute.task import Impute
    from .segmentation import Segmentation
    from .synthetic.cumsum import Cumsum
    from .synthetic.diffusion import Diffusion
    from .synthetic.gather import Gather
    from .synthetic.occupancy import Occupancy
    from .synthetic.recall import Recall
    from .synthetic.transpose import Transpose
    from .trajectories import Trajectories

__all__ = [
    "Arrays",
    "Cumsum",
    "Datasets",
    "Diffusion",
    "Gather",
    "Grid",
    "Images",
    "Impute",
    "Occupancy",
    "Recall",
    "Segmentation",
    "Table",
    "Trajectories",
    "Transpose",
]

_HOMES = {
    "Arrays": "arrays",
    "Cumsum": "synthetic.cumsum",
    "Datasets": "datasets",
    "Diffusion": "synthetic.diffusion",
    "Gather": "synthetic.gather",
    "Grid": "forecast.grid",
    "Images": "images",
    "Impute": "impute.task",
    "Occupancy": "synthetic.occupancy",
    "Recall": "synthetic.recall",
    "Segmentation": "segmentation",
    "Table": "forecast.table",
    "Trajectories": "trajectories",
    "Transpose": "synthetic.transpose",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a synthetic task does not wait for pandas."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
