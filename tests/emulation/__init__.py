"""Stand-ins for a GPU, on a machine that has none."""

from emulation.autocast import cuda_autocast, gpu_paths
from emulation.operators import OperatorLog

__all__ = ["OperatorLog", "cuda_autocast", "gpu_paths"]
