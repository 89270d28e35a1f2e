"""What `trainer.lattice_parallel` cannot split, as far as the keys tell before any data is read."""

import inspect
from typing import Any

from tdtrain.config.keys import TARGET, plain
from tdtrain.config.schema import Config, ModelConfig
from tdtrain.config.targets import is_target, locate
from tdtrain.errors import UsageError


def require_splittable(config: Config) -> None:
    """`check_splittable` has the last word, once the model is built."""
    if (parts := config.trainer.lattice_parallel) > 1 and (reason := obstacle(config, parts)):
        raise UsageError(f"trainer.lattice_parallel={parts} cannot split {reason}")


def obstacle(config: Config, parts: int) -> str | None:
    """What stands in the way of a split into so many parts, and what to do about it."""
    model = config.model
    if not config.uses("task"):
        return "the batches of your own loaders. Give the data as a task, or use trainer.strategy=fsdp."
    if config.pretrain:
        return "pretrain's decoder. Leave the key out, or use trainer.strategy=fsdp."
    if not config.uses("model"):
        return None
    if not isinstance(model, ModelConfig):
        if TARGET in model.values() and _may_run_as(model.spec, "tdtrain.LatticeModel"):
            return None
        return f"the model {plain(model.spec)}. Use model=axial, or leave the key out."
    if model.regrid:
        return "a model with model.regrid, which interpolates whole samples."
    if model.composition != "flatten":
        return None
    mixer = config.mixer.spec
    if mixer != "attention" and not _may_run_as(mixer, "tdtrain.mixers.Attention"):
        return f"flatten with the mixer {plain(mixer)}, which needs all cells in one row. Use model=axial."
    if model.n_heads < parts and mixer == "attention" and "n_heads" not in config.mixer.options:
        return f"the {model.n_heads} heads of flatten's attention. Raise model.n_heads, or use model=axial."
    return None


def _may_run_as(spec: Any, base: str) -> bool:
    """Whether it has that class's forward pass. A factory may return one, so it passes."""
    if not is_target(spec):
        return False
    from torch import nn

    found = locate(spec, nn.Module)
    kind = type(found) if isinstance(found, nn.Module) else found
    return not inspect.isclass(kind) or getattr(kind, "forward", None) is locate(base).forward
