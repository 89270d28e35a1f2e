"""The compositions: which cells meet in a mixer."""

from tdtrain.compose.axial import AxialScan
from tdtrain.compose.flatten import Flatten
from tdtrain.compose.kernel import AxialKernel
from tdtrain.compose.stack import Composition
from tdtrain.compose.window import Window

__all__ = ["AxialKernel", "AxialScan", "Composition", "Flatten", "Window"]

COMPOSITIONS: dict[str, type[Composition]] = {
    "flatten": Flatten,
    "axial": AxialScan,
    "kernel": AxialKernel,
    "window": Window,
}
