"""Stand-ins for a GPU: CUDA's autocast rules on CPU tensors, and a log of the operators that a step runs."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Of the lists in ATen/autocast_mode.h, what a model or a loss is likely to call.
LOWERED = {
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "linalg_vecdot"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
}
WIDENED = {
    *("exp", "expm1", "log", "log1p", "pow", "rpow", "square", "reciprocal", "rdiv", "rsqrt", "softplus"),
    *("layer_norm", "rms_norm", "group_norm", "norm", "linalg_vector_norm", "mse_loss", "l1_loss"),
    *("softmax", "log_softmax", "logsumexp", "sum", "prod", "cumsum", "cumprod"),
}
RECURRENT = {"lstm", "gru"}  # cuDNN runs them in float16, whichever type autocast was asked for
# Besides views, the operators that launch no kernel.
BOOKKEEPING = {
    "_unsafe_view",
    "promote_types",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


@contextmanager
def gpu_paths() -> Iterator[None]:
    """CPU tensors take the paths that tdtrain chooses for a GPU, and not those tuned for the CPU."""
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("tdtrain.") and "is_eager_cpu" in vars(module):
                patches.enter_context(mock.patch.object(module, "is_eager_cpu", lambda _: False))
        yield


@contextmanager
def cuda_autocast(dtype: torch.dtype = torch.bfloat16) -> Iterator[None]:
    """Autocast for CPU tensors, by the rules that CUDA follows and on a GPU's paths."""
    with gpu_paths(), torch.autocast("cpu", dtype), _CudaRules():
        yield


class _CudaRules(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").removeprefix("__").removesuffix("__"), kwargs or {}
        if not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        if name in LOWERED:
            args, kwargs = _cast((args, kwargs), torch.get_autocast_dtype("cpu"))
        elif name in WIDENED:
            args, kwargs = _cast((args, kwargs), torch.float32)
        elif (
            name in RECURRENT
        ):  # float32 arithmetic between float16 ends, which is kinder than the real thing
            args = _cast(_cast(args, torch.float16), torch.float32)
        torch.set_autocast_enabled("cpu", False)  # so that the CPU's own rules add nothing
        try:
            output = func(*args, **kwargs)
        finally:
            torch.set_autocast_enabled("cpu", True)
        return _cast(output, torch.float16) if name in RECURRENT else output


def _cast(values: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    return tree_map_only(Tensor, cast, values)


class Call(NamedTuple):
    name: str
    shapes: tuple[tuple[int, ...], ...]
    """Of the inputs."""
    devices: frozenset[str]
    """Of the inputs and outputs, leaving out single numbers, which any kernel takes from the host."""
    launches: bool
    """False for a view or an allocation."""
    non_blocking: bool


class OperatorLog(TorchDispatchMode):
    """While entered, `calls` gathers every operator of the forward and backward passes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output, name = func(*args, **kwargs), func.overloadpacket.__name__
        inputs, outputs = (
            [each for each in tree_leaves(values) if isinstance(each, Tensor)]
            for values in ((args, kwargs), output)
        )
        call = Call(
            name,
            shapes=tuple(tuple(each.shape) for each in inputs),
            devices=frozenset(each.device.type for each in inputs + outputs if each.ndim or not each.is_cpu),
            launches=not func.is_view and name not in BOOKKEEPING,
            non_blocking=kwargs.get("non_blocking", False),
        )
        self.calls.append(call)
        return output
