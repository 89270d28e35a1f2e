"""AdamW's parameter groups, and the learning rate as a function of the step."""

import math
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import nn

from tdtrain.mixers.base import Mixer
from tdtrain.mixers.encodings import Encoding
from tdtrain.models.positions import AddedPositions
from tdtrain.training.settings import OptimSettings


def build_optimiser(
    model: nn.Module, settings: OptimSettings, pretrained: Collection[str] = (), fused: bool = True
) -> torch.optim.AdamW:
    """Only weight matrices decay. Each group's `peak_lr` is what `schedule` multiplies."""
    modules = list(model.modules())
    dynamics = {p for module in modules if isinstance(module, Mixer) for p in module.state_space_parameters()}
    positions = {
        p for module in modules if isinstance(module, AddedPositions | Encoding) for p in module.parameters()
    }
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        lr = settings.state_space_lr if parameter in dynamics else settings.lr
        decays = parameter.ndim > 1 and not (
            parameter in dynamics or parameter in positions or "bias" in name
        )
        scale = settings.pretrained_scale if name in pretrained else 1.0
        groups[lr * scale, settings.weight_decay * decays].append(parameter)
    return torch.optim.AdamW(
        [
            {"params": own, "lr": lr, "peak_lr": lr, "weight_decay": decay}
            for (lr, decay), own in groups.items()
        ],
        betas=settings.betas,
        fused=fused,
    )


def schedule(step: int, max_steps: int, warmup: float) -> float:
    """The share of the peak rate for the update after `step`: a linear rise, then half a cosine."""
    rise = round(warmup * max_steps)
    if step < rise:
        return (step + 1) / rise
    return 0.5 * (1 + math.cos(math.pi * (step - rise) / max(max_steps - rise, 1)))
