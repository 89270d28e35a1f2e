"""The optimiser with its parameter groups, and the learning rate's schedule."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Timer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from tdtrain.config.keys import TARGET
from tdtrain.config.schema import BuiltInOptimConfig, ComponentConfig, MuonConfig, OptimConfig
from tdtrain.config.targets import instantiate, locate, parameters_of, require_keys
from tdtrain.errors import UsageError
from tdtrain.mixers.base import Mixer
from tdtrain.mixers.encodings import Encoding
from tdtrain.models.positions import AddedPositions
from tdtrain.training.muon import Muon

DECAYS = {
    "cosine": lambda done: 0.5 * (1 + math.cos(math.pi * done)),
    "linear": lambda done: 1 - done,
    "trapezoid": lambda done: min(2 * (1 - done), 1),
    "constant": lambda done: 1.0,
}
NEVER = 2**62
CLOCK_SLACK = 0.05  # a run that keeps this close to its time limit's pace is not shaped by the clock
Clock = Callable[[], float]
"""The share of the time limit that is spent."""
POSITION_PACE = 8  # under Muon; tables of size 1 start about this much larger than the weights
NARROWEST = 8  # a thinner matrix, such as a depthwise kernel, is not a map between features


def build_optimizer(
    model: nn.Module, config: OptimConfig, pretrained: Collection[nn.Parameter] = (), fused: bool = True
) -> Optimizer:
    """The built-in ones decay weight matrices only. A user's optimiser gets its arguments as they are."""
    modules = list(model.modules())
    dynamics = {p for module in modules if isinstance(module, Mixer) for p in module.state_space_parameters()}
    positions = {
        p for module in modules if isinstance(module, AddedPositions | Encoding) for p in module.parameters()
    }
    matrices = {p for name, p in model.named_parameters() if p.ndim > 1 and "bias" not in name}
    matrices -= dynamics | positions
    built_in = config if isinstance(config, BuiltInOptimConfig) else None
    is_muon = isinstance(config, MuonConfig)
    hidden = matrices & _hidden_matrices(model) if is_muon else set()
    tables = [module for module in modules if is_muon and isinstance(module, AddedPositions)]
    paces = {p: max(POSITION_PACE * table.scale, 1) for table in tables for p in table.parameters()}
    adamw_scale = config.adamw_scale if isinstance(config, MuonConfig) else 1
    groups = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            pace = 1 if parameter in hidden else adamw_scale * paces.get(parameter, 1)
            lr = config.state_space_lr if parameter in dynamics else config.lr * pace
            lr *= config.pretrained_scale if parameter in pretrained else 1.0
            decay = built_in.weight_decay * (parameter in matrices) if built_in else 0
            groups[lr, decay, parameter in hidden].append(parameter)
    if not groups:
        raise UsageError("The model has no parameter to train.")
    if built_in:
        fused &= all(p.is_floating_point() for own in groups.values() for p in own)  # it has no complex form
        by_rule = [
            {"params": own, "lr": lr, "weight_decay": decay} | ({"orthogonal": True} if is_hidden else {})
            for (lr, decay, is_hidden), own in groups.items()
        ]
        kind: Any = Muon if is_muon else torch.optim.AdamW
        return kind(by_rule, betas=built_in.betas, fused=fused)
    factory = instantiate(config.options | {"_partial_": True}, "optim", lr=config.lr)
    if isinstance(factory, Optimizer):
        if not {p for group in factory.param_groups for p in group["params"]} <= set(model.parameters()):
            raise UsageError(
                "optim is an optimiser of other parameters than the model's. Give its class instead."
            )
        return factory
    by_rate = [{"params": own} | ({} if lr == config.lr else {"lr": lr}) for (lr, *_), own in groups.items()]
    return factory(by_rate if [*groups] != [(config.lr, 0, False)] else by_rate[0]["params"])


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights of dense, convolutional and recurrent layers, but for those at the model's two ends."""
    layers = nn.Linear | nn.modules.conv._ConvNd | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention
    named = {
        f"{name}.": [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
        for name, module in model.named_modules()
        if isinstance(module, layers)
    }
    ends = [name for name in named if ".embed." in name or ".head." in name] or [*named][:1] + [*named][-1:]
    return {
        weight
        for name in named.keys() - ends
        for weight in named[name]
        if weight.is_floating_point() and min(len(weight), weight.shape[1:].numel()) >= NARROWEST
    }


def build_scheduler(
    optimizer: Optimizer, config: ComponentConfig, warmup: float, total_steps: float, clock: Clock | None
) -> dict[str, Any]:
    """As Lightning's `configure_optimizers` returns it."""
    if TARGET not in (options := config.values()):
        require_keys("scheduler", config.options, ["fit_time"])
        if not isinstance(fits := options["fit_time"], bool):
            raise UsageError(f"scheduler.fit_time is true or false, not {fits!r}.")
        schedule = WarmupSchedule(optimizer, config.spec, warmup, total_steps, clock if fits else None)
        return {"scheduler": schedule, "interval": "step"}
    interval, monitor = options.pop("interval", "step"), options.pop("monitor", None)
    if interval not in ("step", "epoch"):
        raise UsageError(f"scheduler.interval is step or epoch, not {interval!r}.")
    takes = parameters_of(locate(options[TARGET])) if callable(locate(options[TARGET])) else {}
    lengths = (
        dict.fromkeys({"T_max", "total_steps"} & takes.keys(), total_steps)
        if interval == "step" and "epochs" not in options
        else {}
    )
    factory = instantiate(options | {"_partial_": True}, "scheduler", **lengths)
    try:
        scheduler = factory(optimizer) if callable(factory) else factory
    except TypeError as error:
        raise UsageError(f"scheduler cannot be built: {error}.") from error
    if isinstance(scheduler, ReduceLROnPlateau):
        # The module steps it after each validation. Lightning does so by a count, which a resume repeats.
        return {
            "scheduler": scheduler,
            "interval": "step",
            "frequency": NEVER,
            "strict": False,  # a resume at the start of an epoch counts 0, before anything is logged
            "monitor": monitor or "val/loss",
        }
    require_keys("scheduler", ["monitor"] if monitor else [], ())
    return {"scheduler": scheduler, "interval": interval}


def total_steps(trainer: Trainer) -> float:
    if trainer.max_epochs in (None, -1):  # Lightning's estimate would start the loaders
        return trainer.max_steps if trainer.max_steps >= 0 else math.inf
    estimate = trainer.estimated_stepping_batches
    return estimate if estimate >= 0 else math.inf  # a loader with no length


def clock_of(trainer: Any) -> Clock | None:
    """That of `max_time`, as the first process reads it, so that all use one rate."""
    for timer in trainer.callbacks:
        if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
            limit = remaining + timer.time_elapsed()
            return lambda timer=timer, limit=limit: trainer.strategy.broadcast(timer.time_elapsed() / limit)  # type: ignore[misc]
    return None


class WarmupSchedule(LambdaLR):
    """A linear rise and then a decay, by the step, or by the `clock` if time would run out first.

    An endless run with no clock keeps its peak rate.
    """

    def __init__(
        self, optimizer: Optimizer, decay: str, warmup: float, total_steps: float, clock: Clock | None = None
    ) -> None:
        counted = math.isfinite(total_steps)
        rise, slack = (round(warmup * total_steps), CLOCK_SLACK) if counted else (0, 0)

        def share(step: int) -> float:
            spent = (clock() - slack) / (1 - slack) if clock else -math.inf
            if spent > step / max(total_steps, 1) or (clock and not counted):
                done = min((spent - warmup) / (1 - warmup + 1e-9), 1)
                return spent / warmup if done < 0 else DECAYS[decay](done)
            if step < rise:
                return (step + 1) / rise
            return DECAYS[decay](min((step - rise) / max(total_steps - rise, 1), 1))

        super().__init__(optimizer, share)

    def get_lr(self) -> list[Any]:
        share = self.lr_lambdas[0](self.last_epoch)  # once, so that all groups get one reading of the clock
        added = self.optimizer.param_groups[len(self.base_lrs) :]  # as by a fine-tuning callback
        self.base_lrs += [group.setdefault("initial_lr", group["lr"]) for group in added]
        return [peak * share for peak in self.base_lrs]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A checkpoint has the rates of its own schedule, which is shorter if the run is extended."""
        super().load_state_dict(state_dict)
        self.move_to(self.last_epoch)

    def move_to(self, step: int) -> None:
        self.last_epoch = step
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate
