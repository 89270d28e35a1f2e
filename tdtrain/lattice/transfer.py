"""Copying tables from the host to a device, all at once and without waiting."""

from collections.abc import Sequence

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes: what CUDA's vectorised loads want, and enough for a view of any dtype


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from the host that only joins the device's queue. CUDA needs pinned memory for that."""
    from_host = tensor.device.type == "cpu" and device.type != "mps"  # MPS may read the source too late
    if from_host and device.type == "cuda" and not torch.compiler.is_compiling():
        tensor = tensor.contiguous().pin_memory()  # pinning keeps strides, and refuses an expanded tensor
    return tensor.to(device, non_blocking=from_host)


def join_bytes(tensors: Sequence[Tensor]) -> Tensor:
    """One buffer that holds them all."""
    buffer = tensors[0].new_zeros(sum(map(aligned_size, tensors)), dtype=torch.uint8)
    for view, tensor in zip(split_bytes(buffer, tensors), tensors, strict=True):
        view.copy_(tensor)
    return buffer


def split_bytes(buffer: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of a joined buffer, with the shapes and dtypes of `like`."""
    parts = buffer.split([aligned_size(tensor) for tensor in like])
    return [
        part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for part, tensor in zip(parts, like, strict=True)
    ]


def aligned_size(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % ALIGNMENT
