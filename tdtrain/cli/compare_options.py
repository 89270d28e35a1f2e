"""The keys of `compare` that `train` does not have, and those of `train` that it cannot take."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, field_validator

from tdtrain.cli.candidates import key_of, take_keys
from tdtrain.cli.overrides import own_keys
from tdtrain.errors import UsageError, suggestion
from tdtrain.training.cluster import Cluster
from tdtrain.training.settings import Settings, naming_keys

USUAL = ("flatten/attention", "axial/attention", "kernel/attention", "axial/lstm", "axial/conv")
LR_STEP = 3


class Options(BaseModel):
    seeds: Annotated[int, Field(gt=0, strict=True)] = 3
    lrs: Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=1)] | None = (
        None
    )
    match: Literal["parameters", "flops", "time", "none"] = "parameters"
    jobs: PositiveInt | None = None
    launcher: Literal["local", "slurm"] = "local"
    slurm: dict[str, Any] = Field(default_factory=dict)

    @field_validator("lrs", mode="before")
    @classmethod
    def _one_is_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, int | float) else given

    def rates(self, usual: float) -> list[float]:
        around = [float(f"{usual / LR_STEP:.2g}"), usual, float(f"{usual * LR_STEP:.2g}")]
        return sorted(set(self.lrs or around))


def take_options(arguments: list[str]) -> tuple[Options, list[str]]:
    """The options, and the other arguments."""
    if flags := {"-m", "--multirun", "--cfg"} & set(arguments):
        raise UsageError(f"compare does not take {flags.pop()}. Name the models with candidates=[...].")
    names = [name for name in Options.model_fields if name != "slurm"]
    own, rest = take_keys(arguments, [*names, "slurm."])
    for key in map(key_of, rest):  # train would not know what these were meant to be
        unknown = "." not in key and key not in [*Settings.model_fields, "candidates"]
        if unknown and (hint := suggestion(key, [*names, "candidates"])):
            raise UsageError(f"There is no key {key}.{hint}")
    given = own_keys(own, [], dict.fromkeys(names), prefix="slurm.")
    values = {key: value for key, value in given.items() if key in names and value is not None}
    values["slurm"] = {key.removeprefix("slurm."): value for key, value in given.items() if key not in names}
    with naming_keys(values):
        options = Options.model_validate(values)
    if options.slurm and options.launcher != "slurm":
        raise UsageError(f"slurm.{next(iter(options.slurm))} has no effect without launcher=slurm.")
    return options, rest


def refuse_unsuitable(settings: Settings) -> None:
    if settings.init_from or settings.model.pretrained:
        raise UsageError(
            "compare starts each model from fresh weights. Leave out init_from and model.pretrained."
        )
    if settings.trainer.devices not in (1, "auto", -1) or settings.trainer.num_nodes > 1:
        raise UsageError(
            "compare gives each run one device. Leave out trainer.devices and trainer.num_nodes: jobs=N sets "
            "how many run side by side, and CUDA_VISIBLE_DEVICES on which GPUs."
        )
    if launcher := Cluster.detect().launcher:
        raise UsageError(
            f"compare starts its own jobs, so it cannot run as several processes under {launcher}."
        )
