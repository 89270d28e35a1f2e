"""When hand-written code may stand in for PyTorch's operators: only if nothing but rounding could tell.

Every question to PyTorch's internals is asked here. None has a public form.
"""

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tdtrain.ops.library import library


def is_recorded() -> bool:
    """Whether operators are being compiled, exported or traced."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_transformed(*tensors: Tensor | None) -> bool:
    """Under `torch.func`, or with a forward-mode derivative."""
    return torch._C._are_functorch_transforms_active() or any(
        tensor is not None and unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether a gradient may be written by hand."""
    return not (is_recorded() or is_transformed(*tensors))


def suits_kernels(*tensors: Tensor | None) -> bool:
    """Whether the C++ may read these, and is there to do so."""
    return (
        not is_recorded()
        and all(tensor is None or _is_float32_in_memory(tensor) for tensor in tensors)
        and not (is_transformed(*tensors) or torch.is_autocast_enabled("cpu") or _is_watched())
        and library() is not None
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether something waits for the call to `module`, so that a kernel may not skip it."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in vars(module)
        or _has_any_global_hook()
    )


def _is_float32_in_memory(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype is not torch.float32 or tensor.is_nested:
        return False
    try:
        return tensor.is_cpu and tensor.data_ptr() != 0  # an empty tensor has no address
    except RuntimeError:  # nor has a sparse one, or a batch of gradients
        return False


def _is_watched() -> bool:
    """A dispatch mode expects to see every operator, unless it says otherwise."""
    return not all(getattr(mode, "allows_kernels", False) for mode in _get_current_dispatch_mode_stack())
