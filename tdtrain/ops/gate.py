"""When hand-written code may stand in for PyTorch's operators: only if nothing but rounding could tell.

Every question to PyTorch's internals is asked here. None has a public form.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._guards import compile_context, tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

from tdtrain.ops.library import library

PLAIN = (Tensor, nn.Parameter)
Function = TypeVar("Function", bound=Callable[..., Any])


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def mark_varying(tables: Iterable[Tensor]) -> None:
    """A graph that takes these will serve any length of them."""
    for table in tables:
        torch._dynamo.maybe_mark_dynamic(table, 0)


def outside_graph(function: Function) -> Function:
    """A compiler's graph breaks at this function, which runs as it is."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


@run_while_tracing
def is_exporting() -> bool:
    """Traced by the compiler of torch 2.9, torch's own function always says yes."""
    return torch.compiler.is_exporting()


def is_recorded() -> bool:
    """Whether operators are being compiled, exported or traced."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_transformed() -> bool:
    """Under `torch.func`, or while a forward-mode derivative is taken."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager() -> bool:
    """Whether a gradient may be written by hand."""
    return not (is_recorded() or is_transformed())


def has_values(x: Any) -> bool:
    """Whether operators on `x` compute, now or once they are compiled."""
    if x.is_meta or is_exporting() or torch.jit.is_tracing():
        return False
    return torch.compiler.is_dynamo_compiling() or not isinstance(x, FakeTensor)


def suits_engines(unwatched: bool = False) -> bool:
    """Whether a GPU's own kernels may run. An exported program must do without them."""
    if torch.compiler.is_compiling():
        return not is_exporting()
    return is_eager() and not (unwatched and _is_watched())


@run_while_tracing
def has_ampere(device: torch.device) -> bool:
    """Or a later card. `meta` stands for one."""
    return device.type == "meta" or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    )


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Plain eager PyTorch with gradients, in the middle of anything. The caller sees no operator or draw."""
    was_compiling = torch.compiler._is_compiling_flag
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(tracing(None))
        stack.enter_context(compile_context(None))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.callback(setattr, torch.compiler, "_is_compiling_flag", was_compiling)
        torch.compiler._is_compiling_flag = False
        yield


@contextmanager
def recording_gradients() -> Iterator[None]:
    """Autograd, inside an operator of our own, which runs below it."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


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
