"""The operations that models spend their time in. Each has a plain twin in PyTorch, and faster routes."""

from tdtrain.ops.affine import Linear, linear
from tdtrain.ops.attention import attend
from tdtrain.ops.blocks import LinearPair, block
from tdtrain.ops.convolution import depthwise_conv, gated_conv, ragged_conv, sparse_gated_conv
from tdtrain.ops.lines import Lines, attend_along
from tdtrain.ops.newton_schulz import orthogonalize
from tdtrain.ops.normalization import rms_norm
from tdtrain.ops.ragged import Ragged
from tdtrain.ops.ragged_attention import attend_ragged
from tdtrain.ops.ragged_scan import scan_ragged
from tdtrain.ops.recurrent import recurrence
from tdtrain.ops.scan import selective_scan

__all__ = [
    "Linear",
    "LinearPair",
    "Lines",
    "Ragged",
    "attend",
    "attend_along",
    "attend_ragged",
    "block",
    "depthwise_conv",
    "gated_conv",
    "linear",
    "orthogonalize",
    "ragged_conv",
    "recurrence",
    "rms_norm",
    "scan_ragged",
    "selective_scan",
    "sparse_gated_conv",
]
