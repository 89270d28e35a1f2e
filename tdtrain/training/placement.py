"""From `trainer.strategy` and `trainer.precision` to what Lightning takes."""

from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO, HalfPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, Strategy, StrategyRegistry
from torch import nn

from tdtrain.config.devices import device_names
from tdtrain.config.schema import Config, TrainerConfig
from tdtrain.config.targets import instantiate
from tdtrain.data.scaled_model import ScalingTable
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError, require_choice
from tdtrain.parallel.process_group import cluster_environment
from tdtrain.training.callbacks import AtomicCheckpointIO
from tdtrain.training.strategies import LatticeStrategy, ShardedStrategy


def build_strategy(keys: TrainerConfig) -> Strategy | None:
    """None leaves one process to Lightning. An object is used as it is."""
    spec, world = keys.strategy, DistInfo.detect().world
    strategy = _by_name(spec, world) if isinstance(spec, str) else instantiate(spec, "trainer.strategy")
    if strategy is None:
        return None
    if not isinstance(strategy, Strategy):
        raise UsageError(f"trainer.strategy must be a name or a Lightning Strategy, not {strategy!r}.")
    if isinstance(strategy, LatticeStrategy):
        strategy.lattice_parallel = keys.lattice_parallel
    elif keys.lattice_parallel > 1:
        raise UsageError(
            f"{type(strategy).__name__} knows nothing of trainer.lattice_parallel. Use ddp, fsdp, or "
            "tdtrain.LatticeStrategy, which takes the arguments of DDPStrategy."
        )
    if not isinstance(strategy, ParallelStrategy):
        if world > 1:
            raise UsageError(f"{type(strategy).__name__} is for one process, and the run has {world}.")
        return strategy
    strategy.parallel_devices = [torch.device(name) for name in device_names(keys)]
    strategy.cluster_environment = cluster_environment()
    if isinstance(strategy, DDPStrategy):
        strategy._start_method = "popen"  # the processes are there already, so none is spawned or forked
    return strategy


def _by_name(name: str, world: int) -> Strategy | None:
    require_choice("trainer.strategy", name, ["auto", *StrategyRegistry.available_strategies()])
    entry = StrategyRegistry["ddp" if name == "auto" else name]
    kind = ShardedStrategy if name == "fsdp" else entry["strategy"]
    if world == 1 and (kind in (DDPStrategy, ShardedStrategy) or name == "single_device"):
        return None
    try:
        return (LatticeStrategy if kind is DDPStrategy else kind)(**entry["init_params"])
    except Exception as error:  # most need a package or a device of their own
        raise UsageError(f"Lightning cannot build trainer.strategy={name}: {error}") from None


def placement(config: Config, plugins: list[Any]) -> dict[str, Any]:
    """The Trainer's arguments for its processes, devices and precision."""
    keys, ranks = config.trainer, DistInfo.detect()
    strategy = build_strategy(keys)
    options: dict[str, Any] = {"accelerator": keys.accelerator, "devices": keys.devices}
    own = [*plugins, *(vars(strategy).values() if strategy else ())]
    if not any(isinstance(part, CheckpointIO) for part in own):
        plugins.append(AtomicCheckpointIO(config.trust_code))
    if precision := next((part.precision for part in own if isinstance(part, Precision)), None):
        if precision != keys.precision:
            raise UsageError(f"Your precision plugin is for {precision}. Set trainer.precision={precision}.")
    elif keys.precision in ("bf16-true", "16-true") and config.uses("model") and config.uses("task"):
        plugins.append(HalfWeights(keys.precision))
    else:
        options["precision"] = keys.precision
    if not isinstance(strategy, ParallelStrategy):
        plugins.append(cluster_environment())
    else:
        options |= {"devices": 1 if keys.accelerator == "cuda" else ranks.per_node, "num_nodes": ranks.nodes}
    if strategy:
        options |= {"strategy": strategy} | ({"accelerator": "auto"} if strategy.accelerator else {})
    return options | {"plugins": plugins}


class HalfWeights(HalfPrecision):
    """Lightning's would round the targets and the task's scaling too, and so falsify the scores."""

    def convert_module(self, module: nn.Module) -> nn.Module:
        tables = {part: part.single for part in module.modules() if isinstance(part, ScalingTable)}
        module = super().convert_module(module)
        for table, exact in tables.items():
            table.single = exact
        return module

    def convert_input(self, data: Any) -> Any:
        return data

    def forward_context(self) -> Any:
        return Precision.forward_context(self)
