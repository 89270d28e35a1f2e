"""A GPU's routes through the models, and CUDA's autocast rules, on CPU tensors."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# Of the lists in ATen/autocast_mode.h, what a model or a loss is likely to call.
LOWERED = {
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "linalg_vecdot"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    "scaled_dot_product_attention",
}
WIDENED = {
    *("exp", "expm1", "log", "log1p", "pow", "rpow", "square", "reciprocal", "rdiv", "rsqrt", "softplus"),
    *("layer_norm", "rms_norm", "group_norm", "norm", "linalg_vector_norm", "mse_loss", "l1_loss"),
    *("softmax", "log_softmax", "logsumexp", "sum", "prod", "cumsum", "cumprod"),
    *("cross_entropy", "nll_loss", "binary_cross_entropy_with_logits", "huber_loss", "smooth_l1_loss"),
    "interpolate",
}
RECURRENT = {"lstm", "gru"}  # cuDNN runs them in float16, whichever type autocast was asked for


def gpu_paths():
    """Inside it, CPU tensors take the routes that tdtrain chooses for a GPU."""
    return _NotOnTheCpu()


@contextmanager
def cuda_autocast(dtype=torch.bfloat16):
    """Autocast for CPU tensors, by the rules that CUDA follows and on a GPU's routes."""
    with gpu_paths(), torch.autocast("cpu", dtype), _CudaRules():
        yield


def call_with_casts(func, args, kwargs, dtype):
    """As CUDA's autocast to `dtype` would make the call."""
    name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
    if name in RECURRENT:  # float32 arithmetic between float16 ends, which is kinder than the real thing
        return _cast(func(*_cast(_cast(args, torch.float16), torch.float32), **kwargs), torch.float16)
    if name in LOWERED | WIDENED:
        args, kwargs = _cast((args, kwargs), dtype if name in LOWERED else torch.float32)
    return func(*args, **kwargs)


class _NotOnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return False if func == Tensor.is_cpu.__get__ else func(*args, **kwargs or {})


class _CudaRules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs or {})
        torch.set_autocast_enabled("cpu", False)  # so that the CPU's own rules add nothing
        try:
            return call_with_casts(func, args, kwargs or {}, torch.get_autocast_dtype("cpu"))
        finally:
            torch.set_autocast_enabled("cpu", True)


def _cast(values, dtype):
    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    return tree_map_only(Tensor, cast, values)
