"""Muon (Jordan et al., 2024) for hidden weight matrices, and AdamW for the rest, as one optimiser.

`torch.optim.Muon` takes one matrix at a time, and in bfloat16. That is slow at these sizes, and its rounding
would make a run depend on the number of processes.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from tdtrain.ops import orthogonalize
from tdtrain.parallel.shards import local, own_rows, whole_stack

MOST_STACKED = 2**24  # values that are orthogonalised at once; under FSDP, each process holds them whole
MOMENTUM = 0.95
UPDATE_SIZE = 0.5
"""The root mean square of a matrix's update, over the rate. With it, AdamW's best rate suits Muon too."""


class Muon(Optimizer):
    """A group with `orthogonal=True` gets Muon, with Nesterov momentum. Any other gets AdamW."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], fused: bool) -> None:
        super().__init__(groups, {"betas": betas, "fused": fused, "orthogonal": False, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                (self._muon if group["orthogonal"] else self._adamw)(group, weights)
        return loss

    def _muon(self, group: dict[str, Any], weights: list[Tensor]) -> None:
        rate = group["lr"]
        gradients = local([weight.grad for weight in weights])
        averages = local(self._states("exp_avg", weights, torch.zeros_like))
        torch._foreach_lerp_(averages, gradients, 1 - MOMENTUM)
        by_shape = defaultdict(list)
        for weight, direction in zip(
            weights, torch._foreach_lerp(gradients, averages, MOMENTUM), strict=True
        ):
            by_shape[weight.shape].append((weight, direction))
        torch._foreach_mul_(local(weights), 1 - rate * group["weight_decay"])
        for shape, pairs in by_shape.items():
            height = max(MOST_STACKED // shape.numel(), 1)
            for start in range(0, len(pairs), height):
                alike, directions = zip(*pairs[start : start + height], strict=True)
                updates = orthogonalize(whole_stack(torch.stack(directions), alike[0]).flatten(2))
                size = UPDATE_SIZE * max(updates.shape[1:]) ** 0.5
                own = own_rows(updates.reshape(-1, *shape), alike[0])
                torch._foreach_add_(local(alike), own.unbind(), alpha=-rate * size)

    def _adamw(self, group: dict[str, Any], weights: list[Tensor]) -> None:
        def counter(weight: Tensor) -> Tensor:
            return torch.zeros((), dtype=torch.float32, device=weight.device if group["fused"] else "cpu")

        adamw(
            local(weights),
            local([weight.grad for weight in weights]),
            local(self._states("exp_avg", weights, torch.zeros_like)),
            local(self._states("exp_avg_sq", weights, torch.zeros_like)),
            [],
            self._states("step", weights, counter),
            fused=group["fused"],
            has_complex=any(weight.is_complex() for weight in weights),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _states(self, name: str, weights: list[Tensor], first: Callable[[Tensor], Tensor]) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = first(weight)
        return [self.state[weight][name] for weight in weights]
