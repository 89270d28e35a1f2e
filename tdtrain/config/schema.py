"""The typed config. Its defaults are in `conf/`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictBool,
    Tag,
    ValidationError,
)

from tdtrain.config import presets
from tdtrain.config.keys import AUTO, TARGET, is_whole_model, merge, plain, simplified, unflatten
from tdtrain.errors import UsageError, suggestion

Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Precision = Literal[
    "auto",
    "32-true",
    "64-true",
    "bf16-mixed",
    "16-mixed",
    "bf16-true",
    "16-true",
    "transformer-engine",
    "transformer-engine-float16",
]
PRECISIONS = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}
NullIsAuto = BeforeValidator(lambda value: AUTO if value is None else value)
HARDWARE = ("accelerator", "devices", "num_nodes", "strategy", "lattice_parallel")
OPTIONAL = ("model", "mixer", "task", "optim", "scheduler", "batch_size", "num_workers")
"""Null in a run whose own module or DataModule has no use for them."""
EPOCH_KEYS = (
    "max_epochs",
    "min_epochs",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "overfit_batches",
    "fast_dev_run",
)


def _spelled(spellings: dict[str, Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: spellings.get(str(value), value))


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    def values(self) -> dict[str, Any]:
        """As nested dicts, with any object from Python left as it is."""
        return {
            name: field.values() if isinstance(field, _Closed) else simplified(field) for name, field in self
        }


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
        return {key: value for key, value in extra.items() if key != (TARGET if TARGET in extra else "name")}


class ModelConfig(_Open):
    """A `LatticeModel`. A rival, or a user's whole model, is a `ComponentConfig`.

    Args:
        composition: `flatten`, `axial`, `kernel`, `window`, or your own. `model=vit` takes any of them.
        d_model: the width of a token.
        n_layers: `auto` is twice the number of axes, and at least 4.
        n_heads: of attention, and of kernels. It must divide `d_model`.
        stages: the layers at each scale, each half as fine as the last, as in `[2,2,2]`. A model with an
            output for each cell comes back up through as many.
        mlp_ratio: the width of each layer's MLP over `d_model`. 0 leaves the MLP out.
        mlp: `gelu`, or `swiglu`, which is narrowed to as many weights.
        dropout: of each block's output.
        drop_path: stochastic depth: the chance that a block of the last layer skips a sample.
        norm: before each block: `layer` or `true` for LayerNorm, `rms` for RMSNorm, or `false`.
        patch: cells in a token along each axis. `auto` follows the data, and leaves a ViT at most 256 tokens.
        time_patch: time steps in a token, for tubelets.
        overlap: cells that a token also reads and writes beyond each side of its patch.
        d_cell: above 0, the width of a convolution on the cells before the patches, and of one after them.
        d_condition: above 0, the width of each sample's `condition`, which modulates every block.
        positions: `factorized`, `full`, `sincos`, `rotary`, `relative` or `none`.
        position_scale: the starting size of added positions, beside inputs of size 1.
        other_shape: what another size of lattice means: `larger`, more cells of the same size, or `finer`,
            the same domain in other cells. `auto` follows the task.
        regrid: on a finer grid than the trained one, interpolate the data to that one and back. It says where
            value i of n lies: `centres` (i + ½)/n, `starts` i/n, or `ends` i/(n − 1).
        pool: for one output per sample: the mean of the tokens, or a class token.
        causal: whether time is one-way.
        order: the axes that the layers of an axial model take in turn.
        directions: of an axial model: `both`, `forward`, `backward` or `alternate`, for all axes or by axis.
        mixers: a list by layer, which repeats, as in `[mamba,attention]`; or another mixer for one axis of an
            axial model, as in `model.mixers.time=mamba`.
        checkpoint: recompute activations in the backward pass; `auto` does if they are large.
        chunk: the most rows in one call of a mixer. The result is the same.
        pretrained: for `model=vit`, a Hugging Face checkpoint to fine-tune, by id or folder.
        freeze: train only the head of a pretrained model, or of `init_from`.
    """

    name: Any
    composition: Any
    d_model: PositiveInt
    n_layers: Annotated[PositiveInt | Literal["auto"], NullIsAuto]
    n_heads: PositiveInt
    stages: Annotated[list[PositiveInt], Field(min_length=1)] | None
    mlp_ratio: Rate
    mlp: Literal["gelu", "swiglu"]
    dropout: Decay
    drop_path: Decay
    norm: StrictBool | Literal["layer", "rms"]
    patch: Literal["auto"] | PositiveInt | list[PositiveInt]
    time_patch: PositiveInt
    overlap: NonNegativeInt
    d_cell: NonNegativeInt
    d_condition: NonNegativeInt
    positions: str
    position_scale: Rate
    other_shape: Literal["auto", "larger", "finer"]
    regrid: Literal["centres", "starts", "ends"] | None
    pool: Literal["mean", "cls"]
    causal: bool
    order: list[str] | None
    directions: str | dict[str, str] | None
    mixers: dict[str, Any] | Annotated[list[Any], Field(min_length=1)] | None
    checkpoint: Annotated[bool | Literal["auto"], NullIsAuto]
    chunk: PositiveInt | None
    pretrained: str | None = None
    freeze: bool

    @property
    def spec(self) -> Any:
        return self.name


class OptimConfig(_Open):
    """Its other keys are the optimiser's own.

    Args:
        lr: the peak learning rate.
        warmup: the share of the steps in which the rate rises.
        ema: if above 0, the decay of a running average of the weights, which is then what is validated and
            tested.
        state_space_lr: the rate of the S4D and Mamba dynamics.
        pretrained_scale: pretrained weights learn at this share of `lr`.
    """

    lr: Rate
    warmup: Share
    ema: Decay
    state_space_lr: Rate
    pretrained_scale: Rate


class BuiltInOptimConfig(OptimConfig):
    """AdamW, or Muon with AdamW.

    Args:
        weight_decay: of weight matrices only.
        betas: AdamW's.
    """

    model_config = ConfigDict(extra="forbid")

    name: Literal["adamw", "muon"]
    weight_decay: Rate
    betas: tuple[Decay, Decay]


class MuonConfig(BuiltInOptimConfig):
    """Muon with AdamW.

    Args:
        adamw_scale: what Muon leaves to AdamW learns at this multiple of `lr`.
    """

    adamw_scale: Rate


class TrainerConfig(_Open):
    """Any other argument of Lightning's `Trainer` is a key too, such as `max_epochs` or `max_time`.

    Args:
        max_steps: the length of the run. A larger one extends a finished run.
        accelerator: `auto` takes a GPU if there is one.
        devices: the number of processes on each node, or a list of GPUs.
        num_nodes: for torchrun and SLURM.
        lattice_parallel: so many processes share each sample. It must divide the number of all processes.
        strategy: `fsdp` shards the weights and the optimiser's state. Any other of Lightning's goes by name,
            `_target_` or object, such as `ddp_find_unused_parameters_true`.
        precision: `32-true`, `64-true`, `bf16-mixed`, `16-mixed` or another of Lightning's. `auto` is
            `bf16-mixed` on a GPU that has bf16.
        tf32: let a GPU round the inputs of float32 products to TF32.
        accumulate_grad_batches: k batches make the same step as one of k × `batch_size`.
        gradient_clip_val: the largest norm of a step's gradient.
        val_check_interval: in steps. A fraction is a share of an epoch, or of the run if it has no epochs.
        log_every_n_steps: the steps between the rows of `metrics.csv`.
        enable_progress_bar: in a terminal or a notebook.
    """

    max_steps: Annotated[int, Field(ge=-1)]
    accelerator: Annotated[Literal["auto", "cpu", "cuda"], _spelled({"gpu": "cuda"})]
    devices: Annotated[
        Literal["auto"] | PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)],
        _spelled({"-1": AUTO}),
    ]
    num_nodes: PositiveInt
    lattice_parallel: PositiveInt
    strategy: Any
    precision: Annotated[Precision, _spelled(PRECISIONS)]
    accumulate_grad_batches: PositiveInt
    gradient_clip_val: Rate | None
    val_check_interval: PositiveInt | Annotated[float, Field(gt=0, le=1)]
    log_every_n_steps: PositiveInt
    enable_progress_bar: bool
    tf32: bool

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
    """Weights & Biases.

    Args:
        project, entity, group, job_type, name, tags: where the run goes in W&B.
        config: further entries for the run's config there. A comparison adds `candidate`.
        offline: do not connect.
        log_model: upload what `tdtrain.load` needs, as an artifact.
    """

    kind: Literal["wandb"]
    project: str | None
    entity: str | None
    group: str | None
    job_type: str
    name: str | None
    tags: list[str]
    config: dict[str, Any]
    offline: bool
    log_model: bool


class PretrainConfig(_Closed):
    """Masked pretraining.

    Args:
        ratio: the share of each sample's tokens that is hidden.
        block: so many tokens along each spatial axis are hidden together. A list has a length for each axis,
            with time first.
        d_decoder: the width of the decoder, which runs on all tokens and is dropped afterwards.
        decoder_layers: `auto` is the fewest that join any two tokens.
    """

    name: Literal["masked"]
    ratio: Annotated[float, Field(gt=0, lt=1)]
    block: PositiveInt | list[PositiveInt]
    d_decoder: PositiveInt
    decoder_layers: PositiveInt | Literal["auto"]


class CheckpointConfig(_Closed):
    """The checkpoint that a run resumes from.

    Args:
        every_n_steps: the most steps that a kill can lose.
    """

    every_n_steps: PositiveInt


class EarlyStoppingConfig(_Closed):
    """By the task's main metric.

    Args:
        patience: stop after this many validations without a better score.
    """

    patience: PositiveInt | None


def _own_or(kind: str | None = None) -> Discriminator:
    """Chooses the member tagged `own` for a `_target_`, and otherwise by the key `kind`."""

    def tag(value: Any) -> Any:
        if not isinstance(value, dict):
            return None
        return "own" if is_whole_model(value) or not value else value.get(kind, "built in")

    return Discriminator(tag)


Own = Annotated[ComponentConfig, Tag("own")]


class Config(_Closed):
    """All the keys of a run.

    Args:
        out: the run folder; `auto` is a new one under `outputs/`. A run that is there already goes on.
        seed: of the weights, dropout and the order of the data. `task.seed` is that of the data and its
            splits.
        batch_size: samples in a batch, over all processes.
        num_workers: processes that prepare batches.
        standardize: scale inputs and outputs round the model; `auto` does for built-in models, and not for
            your own.
        compile: train with `torch.compile`.
        check_memory: refuse at once a run whose estimated memory is more than is free.
        init_from: a run whose weights, model keys and task this one starts from.
        unseen_by: further runs whose training data is kept out of the test split. `compare` sets it, so that
            all candidates are tested alike.
        keep_weights: which are tested and saved: the `best` on validation, or the `last`. `auto` takes the
            last to classify whole samples with under 200 in validation, where luck would pick the best.
        monitor: the logged name that picks the best weights. By default the task's metric does, or `val/loss`
            for a module that scores itself.
        monitor_mode: `min` or `max`; by default `max` for names such as accuracy, AUC and F1.
        trust_code: let a stored run name code of its own.
    """

    model: Annotated[Annotated[ModelConfig, Tag("built in")] | Own, _own_or()]
    mixer: ComponentConfig
    task: ComponentConfig
    optim: Annotated[
        Annotated[BuiltInOptimConfig, Tag("adamw")]
        | Annotated[MuonConfig, Tag("muon")]
        | Annotated[OptimConfig, Tag("own")],
        _own_or("name"),
    ]
    scheduler: ComponentConfig
    module: ComponentConfig | None = None
    datamodule: ComponentConfig | None = None
    pretrain: PretrainConfig | None = None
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
    standardize: Annotated[bool | Literal["auto"], NullIsAuto]
    compile: bool
    check_memory: bool
    init_from: str | None
    unseen_by: list[str] | None = None
    keep_weights: Literal["best", "last"]
    monitor: str | None
    monitor_mode: Literal["min", "max"] | None
    trust_code: bool
    out: Annotated[
        str | None, AfterValidator(lambda out: out and str(Path(out).expanduser())), _spelled({AUTO: None})
    ]
    experiment: str | None = None

    _task: Any = None
    """The task as an object, if Python gave it."""
    _given: frozenset[str] = frozenset()
    """The dotted keys that the user set."""
    _automatic: frozenset[str] = frozenset()
    """The dotted keys that the data or the machine has yet to decide. `--cfg` shows them as `auto`."""
    _open: frozenset[str] = frozenset()
    """Further ones, which `defaults` of a user's own task may set."""
    _unused: frozenset[str] = frozenset()
    """Those of `OPTIONAL` that are null. Their fields hold stand-ins, which nothing should read."""

    @classmethod
    def check(cls, values: dict[str, Any]) -> "Config":
        unused = frozenset(key for key in OPTIONAL if values.get(key, AUTO) is None)
        stand_ins = {key: _stand_in(key) for key in unused}
        with naming_keys(values, known=cls.model_fields):
            config = cls.model_validate(values | stand_ins)
        config._unused = unused
        return config

    def uses(self, key: str) -> bool:
        return key not in self._unused

    def without(self, *keys: str) -> "Config":
        """A copy in which these are null, because the module has its own."""
        config = self.changed(**{key: None for key in keys if key not in OPTIONAL})
        config._unused = self._unused | {*keys}.intersection(OPTIONAL)
        return config

    @property
    def has_epochs(self) -> bool:
        """Without, the training batches are one endless epoch."""
        return self.trainer.in_epochs or not self.uses("task") or not self.uses("scheduler")

    def values(self) -> dict[str, Any]:
        return super().values() | dict.fromkeys(self._unused)

    def shown(self) -> dict[str, Any]:
        """As `--cfg` has it, before the data is read."""
        undecided = {*self._automatic, *(() if self.out else ["out"])}
        return merge(self.plain(), unflatten(dict.fromkeys(undecided, AUTO)))

    def plain(self) -> dict[str, Any]:
        """As `config.yaml` has it."""
        return plain(self.values())

    def changed(self, **sections: Any) -> "Config":
        """A copy, in which each dict updates its section and any other value replaces it."""
        updates = {
            name: getattr(self, name).model_copy(update=value) if isinstance(value, dict) else value
            for name, value in sections.items()
        }
        return self.model_copy(update=updates)


def _stand_in(key: str) -> Any:
    if key == "optim":
        return presets.preset(key, "adamw")[key]
    return {"batch_size": 1, "num_workers": 0}.get(key, {})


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
