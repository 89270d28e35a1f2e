"""Arithmetic on weights, gradients and optimiser state, whether or not FSDP has cut them into rows."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def local(tensors: Sequence[Any]) -> list[Tensor]:
    """What this process holds of each, to be changed in place."""
    with torch.no_grad():
        return [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def whole(tensor: Tensor) -> Tensor:
    """All processes must call it."""
    return cast(DTensor, tensor.detach()).full_tensor() if isinstance(tensor, DTensor) else tensor


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Of all their values, on all processes. Either all are sharded alike, or none is."""
    if not tensors:
        return torch.zeros(())
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(local(tensors))))
    if not isinstance(first := tensors[0], DTensor):
        return norm
    distributed.all_reduce(square := norm.square(), group=first.device_mesh.get_group())
    return square.sqrt()


def sharded_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """This process's rows of a tensor that every process has whole. One of another shape stays whole."""
    if not isinstance(weight, DTensor):
        return tensor
    placements = weight.placements if tensor.shape == weight.shape else [Replicate()]
    return distribute_tensor(tensor, weight.device_mesh, placements, src_data_rank=None).clone()


def whole_stack(stack: Tensor, weight: Tensor) -> Tensor:
    """From this process's rows of several tensors that are sharded like `weight`, in one collective."""
    if not isinstance(weight, DTensor):
        return stack
    like = torch.empty(len(stack), *weight.shape, device="meta")
    cut = DTensor.from_local(stack, weight.device_mesh, [Shard(1)], shape=like.shape, stride=like.stride())
    return cut.full_tensor()


def own_rows(stack: Tensor, weight: Tensor) -> Tensor:
    """The inverse of `whole_stack`."""
    if not isinstance(weight, DTensor):
        return stack
    rows = -(-len(weight) // weight.device_mesh.size())
    return stack[:, weight.device_mesh.get_local_rank() * rows :][:, :rows]
