"""Train and compare models on N-dimensional lattices."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdtrain.compose.axial import AxialScan
    from tdtrain.compose.flatten import Flatten
    from tdtrain.compose.kernel import AxialKernel
    from tdtrain.lattice.geometry import Lattice
    from tdtrain.lattice.plan import ScanPlan
    from tdtrain.models.lattice_model import LatticeModel
    from tdtrain.models.vit import ViT
    from tdtrain.training.loading import load

__version__ = "0.1.0"
__all__ = ["AxialKernel", "AxialScan", "Flatten", "Lattice", "LatticeModel", "ScanPlan", "ViT", "load"]

# A wheel has conf/ and tasks/ inside the package; a checkout has them beside it.
_checkout = Path(__file__).parent.parent
if (_checkout / "train.py").is_file() and (_checkout / "conf" / "train.yaml").is_file():
    __path__.append(str(_checkout))

_HOMES = {
    "AxialKernel": "compose.kernel",
    "AxialScan": "compose.axial",
    "Flatten": "compose.flatten",
    "Lattice": "lattice.geometry",
    "LatticeModel": "models.lattice_model",
    "ScanPlan": "lattice.plan",
    "ViT": "models.vit",
    "load": "training.loading",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tdtrain' has no attribute {name!r}")
    return getattr(import_module(f"tdtrain.{_HOMES[name]}"), name)
