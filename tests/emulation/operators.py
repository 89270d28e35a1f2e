"""A log of the operators that a step runs."""

from typing import NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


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

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        output, name = func(*args, **kwargs), func.overloadpacket.__name__
        touched = tensors_in(args, kwargs, output)
        call = Call(
            name,
            shapes=tuple(tuple(tensor.shape) for tensor in tensors_in(args, kwargs)),
            devices=frozenset(tensor.device.type for tensor in touched if tensor.ndim or not tensor.is_cpu),
            launches=not func.is_view and name not in BOOKKEEPING,
            non_blocking=kwargs.get("non_blocking", False),
        )
        self.calls.append(call)
        return output
