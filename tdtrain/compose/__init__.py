"""The compositions: which cells meet in a mixer."""

from tdtrain.compose.axial import AxialScan
from tdtrain.compose.flatten import Flatten
from tdtrain.compose.kernel import AxialKernel
from tdtrain.compose.stack import Composition

__all__ = ["AxialKernel", "AxialScan", "Composition", "Flatten"]

COMPOSITIONS: dict[str, type[Composition]] = {"flatten": Flatten, "axial": AxialScan, "kernel": AxialKernel}
