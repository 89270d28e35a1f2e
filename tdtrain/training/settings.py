"""The checked form of a resolved config. Defaults live in `conf/`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from tdtrain.errors import UsageError

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Precision = Literal["auto", "32", "32-true", "64", "64-true", "bf16", "bf16-mixed", "16", "16-mixed"]


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Open(_Closed):
    """Keys that are not declared are handed on."""

    model_config = ConfigDict(extra="allow")

    @property
    def others(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Part(_Open):
    """A task or a mixer: a built-in's name or `file.py:Class`, and its arguments."""

    name: str


class ModelSettings(_Open):
    name: str
    composition: str
    d_model: PositiveInt
    n_layers: PositiveInt | None
    n_heads: PositiveInt
    mlp_ratio: Rate
    dropout: Annotated[float, Field(ge=0, lt=1)]
    patch: Literal["auto"] | PositiveInt | list[PositiveInt]
    positions: str
    pool: Literal["mean", "cls"]
    causal: bool
    order: list[str] | None
    directions: str | dict[str, str] | None
    mixers: dict[str, str] | None
    checkpoint: bool
    chunk: PositiveInt | None
    pretrained: str | None = None
    freeze: bool = False


class OptimSettings(_Closed):
    lr: Rate
    weight_decay: Rate
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]]
    warmup: Share
    ema: Annotated[float, Field(ge=0, lt=1)]
    state_space_lr: Rate
    pretrained_scale: Rate


class TrainerSettings(_Open):
    max_steps: NonNegativeInt
    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: Literal["auto", -1] | PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)]
    num_nodes: PositiveInt
    strategy: Literal["auto", "ddp", "ddp_spawn", "ddp_find_unused_parameters_true"]
    precision: Annotated[Precision, BeforeValidator(str)]
    accumulate_grad_batches: PositiveInt
    gradient_clip_val: Rate | None
    val_check_interval: PositiveInt | Annotated[float, Field(gt=0, le=1)]
    log_every_n_steps: PositiveInt
    enable_progress_bar: bool

    @property
    def validate_every(self) -> int:
        """`val_check_interval` in steps; a fraction is a share of the run."""
        interval = self.val_check_interval
        return interval if isinstance(interval, int) else max(round(interval * self.max_steps), 1)


class LoggerSettings(_Closed):
    kind: Literal["csv", "wandb"]
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] = Field(default_factory=list)
    offline: bool = False
    log_model: bool = False


class CheckpointSettings(_Closed):
    every_n_steps: PositiveInt


class EarlyStoppingSettings(_Closed):
    patience: PositiveInt | None


class Settings(_Closed):
    model: ModelSettings
    mixer: Part
    task: Part
    optim: OptimSettings
    trainer: TrainerSettings
    logger: LoggerSettings
    checkpoint: CheckpointSettings
    early_stopping: EarlyStoppingSettings
    seed: int
    batch_size: PositiveInt
    num_workers: NonNegativeInt
    compile: bool
    check_memory: bool
    init_from: str | None
    trust_code: bool
    out: str | None

    @classmethod
    def check(cls, config: dict[str, Any]) -> "Settings":
        with naming_keys(config):
            return cls.model_validate(config)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


@contextmanager
def naming_keys(given: dict[str, Any], prefix: str = "") -> Iterator[None]:
    """Turn pydantic's complaints about `given` into a line for each key."""
    try:
        yield
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            keys: list[str] = []
            value: Any = given
            for key in map(str, problem["loc"]):  # the rest of `loc` names list items and union members
                if not isinstance(value, dict) or (key not in value and "missing" not in problem["type"]):
                    break
                keys.append(key)
                value = value.get(key)
            unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
            message = "there is no such key" if unknown else problem["msg"].removeprefix("Input ")
            problems.setdefault(f"{prefix}{'.'.join(keys)}={value}", []).append(message)
        lines = (f"{key}: {', or '.join(dict.fromkeys(messages))}." for key, messages in problems.items())
        raise UsageError("\n".join(lines)) from None
