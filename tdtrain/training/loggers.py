"""The logger that `logger=` chooses, beside `metrics.csv`."""

import os
import shlex
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from tdtrain.config.keys import TARGET, flatten
from tdtrain.config.schema import ComponentConfig, Config, TensorBoardConfig, WandbConfig
from tdtrain.config.targets import instantiate
from tdtrain.errors import Interrupted, UsageError
from tdtrain.terminal import say, warn

if TYPE_CHECKING:
    import pandas as pd

CONNECT_SECONDS = 15


def build_loggers(config: Config, folder: Path) -> list[Logger]:
    """All but W&B's, which the first process alone opens."""
    chosen: Any = []
    if isinstance(config.logger, TensorBoardConfig):
        if not (find_spec("tensorboard") or find_spec("tensorboardX")):
            raise UsageError("logger=tensorboard needs TensorBoard: pip install 'tdtrain[tensorboard]'.")
        place = {"name": "tensorboard", "version": "", "default_hp_metric": False}
        chosen = instantiate(
            {TARGET: TensorBoardLogger} | place | config.logger.options, "logger", save_dir=folder
        )
    elif isinstance(config.logger, ComponentConfig):
        values = config.logger.values()
        chosen = (
            values[TARGET]
            if isinstance(values[TARGET], list | tuple)
            else instantiate(values, "logger", save_dir=str(folder))
        )
    more = instantiate(config.trainer.options.get("logger"), "trainer.logger", save_dir=str(folder))
    loggers = [
        each
        for part in (chosen, more)
        for each in (part if isinstance(part, list | tuple) else [part])
        if each not in (None, True, False)
    ]
    for each in loggers:
        if not isinstance(each, Logger):
            raise UsageError(f"logger must be a Lightning Logger, not {each!r}.")
    return loggers


class SafeWandbLogger(WandbLogger):
    """Lightning's W&B logger, but it never prompts, hangs or fails the run, and ends what it began."""

    def __init__(self, config: WandbConfig, folder: Path) -> None:
        super().__init__(name=config.name or folder.name, save_dir=folder, project=config.project)
        self.settings, self.folder, self.trainer = config, folder, None
        self.run: Any = None

    name, version = "lightning", ""  # a ModelCheckpoint writes under these

    @property
    def experiment(self) -> Any:
        from lightning.fabric.loggers.logger import _DummyExperiment

        return self.run or _DummyExperiment()

    @contextmanager
    def open(self, run_id: str, config: dict[str, Any]) -> Iterator[None]:
        """A crash is recorded as one, and a stop on a signal as a pre-emption."""
        with self._survive():
            self._start(run_id, config)
        status = 1
        try:
            yield
            status = 0
        except Interrupted as stop:
            status = 128 + stop.signal
            raise
        finally:
            with self._survive():
                self._finish(status)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Against the steps that are done, as in `metrics.csv`. Lightning's own count is one behind."""
        if self.run:
            with self._survive():
                self.run.log({**metrics, "trainer/global_step": getattr(self.trainer, "global_step", step)})

    def log_hyperparams(self, *parameters: Any, **options: Any) -> None:
        """The whole config went with `wandb.init`."""

    def finalize(self, status: str) -> None:
        """The run ends when `open` does, after the test."""

    def report(
        self, summary: dict[str, Any], images: dict[str, Path], tables: dict[str, "pd.DataFrame"]
    ) -> None:
        if self.run:
            import wandb

            with self._survive():
                self.run.summary.update(flatten(summary, separator="/"))
                self.run.log(
                    {f"figures/{name}": wandb.Image(str(path)) for name, path in images.items()}
                    | {f"tables/{name}": wandb.Table(dataframe=table) for name, table in tables.items()}
                )

    def upload_model(self, files: list[Path]) -> None:
        if self.run and self.settings.log_model:
            import wandb

            with self._survive():
                artifact = wandb.Artifact(f"model-{self.run.id}", type="model")
                for file in files:
                    artifact.add_file(str(file), file.relative_to(self.folder).as_posix())
                self.run.log_artifact(artifact)

    def _start(self, run_id: str, config: dict[str, Any]) -> None:
        import wandb

        settings = self.settings

        def start(**options: Any) -> Any:
            return wandb.init(
                dir=self.folder,
                id=run_id,
                config=config,
                name=settings.name or self.folder.name,
                resume="allow",  # offline too, or its segments would not join when they are synced
                reinit="create_new",
                settings=wandb.Settings(init_timeout=CONNECT_SECONDS, console="off", silent=True),
                **settings.model_dump(include={"project", "entity", "group", "tags"}),
                **options,
            )

        os.environ.setdefault("WANDB_SILENT", "true")
        mode, reason = "offline" if settings.offline else wandb.setup().settings.mode, None
        if mode in ("online", "run"):
            try:
                if wandb.login(prompt=False, verify=False):
                    self.run = start()
                    say(f"W&B run: {self.run.url}")
                else:
                    reason = "You are not logged in to W&B"
            except Exception as error:
                reason = f"W&B cannot be reached ({str(error).partition(chr(10))[0]})"
                # The failed attempt keeps the id in W&B's service process, which may be a parent's.
                os.environ.pop("WANDB_SERVICE", None)
                with suppress(SystemExit):  # teardown exits if that process failed
                    wandb.teardown()
        if reason:
            warn(f"{reason}, so this run is logged offline.")
        if self.run is None and mode != "disabled":
            self.run = start(mode="offline")
        if self.run:
            self.run.define_metric("*", step_metric="trainer/global_step")

    def _finish(self, status: int) -> None:
        run, self.run = self.run, None
        if run:
            offline, folder = run.offline, Path(run.dir).parent
            if status > 128 and status != 128 + signal.SIGINT:
                run.mark_preempting()
            run.finish(exit_code=status)
            if offline:
                say(f"To upload the W&B log: wandb login; wandb sync {shlex.quote(str(folder))}")

    @contextmanager
    def _survive(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            warn(f"W&B failed, and the run goes on without it: {error}")
