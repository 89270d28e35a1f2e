"""What a user should hear about their model before it trains, and about its curve afterwards."""

import statistics
import textwrap

import torch
from torch import nn

from tdtrain.compose import AxialKernel
from tdtrain.config import presets
from tdtrain.config.architecture import Architecture
from tdtrain.config.keys import flatten, is_auto, plain, simplified
from tdtrain.config.overrides import as_argument
from tdtrain.config.schema import Config, ModelConfig
from tdtrain.data.calling import evaluating, stand_in_inputs
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.task import Task
from tdtrain.errors import UsageError
from tdtrain.mixers.base import Mixer
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.terminal import say, warn

LINE_WIDTH = 100
FAR_FROM_STANDARD = 30  # times
GAIN, LOSS = 0.15, 0.05  # changes of the validation error that are worth a remark
SOLVED = 0.002  # of the untrained model's error


def advise(config: Config, architecture: Architecture, scaled: ScaledModel) -> None:
    model, lattice, description = scaled.model, scaled.lattice, scaled.description
    size = f"{sum(weight.numel() for weight in model.parameters()):,} parameters"
    _refuse_idle_keys(config, model)
    if not isinstance(config.model, ModelConfig) or not isinstance(model, LatticeModel):
        mixer = "" if architecture.mixer is None else f" with {plain(architecture.mixer)}"
        say(f"{plain(config.model.spec)}{mixer}: {size}")
        scalings = filter(None, (description.input_scaling, description.output_scaling))
        pairs = (pair for scaling in scalings for pair in zip(*scaling, strict=True))
        is_far = any(max(abs(mean), std, 1 / std) > FAR_FROM_STANDARD for mean, std in pairs)
        if is_far and config.standardize == "auto" and not scaled.standardize:
            warn("Note: your model gets data far from mean 0 and spread 1. standardize=true scales it.")
        return
    used = architecture.mixers if isinstance(architecture.mixers, list) else architecture.all_mixers
    mixers = sorted({str(plain(mixer)) for mixer in used})
    is_mixed = bool(model.stack.mixed_axes)  # a kernel has a mixer only for time
    say(f"{plain(config.model.name)}{' with ' + ' and '.join(mixers) if is_mixed else ''}: {size}")
    if config.model.positions == "none" and ("attention" in mixers or isinstance(model.stack, AxialKernel)):
        warn(
            "Note: attention is blind to order, and model.positions=none adds no position. The model "
            "cannot tell where a cell lies, so a task that needs that, as cumsum does, has a low ceiling."
        )
    if architecture.targets and lattice.time and config.model.causal:
        _require_causal(model)


def say_choices(config: Config, task: Task | None, architecture: Architecture | None) -> None:
    """Each key that `--cfg` shows as `auto`, with what the data or the machine made of it."""
    values = flatten(config.plain()) | flatten({"task": simplified(task.choices()) if task else {}})
    if architecture and "checkpoint" in architecture.options:
        values["model.checkpoint"] = bool(architecture.options["checkpoint"])
    chosen = [
        f"{key}={as_argument(plain(value))}"
        for key, value in values.items()
        if key in config._automatic and not is_auto(value) and config.uses(key.partition(".")[0])
    ]
    if chosen:
        lines = textwrap.wrap(" ".join(chosen), LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
        say("\n  ".join(["Chosen for this data and machine:", *lines]))


def trend(rows: list[dict[str, float]], metric: str, higher_is_better: bool) -> str | None:
    """`improving`, `overfitted` or None, from the rows of `metrics.csv`. A score that rises is at most 1."""
    key = f"val/{metric}"
    errors = {row["step"]: 1 - row[key] if higher_is_better else row[key] for row in rows if key in row}
    if len(errors) < 4 or min(errors.values()) < 0:
        return None
    end, best = max(errors), min(errors, key=errors.__getitem__)
    if errors[best] <= SOLVED * errors[min(errors)]:
        return None
    if best == end:
        halfway = min(error for step, error in errors.items() if step <= 0.6 * end)
        return "improving" if errors[end] < (1 - GAIN) * halfway else None
    losses = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    then, now = ([loss for step, loss in losses if 0.8 * at < step <= at] for at in (best, end))
    fits_better = then and now and statistics.fmean(now) < statistics.fmean(then)
    stays_worse = (
        min(error for step, error in errors.items() if step >= 0.8 * end) > (1 + LOSS) * errors[best]
    )
    return "overfitted" if fits_better and stays_worse else None


def _refuse_idle_keys(config: Config, model: nn.Module) -> None:
    """The preset's own value asks for nothing, so a whole stored config may be given."""
    idle = {"trainer.limit_predict_batches": "training predicts nothing"}
    if not any(isinstance(part, Mixer) and [*part.state_space_parameters()] for part in model.modules()):
        idle["optim.state_space_lr"] = "there is no S4D or Mamba mixer"
    if not getattr(config.model, "pretrained", None):
        idle["optim.pretrained_scale"] = "model.pretrained is not set"
    values, usual = flatten(config.plain()), flatten(presets.preset("optim", "adamw"))
    for key in idle.keys() & config._given:
        if values[key] != usual.get(key):
            raise UsageError(f"{key} has no effect, because {idle[key]}. Leave it out.")


def _require_causal(model: LatticeModel) -> None:
    """A plain module cannot be told to be causal, so see whether it is."""
    stack = model.stack
    x = torch.randn(1, 3, *stack.lattice.shape, stack.d_model, dtype=model.head.weight.dtype)
    later = torch.cat([x[:, :2], -x[:, 2:]], 1)
    inputs = stand_in_inputs(model, 1)
    with torch.no_grad(), evaluating(stack):
        leaks = not torch.allclose(stack(x, **inputs)[:, :2], stack(later, **inputs)[:, :2], atol=1e-4)
    if leaks:
        raise UsageError(
            "With your own part, earlier steps see later ones, which leaks the future. Make it causal, "
            "give time a built-in mixer with model.mixers.time=attention, or set model.causal=false."
        )
