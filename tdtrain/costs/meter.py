"""Counting the memory and arithmetic of whatever torch operations run, a user's own included."""

import math
import re
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> float:
    return 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def _products(x: Tensor, *weights: Tensor) -> float:
    """Each token of `x` meets each matrix once."""
    return 2 * math.prod(x.shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)


def _added_product(total: Tensor, left: Tensor, right: Tensor) -> float:
    return 2 * left.numel() * right.shape[-1]


def _fourier(signal: Tensor) -> float:
    return 2.5 * signal.numel() * math.log2(signal.shape[-1])


# Forward operations that torch's own counter takes for free.
FORMULAS: dict[str, Callable[..., float]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "mkldnn_rnn_layer": lambda x, from_input, from_state, *rest: _products(x, from_input, from_state),
    "_cudnn_rnn": lambda x, weights, *rest: _products(x, *weights),
    "addmm_": _added_product,
    "baddbmm_": _added_product,
    "_fft_r2c": lambda signal, *rest: _fourier(signal),
    "_fft_c2c": lambda signal, dims, *rest: 2 * _fourier(signal.movedim(dims[0], -1)),
    "_fft_c2r": lambda spectrum, *rest: 2 * _fourier(spectrum),
}


class FlopMeter(TorchDispatchMode):
    """While entered: the FLOPs of each kind of operation. tdtrain's CPU kernels give way to PyTorch's."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, kind = func(*args, **kwargs or {}), func.overloadpacket
        if kind.__name__ in FORMULAS:
            self.flops[kind.__name__] += int(FORMULAS[kind.__name__](*args))
        elif kind in flop_registry:
            count = flop_registry[kind](*args, **kwargs or {}, out_val=output)
            is_complex = isinstance(output, Tensor) and output.is_complex()
            self.flops[kind.__name__] += count * (4 if is_complex else 1)
        return output


class MemoryMeter(TorchDispatchMode):
    """While entered: the most bytes that new tensors hold at once.

    Scratch space that a kernel frees before it returns is not seen.
    """

    def __init__(self, allows_kernels: bool = True) -> None:
        super().__init__()
        self.allows_kernels = allows_kernels
        self.peak = self.held = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        known = {id(storage) for storage in _storages((args, kwargs))}  # views and in-place results
        for storage in _storages(output):
            if id(storage) not in known:
                known.add(id(storage))
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        self.peak = max(self.peak, self.held)
        return output

    def _add(self, size: int) -> None:
        self.held += size


def _storages(values: Any) -> list[Any]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if not (tensor.is_sparse or tensor.is_mkldnn)]


class WithoutProducts(TorchDispatchMode):
    """Matrix products give zeros. A CPU may take twenty times as long over a GPU's half precision."""

    PRODUCTS = re.compile(r"(add|b|baddb)?mm|_scaled_dot_product_flash_attention_for_cpu(_backward)?")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.PRODUCTS.fullmatch(func.overloadpacket.__name__):
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
        return tree_map_only(Tensor, lambda y: torch.zeros_like(y, device="cpu"), func(*args, **kwargs))
