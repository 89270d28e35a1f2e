"""When a kernel may stand in for PyTorch's operators: only if nothing could tell, but for the rounding."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tdtrain.ops.library import library


def is_eager_cpu(x: Tensor) -> bool:
    """Whether to take a path tuned for the CPU. GPUs and the compiler get PyTorch's own operators."""
    return x.is_cpu and not torch.compiler.is_compiling()


def is_plain_float32(x: Tensor) -> bool:
    """Eager, on the CPU, and under no autocast, tracer or transform."""
    return (
        is_eager_cpu(x)
        and x.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def suits_kernels(x: Tensor, *others: Tensor | None) -> bool:
    if not is_plain_float32(x) or _is_watched():
        return False
    for each in (x, *others):
        if each is not None and not (
            type(each) in (Tensor, nn.Parameter)
            and each.dtype is torch.float32
            and each.is_cpu
            and torch._C._has_storage(each)
            and not each.is_nested
            and each.numel()
        ):
            return False
    return library() is not None


def _is_watched() -> bool:
    """A dispatch mode expects to see every operator, unless it says otherwise."""
    return bool(torch._C._len_torch_dispatch_stack()) and not all(
        getattr(mode, "allows_kernels", False) for mode in _get_current_dispatch_mode_stack()
    )


def is_untouched(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether a kernel may skip the call to `module`: it is no subclass, and no hook waits for that call."""
    return type(module) in kinds and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )
