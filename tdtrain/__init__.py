"""Train and compare models on N-dimensional lattices, with PyTorch Lightning and Hydra."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdtrain.api import compare as compare
    from tdtrain.api import cost as cost
    from tdtrain.api import train as train
    from tdtrain.comparison.report import Comparison as Comparison
    from tdtrain.comparison.study_report import Study as Study
    from tdtrain.compose.axial import AxialScan as AxialScan
    from tdtrain.compose.flatten import Flatten as Flatten
    from tdtrain.compose.kernel import AxialKernel as AxialKernel
    from tdtrain.compose.window import Window as Window
    from tdtrain.data.datamodule import LatticeDataModule as LatticeDataModule
    from tdtrain.errors import Diverged as Diverged
    from tdtrain.errors import Interrupted as Interrupted
    from tdtrain.errors import UsageError as UsageError
    from tdtrain.lattice.geometry import Lattice as Lattice
    from tdtrain.lattice.plan import ScanPlan as ScanPlan
    from tdtrain.models.fno import FNO as FNO
    from tdtrain.models.lattice_model import LatticeModel as LatticeModel
    from tdtrain.models.unet import UNet as UNet
    from tdtrain.models.vit import ViT as ViT
    from tdtrain.runs.run import Run as Run
    from tdtrain.runs.run import load as load
    from tdtrain.training.callbacks import AtomicCheckpointIO as AtomicCheckpointIO
    from tdtrain.training.callbacks import ExactResume as ExactResume
    from tdtrain.training.callbacks import GlobalLossCount as GlobalLossCount
    from tdtrain.training.callbacks import StopOnSignal as StopOnSignal
    from tdtrain.training.module import LatticeModule as LatticeModule
    from tdtrain.training.strategies import LatticeStrategy as LatticeStrategy
    from tdtrain.training.strategies import ShardedStrategy as ShardedStrategy

__version__ = "0.3.0"

_EXPORTS = {
    "api": ["compare", "cost", "train"],
    "comparison.report": ["Comparison"],
    "comparison.study_report": ["Study"],
    "compose": ["AxialKernel", "AxialScan", "Flatten", "Window"],
    "data.datamodule": ["LatticeDataModule"],
    "errors": ["Diverged", "Interrupted", "UsageError"],
    "lattice.geometry": ["Lattice"],
    "lattice.plan": ["ScanPlan"],
    "models.fno": ["FNO"],
    "models.lattice_model": ["LatticeModel"],
    "models.unet": ["UNet"],
    "models.vit": ["ViT"],
    "runs.run": ["Run", "load"],
    "training.callbacks": ["AtomicCheckpointIO", "ExactResume", "GlobalLossCount", "StopOnSignal"],
    "training.module": ["LatticeModule"],
    "training.strategies": ["LatticeStrategy", "ShardedStrategy"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name == "tasks":
        return import_module("tdtrain.tasks")
    if name not in _HOMES:
        raise AttributeError(f"module 'tdtrain' has no attribute {name!r}")
    return getattr(import_module(f"tdtrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "tasks"]


class _CheckoutFinder:
    """A wheel has conf/ and tasks/ inside the package. A checkout has them beside it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        beside = name in ("tdtrain.conf", "tdtrain.tasks")
        return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)]) if beside else None


sys.meta_path.append(_CheckoutFinder)
