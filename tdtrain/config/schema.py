"""The typed config.

A new run's defaults are in `conf/`. A default here is what runs did before its key existed, which is how a
stored config is migrated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    Tag,
    ValidationError,
)

from tdtrain.config import presets
from tdtrain.config.keys import TARGET, is_whole_model, plain, simplified
from tdtrain.errors import UsageError, suggestion

Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Precision = Literal["auto", "32", "32-true", "64", "64-true", "bf16", "bf16-mixed", "16", "16-mixed"]
EPOCH_KEYS = (
    "max_epochs",
    "min_epochs",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "overfit_batches",
    "fast_dev_run",
)


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    def values(self) -> dict[str, Any]:
        """As nested dicts, with any object from Python left as it is."""
        return {name: each.values() if isinstance(each, _Closed) else simplified(each) for name, each in self}


class _Open(_Closed):
    """Keys that are not declared are handed on."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ComponentConfig(_Open):
    """A part and its arguments. It is chosen by `name`, or by a `_target_` that may be an object."""

    @property
    def spec(self) -> Any:
        extra = self.model_extra or {}
        return extra.get(TARGET, extra.get("name"))

    @property
    def options(self) -> dict[str, Any]:
        extra = self.model_extra or {}
        return {key: each for key, each in extra.items() if key != (TARGET if TARGET in extra else "name")}


class ModelConfig(_Open):
    """A `LatticeModel`. A rival, or a user's whole model, is a `ComponentConfig`."""

    name: Any
    composition: Any
    d_model: PositiveInt
    n_layers: PositiveInt | None
    n_heads: PositiveInt
    mlp_ratio: Rate
    dropout: Decay
    patch: Literal["auto"] | PositiveInt | list[PositiveInt]
    overlap: NonNegativeInt = 0
    positions: str
    position_scale: Rate = 1.0
    pool: Literal["mean", "cls"]
    causal: bool
    order: list[str] | None
    directions: str | dict[str, str] | None
    mixers: dict[str, Any] | None
    checkpoint: bool | None
    chunk: PositiveInt | None
    pretrained: str | None = None
    freeze: bool = False

    @property
    def spec(self) -> Any:
        return self.name


class OptimConfig(_Open):
    """Its other keys are the optimiser's own."""

    lr: Rate
    warmup: Share
    ema: Decay
    state_space_lr: Rate
    pretrained_scale: Rate


class BuiltInOptimConfig(OptimConfig):
    model_config = ConfigDict(extra="forbid")

    name: Literal["adamw", "muon"] = "adamw"
    weight_decay: Rate
    betas: tuple[Decay, Decay]


class TrainerConfig(_Open):
    max_steps: Annotated[int, Field(ge=-1)]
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
    tf32: bool = False

    @property
    def in_epochs(self) -> bool:
        whole = {"limit_train_batches"} if repr(self.options.get("limit_train_batches")) == "1.0" else set()
        return any(self.options.get(key) not in (None, False, -1) for key in set(EPOCH_KEYS) - whole)

    @property
    def validate_every(self) -> int:
        """`val_check_interval` in steps, for a run without epochs. A fraction is a share of the run."""
        interval = self.val_check_interval
        return interval if isinstance(interval, int) else max(round(interval * self.max_steps), 1)


class CsvConfig(_Closed):
    kind: Literal["csv"]


class TensorBoardConfig(_Open):
    kind: Literal["tensorboard"]


class WandbConfig(_Closed):
    kind: Literal["wandb"]
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] = Field(default_factory=list)
    offline: bool = False
    log_model: bool = False


class CheckpointConfig(_Closed):
    every_n_steps: PositiveInt


class EarlyStoppingConfig(_Closed):
    patience: PositiveInt | None


def _own_or(kind: str | None = None) -> Discriminator:
    """Chooses the member tagged `own` for a `_target_`, and otherwise by the key `kind`."""

    def tag(value: Any) -> Any:
        if not isinstance(value, dict):
            return None
        return "own" if is_whole_model(value) else value.get(kind) if kind else "built in"

    return Discriminator(tag)


Own = Annotated[ComponentConfig, Tag("own")]


class Config(_Closed):
    model: Annotated[Annotated[ModelConfig, Tag("built in")] | Own, _own_or()]
    mixer: ComponentConfig
    task: ComponentConfig
    optim: Annotated[
        Annotated[BuiltInOptimConfig, Tag("built in")] | Annotated[OptimConfig, Tag("own")], _own_or()
    ]
    scheduler: ComponentConfig = ComponentConfig.model_validate({"name": "cosine"})
    loss: ComponentConfig | None = None
    metrics: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    callbacks: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    trainer: TrainerConfig
    logger: Annotated[
        Annotated[CsvConfig, Tag("csv")]
        | Annotated[WandbConfig, Tag("wandb")]
        | Annotated[TensorBoardConfig, Tag("tensorboard")]
        | Own,
        _own_or("kind"),
    ]
    checkpoint: CheckpointConfig
    early_stopping: EarlyStoppingConfig
    seed: int
    batch_size: PositiveInt
    num_workers: NonNegativeInt
    standardize: bool | None = None
    compile: bool
    check_memory: bool
    init_from: str | None
    trust_code: bool
    out: str | None
    experiment: str | None = None

    _task: Any = None
    """The task as an object, if Python gave it."""
    _given: frozenset[str] = frozenset()
    """The dotted keys that the user set."""
    _open: frozenset[str] = frozenset()
    """The dotted keys that only a preset has set, so that `Task.defaults` may still."""

    @classmethod
    def check(cls, values: dict[str, Any]) -> "Config":
        with naming_keys(values, known=cls.model_fields):
            return cls.model_validate(values)

    @classmethod
    def migrate(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """A stored config, of any release, with today's keys."""
        if stored["logger"].get("kind") == "csv":  # format 1 kept W&B's keys there too
            stored = stored | {"logger": {"kind": "csv"}}
        task = stored["task"]
        lacking = {key: each for key, each in presets.former(task.get("name")).items() if key not in task}
        return cls.check(stored | {"task": task | lacking}).plain()

    def plain(self) -> dict[str, Any]:
        """As `config.yaml` has it."""
        return plain(self.values())

    def changed(self, **sections: Any) -> "Config":
        """A copy, in which each dict updates its section and any other value replaces it."""
        updates = {
            name: getattr(self, name).model_copy(update=each) if isinstance(each, dict) else each
            for name, each in sections.items()
        }
        return self.model_copy(update=updates)


@contextmanager
def naming_keys(given: dict[str, Any], prefix: str = "", known: Any = ()) -> Iterator[None]:
    """Turn pydantic's complaints about `given` into a line for each key."""
    try:
        yield
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            keys: list[str] = []
            value: Any = given
            for key in map(str, problem["loc"]):  # the rest of `loc` names list items and union members
                if isinstance(value, dict) and (
                    key in value or ("missing" in problem["type"] and key == problem["loc"][-1])
                ):
                    keys.append(key)
                    value = value.get(key)
            name = prefix + ".".join(keys)
            if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                beside = known if len(keys) == 1 else given[keys[0]].keys() - keys[1:]
                raise UsageError(f"There is no key {name}.{suggestion(keys[-1], beside)}") from None
            problems.setdefault(f"{name}={plain(value)}", []).append(problem["msg"].removeprefix("Input "))
        lines = (f"{key}: {', or '.join(dict.fromkeys(messages))}." for key, messages in problems.items())
        raise UsageError("\n".join(lines)) from None
