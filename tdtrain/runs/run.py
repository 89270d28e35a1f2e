"""A run, opened from its folder."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tdtrain.config.build import build_each
from tdtrain.config.keys import flatten, is_placeholder, simplified
from tdtrain.config.request import task_arguments
from tdtrain.config.schema import Config
from tdtrain.data.calling import Caller, output_and_loss, weight_of
from tdtrain.data.description import Description
from tdtrain.data.draws import Draw
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.task import Forward, Task
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError, note, require_count
from tdtrain.files import output_file, write_bytes, write_folder, write_json
from tdtrain.lattice.geometry import OTHER_SHAPES, Lattice
from tdtrain.parallel import check_splittable
from tdtrain.runs.folder import RunFolder
from tdtrain.runs.scores import run_html
from tdtrain.runs.stored_model import StoredModel
from tdtrain.runs.stored_task import StoredTask
from tdtrain.runs.team import ModelFor, Team, TrainerKeys, in_team, team_keys
from tdtrain.terminal import say, say_facts

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FilePath = str | os.PathLike[str]
FIELD_SAMPLES = 16
PREDICTION_FILES = (".csv", ".parquet", ".xlsx", ".nc", ".nc4")


class Run:
    """A run folder, of this release or an earlier one. In Jupyter it shows its scores and figures.

    Args:
        path: the folder.
        device: where the model runs: `cpu`, `auto`, or a CUDA GPU such as `cuda:0`.
        trust_code: let the run's own classes and objects run.
        model: a module to load the weights into, for a run that trained a whole model of the user's.
    """

    def __init__(
        self,
        path: FilePath,
        *,
        device: str | torch.device = "cpu",
        trust_code: bool = False,
        model: nn.Module | None = None,
    ) -> None:
        self._path = Path(path).expanduser()
        self._folder = RunFolder(self._path.absolute())
        self._stored = StoredModel(self._folder, trust_code, model)
        self._record, self.device, self.trust_code = self._stored.record, _device(str(device)), trust_code
        self._live: Config | None = None
        """The config with its objects, if this process trained the run."""

    @property
    def path(self) -> Path:
        """The folder, as it was named for as long as that name leads to it."""
        return self._path if self._path.absolute() == self._folder.path else self._folder.path

    @property
    def result(self) -> dict[str, Any]:
        """`result.json`: the scores of the model and of the baselines."""
        return self._folder.result()

    @property
    def scores(self) -> "pd.DataFrame":
        """The test scores, with a row for the model and for each baseline."""
        import pandas as pd

        result = self.result
        rows = {"model": result["test"]} | {name: own["test"] for name, own in result["baselines"].items()}
        return pd.DataFrame(rows.values(), list(rows)).drop(columns="count", errors="ignore")

    @property
    def config(self) -> dict[str, Any]:
        """`config.yaml`: every key."""
        return self._folder.config()

    @property
    def history(self) -> "pd.DataFrame":
        """`metrics.csv`, indexed by step."""
        import pandas as pd

        return pd.read_csv(self._folder.metrics, index_col="step")

    @cached_property
    def model(self) -> nn.Module:
        """The tested model in eval mode: `model(x, present=None)`, in the task's own units.

        A user's own model is returned bare, unless the task wraps scaling or masks round it.
        """
        if self._record["description"] is not None:
            return _unwrapped(self._stored.predictor().to(self.device))
        network = self._stored.network()
        return self.module if network is None else network.to(self.device)

    @cached_property
    def module(self) -> Any:
        """The LightningModule that the run was given as `module`, with the tested weights, in eval mode."""
        return self._stored.module().to(self.device)

    def predict(
        self,
        data: Any,
        output: FilePath | None = None,
        *,
        overwrite: bool = False,
        other_shape: str | None = None,
        trainer: TrainerKeys = None,
        **task_keys: Any,
    ) -> Any:
        """Predictions of the same kind as `data`: a DataFrame, xarray, an array or a tensor.

        `data` may also be a path. With `output`, that file's predictions are written there instead.
        `task_keys` say how to read it, as in `decimal="comma"`. `other_shape` overrides the model's.
        `trainer={"lattice_parallel": 4}` splits the model over so many processes. The first of them reads
        and writes; under a launcher, the others return None.
        """
        if self._record["task"] is None:
            if trainer:
                raise UsageError(f"{self.path} has no task to cut its samples. Leave out trainer.")
            return self._predict_tensor(data, output, task_keys)
        if self.config["pretrain"]:
            raise UsageError(
                f"{self.path} was only pretrained, so it has no targets to predict. Fine-tune it with "
                "init_from. From Python, run.embed gives features, and run.model(x, present) restores cells."
            )
        data = simplified(data) if isinstance(data, os.PathLike) else data
        kind, options = self._task.kind, self._task.options_to_predict(task_keys)
        if output is not None and not isinstance(data, str):
            raise UsageError(
                "output= writes the predictions for a file. Leave it out, and save what is returned."
            )

        def predictions(forward: Forward) -> Any:
            trained = self._for_predicting._description
            if output is None:
                return kind.predict_data(trained, options, forward, data)
            source, target = Path(data).expanduser(), Path(output).expanduser()
            if (writers := kind.predict_folder(trained, options, forward, source)) is not None:
                inputs = [file for path in self._inputs(source) for file in kind.data_files(path)]
                write_folder(target, writers, [*self._folder.parts, *inputs], overwrite)
            else:
                with self._writing(target, overwrite, source):
                    kind.predict_file(trained, options, forward, source, target)
            say(f"Wrote {target}")
            return target

        def work(team: Team) -> Any:
            return team.led(self._for_predicting._models(team, other_shape), predictions)

        return self._in_team(trainer, work, one_group=True)

    def evaluate(
        self,
        data: Any = None,
        output: FilePath | None = None,
        *,
        batch_size: int | None = None,
        overwrite: bool = False,
        other_shape: str | None = None,
        trainer: TrainerKeys = None,
        **task_keys: Any,
    ) -> dict[str, Any]:
        """The `test` scores, and those of the `baselines`, on the run's own test split or on other data.

        `data` is a task, or what the run's task takes as its `path`. `output` is a JSON file for the
        scores, or for a forecast a table or NetCDF file of every test prediction. `other_shape`, `larger` or
        `finer`, overrides what the model makes of a lattice of another size. `trainer` takes `devices`
        and `lattice_parallel` as `tdtrain.train` does, to share out the samples or to split each one.
        """
        from tdtrain.runs.evaluation import evaluated

        if data is not None:
            task_keys = (task_arguments(data) if isinstance(data, Task) else {"path": data}) | task_keys
        stored = self._task
        batch_size = self.config["batch_size"] if batch_size is None else batch_size
        require_count("batch_size", batch_size)
        target = None if output is None else Path(output).expanduser()
        predictions = target if target and target.suffix.lower() in PREDICTION_FILES else None

        def work(team: Team) -> dict[str, Any]:
            task = stored.to_evaluate(task_keys)
            lattice = task.description.lattice
            model = self._on(None if lattice == self._description.lattice else lattice, other_shape, team)
            say_facts(
                {"lattice": str(lattice)}
                | self._other_shape_facts(model)
                | {"samples": f"{task.size('test'):,} test"}
            )
            return evaluated(team, task, model, self._metrics(), batch_size, predictions)

        writes = not (trainer and DistInfo.detect().rank)
        with self._writing(target if writes else None, overwrite, *task_keys.values()):
            result = self._in_team(trainer, work)
            if writes and target and not predictions:
                write_json(target, result)
        return result

    def embed(self, data: Any = None, **task_keys: Any) -> Any:
        """A feature vector for each sample, `(N, d_model)`: the mean of its tokens, or its class token.

        `data` and `task_keys` are as for `predict`; with no data, the samples are the test split's.
        Tensors give a tensor, and all else an array.
        """
        from tdtrain.runs.embedding import embedded, tested_inputs

        data = simplified(data) if isinstance(data, os.PathLike) else data
        if self._record["task"] is None:
            inputs = Task.inputs_of(None, {}, data)  # type: ignore[arg-type]
        elif data is None:
            inputs = tested_inputs(self._task.with_all_inputs(task_keys), self.config["batch_size"])
        else:
            inputs = self._task.kind.inputs_of(
                self._description, self._task.options_to_predict(task_keys), data
            )
        features = embedded(self._stored, self.device, inputs)
        return (
            features if isinstance(data[0] if isinstance(data, tuple) else data, Tensor) else features.numpy()
        )

    def export(self, output: FilePath, *, mask: bool | None = None, overwrite: bool = False) -> Path:
        """Write the model as a `torch.export` program (`.pt2`) or as ONNX, to run without tdtrain.

        With `mask` it takes `present` after `x`. By default it does if the run's samples had masks.
        """
        from tdtrain.runs.exporting import FORMATS, exported

        target = Path(output).expanduser()
        if target.suffix not in FORMATS:
            raise UsageError(f"output={target} must end in .pt2, for torch.export.load, or in .onnx.")
        if mask not in (None, True, False):
            raise UsageError(f"mask is true or false, not {mask!r}.")
        has_masks = self._description.occupancy < 1 or bool(self.config["pretrain"])
        with self._writing(target, overwrite):
            file, shapes = exported(
                self._stored.predictor(), target.suffix, has_masks if mask is None else mask
            )
            write_bytes(target, file)
        inputs = " and ".join(f"{name} ({', '.join(map(str, shape))})" for name, shape in shapes.items())
        opening = (
            "torch.export.load({!r}).module()"
            if target.suffix == ".pt2"
            else "onnxruntime.InferenceSession({!r})"
        )
        say(f"Wrote {target}. {opening.format(str(target))} takes {inputs}.")
        return target

    def receptive_field(
        self, cell: Any = None, output: FilePath | None = None, *, overwrite: bool = False
    ) -> "Figure":
        """A figure of how much each input cell sways the output at `cell`, by default the middle one."""
        from tdtrain.figures.style import save_figure
        from tdtrain.runs.receptive_field import chosen_cell, receptive_field, receptive_field_figure

        target, lattice = None if output is None else Path(output).expanduser(), self._description.lattice
        if target and target.suffix not in (".png", ".pdf", ".svg"):
            raise UsageError(f"output={target} must end in .png, .pdf or .svg.")
        with self._writing(target, overwrite):
            task = self._task.to_evaluate({})
            if task.mixed_sizes:  # the model reads crops
                batch = task.train_batch(Draw(0, 0, 2))
            else:
                batch = task.batch("test", torch.arange(min(task.size("test"), FIELD_SAMPLES)))
            present = True if batch.present is None else batch.present
            exists = (lattice.mask.expand(batch.x.shape[:-1]) & present).any(0)
            cell = [] if self._description.pooled else chosen_cell(cell, exists, lattice.axis_names)
            field = receptive_field(self._stored.predictor(), batch.x, batch.present, cell)
            figure = receptive_field_figure(lattice, field, cell)
            if target:
                save_figure(figure, target)
        wrote = f"Wrote {target}. " if target else ""
        say(f"{wrote}{int((field > 0).sum()):,} of {int(exists.sum()):,} cells have some influence.")
        return figure

    def __getstate__(self) -> dict[str, Any]:
        """Another process builds its own models."""
        built = ("model", "module", "_scaled", "_for_predicting")
        return {name: value for name, value in vars(self).items() if name not in built}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str | None:
        if not self._folder.result_file.exists():
            return None
        return run_html(self.path, self.result, sorted(self._folder.figures.glob("*.png")))

    @property
    def _description(self) -> Description:
        return self._stored.description

    @cached_property
    def _for_predicting(self) -> "Run":
        """This run, or a view of it with the weights that were trained on all the data."""
        if not self._folder.refit.exists():
            return self
        run = Run(self._folder.path, device=self.device, trust_code=self.trust_code)
        run._live, run._stored = self._live, self._stored.for_predicting()
        return run

    @cached_property
    def _scaled(self) -> ScaledModel:
        return self._stored.predictor().to(self.device)

    def _in_team(self, trainer: TrainerKeys, work: Callable[[Team], Any], one_group: bool = False) -> Any:
        if not trainer:
            return work(Team(self.device))
        keys = team_keys(trainer, self.device, one_group)
        if keys.lattice_parallel > 1:
            check_splittable(self._stored.predictor().model, keys.lattice_parallel)
        return in_team(keys, work)

    def _models(self, team: Team, other_shape: str | None) -> ModelFor:
        trained = self._description

        @cache
        def on(shape: tuple[int, ...]) -> ScaledModel:
            return self._on(Lattice(shape, time=trained.lattice.time) if shape else None, other_shape, team)

        def model_for(x_shape: Sequence[int]) -> ScaledModel:
            shape = tuple(x_shape[1 + trained.lattice.time : -1])
            same = shape == trained.lattice.shape or trained.sample_shape is not None or not on(()).packs
            return on(() if same else shape)

        return model_for

    def _on(self, lattice: Lattice | None, other_shape: str | None, team: Team | None = None) -> ScaledModel:
        if team and (team.group or team.device != self.device):
            return team.model(self._stored.predictor(lattice, other_shape))
        is_usual = lattice is None and other_shape is None
        return self._scaled if is_usual else self._stored.predictor(lattice, other_shape).to(self.device)

    def _other_shape_facts(self, scaled: ScaledModel) -> dict[str, str]:
        meaning, trained = getattr(scaled.model, "other_shape", None), self._description.lattice
        if meaning not in OTHER_SHAPES or scaled.lattice.shape == trained.shape:
            return {}
        return {"trained on": str(trained), "model.other_shape": f"{meaning}: {OTHER_SHAPES[meaning]}"}

    def _trained_with(self, config: Config) -> None:
        self._live = config
        self._stored.hand_back(config)
        if config._task is not None and not config._task.is_current:
            config._task = None

    def _predict_tensor(self, data: Any, output: FilePath | None, task_keys: dict[str, Any]) -> Any:
        """For a run with no task."""
        if output is not None or task_keys or isinstance(data, str | os.PathLike):
            raise UsageError(
                f"{self.path} has no task to read or write files. From Python, predict on a tensor."
            )
        model, dtype = self.model, weight_of(self.model).dtype
        caller = Caller(model)

        def forward(x: Tensor, present: Tensor | None, **inputs: Tensor) -> Tensor:
            with torch.no_grad():
                x = x.to(self.device, dtype if x.is_floating_point() else None)
                return output_and_loss(caller(model, x, present, **inputs))[0].cpu()

        return Task.predict_data(None, {}, forward, data)  # type: ignore[arg-type]

    @cached_property
    def _task(self) -> StoredTask:
        if self._record["task"] is None:
            raise UsageError(f"{self.path} has no task to score on. Give `run.module` to a Trainer's `test`.")
        return StoredTask(self._folder, self.trust_code, self._live)

    def _metrics(self) -> dict[str, Any]:
        stored = self._live.metrics if self._live else self.config["metrics"]
        usable = {
            name: part
            for name, part in stored.items()
            if self.trust_code and not any(map(is_placeholder, flatten(part or {}).values()))
        }
        if left_out := [name for name in stored if name not in usable and stored[name]]:
            note(f"Metrics that are objects, or need trust_code, are left out: {', '.join(left_out)}.")
        return build_each("metrics", usable)

    def _inputs(self, *others: Any) -> list[Path]:
        digested = [
            value
            for key, value in (self.config["task"] or {}).items()
            if f"task.{key}" in self._record["digests"]
        ]
        return [Path(name).expanduser() for name in (*digested, *others) if isinstance(name, str | Path)]

    def _writing(self, target: Path | None, overwrite: bool, *inputs: Any) -> AbstractContextManager[None]:
        if target is None:
            return nullcontext()
        kept = self._inputs(*inputs)
        if target.exists():  # within a folder of inputs, tdtrain may replace what it wrote there itself
            folders = [self._folder.figures, self._folder.tables, self._folder.code, self._folder.earlier]
            folders.append(self._folder.refit)
            kept += [
                file for path in (*folders, *(kept if overwrite else ())) for file in Task.data_files(path)
            ]
        return output_file(target, [*self._folder.parts, *kept], overwrite)


def load(
    run: FilePath,
    device: str | torch.device = "cpu",
    *,
    lattice: Lattice | None = None,
    other_shape: str | None = None,
    trust_code: bool = False,
) -> nn.Module:
    """The tested model of a finished run, in eval mode: `model(x, present=None)`, in the task's units.

    `lattice` may have another size than the trained one. The run says whether that is `larger` or `finer`,
    unless `other_shape` does. `trust_code` lets the run's own classes run.
    """
    opened = Run(run, trust_code=trust_code)
    model = _unwrapped(opened._on(lattice, other_shape)) if lattice or other_shape else opened.model
    return model.to(device)


def _unwrapped(scaled: ScaledModel) -> nn.Module:
    return scaled.model if scaled.is_transparent else scaled


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())] if name != "cpu" else []
    if name not in ("cpu", *gpus, *(["cuda"] if gpus else [])):
        raise UsageError(
            f"device={name} is not on this machine. Use auto, cpu, or a CUDA GPU such as cuda:0."
        )
    return torch.device(name)
