"""What a user's LightningModule or DataModule does for itself, and so which keys a run has no use for."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from tdtrain.config.keys import TARGET, is_whole_model
from tdtrain.config.schema import Config
from tdtrain.config.targets import instantiate, locate, parameters_of
from tdtrain.errors import UsageError

USUAL_MONITOR = "val/loss"
RISING = re.compile(
    r"(?<![a-z])(acc|accuracy|auc|auroc|ap|map|f1|f1score|r2|dice|iou|miou|jaccard|precision|recall|mcc|kappa"
    r"|corr|psnr|ssim|score|reward|likelihood|elbo)(?![a-z])(?!.*(loss|err))"
)
"""The names of scores that are better when higher."""


class OwnModule:
    """From the `module` section, without building anything. With none, it is the plain `LatticeModule`."""

    def __init__(self, section: Mapping[str, Any] | None) -> None:
        self.section = section if section and TARGET in section else {}
        if self.section:
            from lightning import LightningModule

            self.found = locate(self.section[TARGET], LightningModule)
            self.is_built = isinstance(self.found, LightningModule)
        else:
            self.found, self.is_built = None, False
        self.kind = type(self.found) if self.is_built else self.found
        self.is_lattice_module = not self.section or hasattr(self.kind, "for_task")

    @classmethod
    def of(cls, config: Config) -> "OwnModule":
        return cls(config.module.values() if config.module else None)

    @property
    def takes_model(self) -> bool:
        if not self.section:
            return True
        if self.is_built or "model" in self.section or not callable(self.found):
            return False
        parameters = parameters_of(self.found)
        only_positional = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())
        return "model" in parameters or (self.is_lattice_module and (self._hands_on or only_positional))

    def build(self, model: Any) -> Any:
        from lightning import LightningModule

        section = {**self.section, TARGET: self.found}
        if model is not None:
            section |= (
                {"model": model}
                if "model" in parameters_of(self.found) or self._hands_on
                else {"_args_": [model]}
            )
        module = instantiate(section, "module")
        if not isinstance(module, LightningModule):
            raise UsageError(f"module must be a LightningModule, not {module!r}. Give a network as model=.")
        return module

    @property
    def _hands_on(self) -> bool:
        return any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters_of(self.found).values()
        )

    def replaces(self, method: str) -> bool:
        """Whether it has a method of its own, which does not go on to tdtrain's or Lightning's."""
        if self.section and not inspect.isclass(self.kind):  # a function may return any module
            return True
        for base in self.kind.mro() if self.section else ():
            if base.__module__.startswith(("tdtrain.", "lightning.", "torch.")):
                return False
            code = getattr(inspect.unwrap(vars(base).get(method, len)), "__code__", None)
            if code and not (self.is_lattice_module and method in code.co_names):
                return True
        return False


def brings_data(stated: Mapping[str, Any]) -> bool:
    """Whether a DataModule, or the module's own loaders, take the place of a task."""
    if stated.get("datamodule") or stated.get("task") or stated.get("experiment"):
        return bool(stated.get("datamodule"))
    module = OwnModule(stated.get("module"))
    return inspect.isclass(module.kind) and module.replaces("train_dataloader")


def needs_sizes(config: Config) -> bool:
    """Whether the model is built to fit the data."""
    if TARGET not in (section := config.model.values()):
        return True
    from torch import nn

    found = locate(section[TARGET], nn.Module)
    sizes = {"lattice", "d_input", "d_output"} - section.keys()
    return not isinstance(found, nn.Module) and bool(sizes & parameters_of(found).keys())


def takes_mixer(model: Mapping[str, Any], is_chosen: bool) -> bool:
    """Whether a user's whole model is given one. A default of its own stands unless a mixer `is_chosen`."""
    if TARGET not in model or "mixer" in model:
        return False
    from torch import nn

    found = locate(model[TARGET], nn.Module)
    argument = None if isinstance(found, nn.Module) else parameters_of(found).get("mixer")
    return argument is not None and (is_chosen or argument.default is argument.empty)


def bare_model(target: Any, options: Mapping[str, Any]) -> Any:
    from torch import nn

    return instantiate({**options, TARGET: locate(target, nn.Module)}, "model")


def unused_keys(stated: Mapping[str, Any]) -> dict[str, str]:
    """By top-level key, why this run has no use for it."""
    module, reasons = OwnModule(stated.get("module")), dict[str, str]()
    model = stated.get("model") or {}
    if is_whole_model(model) and not takes_mixer(model, is_chosen=bool(stated.get("mixer"))):
        why = "your model is not built with a `mixer` argument"
        reasons["mixer"] = why if TARGET in model else f"{model['name']} has no mixer"
    if not module.takes_model:
        why = "the module is built already" if module.is_built else "the module is not given a `model`"
        reasons |= dict.fromkeys(("model", "mixer", "standardize", "pretrain"), why)
    if module.replaces("configure_optimizers") or not module.is_lattice_module:
        reasons |= dict.fromkeys(("optim", "scheduler"), "the module configures its own optimisers")
    if not module.is_lattice_module:
        reasons["loss"] = "the module computes its own loss"
    if module.replaces("validation_step") or (brings_data(stated) and not module.is_lattice_module):
        reasons["metrics"] = "the module scores itself"
    if brings_data(stated):
        own = ("task", "pretrain", "unseen_by", "experiment", "standardize", "batch_size", "num_workers")
        reasons |= dict.fromkeys(own, "your own loaders make the batches")
    return reasons


def implied_keys(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the module, by dotted key."""
    module, keys = OwnModule(stated.get("module")), dict[str, Any]()
    if not module.is_lattice_module:
        keys["trainer.gradient_clip_val"] = None
    if brings_data(stated) or module.replaces("configure_optimizers"):  # its schedulers may count on that
        keys["trainer.val_check_interval"] = 1.0
    if module.replaces("validation_step") or (brings_data(stated) and module.is_lattice_module):
        keys["monitor"] = USUAL_MONITOR
    if monitor := stated.get("monitor") or keys.get("monitor"):
        keys["monitor_mode"] = (
            "max" if RISING.search(str(monitor).lower()) and "loss" not in monitor else "min"
        )
        keys["keep_weights"] = "best"
    return keys
