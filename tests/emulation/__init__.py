"""Stand-ins for a GPU, on a machine that has none."""

from emulation.autocast import cuda_autocast, gpu_paths
from emulation.cards import emulated_cards, emulated_mps, inherited_cards
from emulation.operators import OperatorLog

__all__ = ["OperatorLog", "cuda_autocast", "emulated_cards", "emulated_mps", "gpu_paths", "inherited_cards"]
