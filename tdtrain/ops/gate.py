"""When hand-written code may stand in for PyTorch's operators: only if nothing but rounding could tell.

Every question to PyTorch's internals is asked here. None has a public form.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tdtrain.ops.library import library

PLAIN = (Tensor, nn.Parameter)


def is_recorded() -> bool:
    """Whether operators are being compiled, exported or traced."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_transformed() -> bool:
    """Under `torch.func`, or while a forward-mode derivative is taken."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager() -> bool:
    """Whether a gradient may be written by hand."""
    return not (is_recorded() or is_transformed())


def suits_kernels(*tensors: Tensor | None) -> bool:
    """Whether the C++ may read these, and is there to do so."""
    if not is_eager() or torch.is_autocast_enabled("cpu") or _is_watched():
        return False
    try:
        for x in tensors:
            if x is not None and not (
                type(x) in PLAIN
                and x.dtype is torch.float32
                and x.is_cpu
                and not x.is_nested
                and x.data_ptr()
            ):
                return False
    except RuntimeError:  # a sparse tensor or a batch of gradients has no address, and an empty one's is 0
        return False
    return library() is not None


def has_hooks(*modules: nn.Module) -> bool:
    """Whether something waits for a call to these or to their parts, so that a kernel may not skip it."""
    waiting: list[Any] = [*modules]
    for module in waiting:
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or module._compiled_call_impl
            or "forward" in module.__dict__
        ):
            return True
        waiting += filter(None, module._modules.values())  # `modules()` would slow a small model's step
    return bool(_has_any_global_hook())


def _is_watched() -> bool:
    """A dispatch mode expects to see every operator, unless it says otherwise."""
    modes = _get_current_dispatch_mode_stack()
    return bool(modes) and not all(getattr(mode, "allows_kernels", False) for mode in modes)
