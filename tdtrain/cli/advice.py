"""What a user should hear about their model before it trains."""

import torch

from tdtrain.compose import AxialKernel
from tdtrain.errors import UsageError
from tdtrain.training.architecture import Architecture
from tdtrain.training.display import say
from tdtrain.training.predictor import Predictor
from tdtrain.training.settings import Settings


def advise(settings: Settings, architecture: Architecture, predictor: Predictor) -> None:
    model, lattice = predictor.model, predictor.lattice
    mixers = {architecture.mixer, *architecture.mixers.values()}
    parameters = sum(parameter.numel() for parameter in model.parameters())
    say(f"{settings.model.name} with {' and '.join(sorted(mixers))}: {parameters:,} parameters")
    unused = isinstance(model.stack, AxialKernel) and not lattice.time
    if unused and mixers != {"attention"}:
        say(
            "Note: the kernel's mixer runs along time, and this task has no time, so mixer= has no effect.",
            "yellow",
        )
    if settings.model.positions == "none" and (unused or "attention" in mixers):
        say(
            "Note: attention is blind to order, and model.positions=none adds no position. The model "
            "cannot tell where a cell lies, so a task that needs that, as cumsum does, has a low ceiling.",
            "yellow",
        )
    if architecture.user_parts and lattice.time and settings.model.causal:
        _require_causal(predictor)


def _require_causal(predictor: Predictor) -> None:
    """A plain module cannot be told to be causal, so see whether it is."""
    stack = predictor.model.stack
    x = torch.randn(1, 3, *stack.lattice.shape, stack.d_model, dtype=predictor.model.head.weight.dtype)
    later = torch.cat([x[:, :2], -x[:, 2:]], 1)
    stack.eval()
    with torch.no_grad():
        leaks = not torch.allclose(stack(x)[:, :2], stack(later)[:, :2], atol=1e-4)
    stack.train()
    if leaks:
        raise UsageError(
            "With your own part, earlier steps see later ones, which leaks the future. Make it causal, "
            "give time a built-in mixer with model.mixers.time=attention, or set model.causal=false."
        )
