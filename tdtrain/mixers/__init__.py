"""1-D mixers, `(M, L, D) -> (M, L, D)`. Needs torch alone."""

from tdtrain.mixers.attention import Attention
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.conv import Conv
from tdtrain.mixers.long_conv import LongConv
from tdtrain.mixers.mamba import Mamba
from tdtrain.mixers.recurrent import GRU, LSTM
from tdtrain.mixers.s4d import S4D

__all__ = ["GRU", "LSTM", "S4D", "Attention", "Conv", "LongConv", "Mamba", "Mixer", "Rows"]

MIXERS: dict[str, type[Mixer]] = {
    "attention": Attention,
    "lstm": LSTM,
    "gru": GRU,
    "conv": Conv,
    "longconv": LongConv,
    "s4d": S4D,
    "mamba": Mamba,
}
