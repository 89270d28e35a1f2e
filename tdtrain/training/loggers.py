"""The logger that `logger=` chooses, beside `metrics.csv`."""

import os
import shlex
import shutil
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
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
STEP = "trainer/global_step"
SUMMARY = "summary"  # the job type of a comparison's own run
DEEPEST_RUN = 4  # folders below a study's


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
        logger
        for part in (chosen, more)
        for logger in (part if isinstance(part, list | tuple) else [part])
        if logger not in (None, True, False)
    ]
    for logger in loggers:
        if not isinstance(logger, Logger):
            raise UsageError(f"logger must be a Lightning Logger, not {logger!r}.")
    return loggers


class SafeWandbLogger(WandbLogger):
    """Lightning's W&B logger, but it never prompts, hangs or fails the run, and ends what it began."""

    def __init__(self, config: WandbConfig, folder: Path) -> None:
        super().__init__(name=config.name or folder.name, save_dir=folder, project=config.project)
        self.settings, self.folder, self.trainer = config, folder, None
        self.run: Any = None
        self._rows: list[dict[str, Any]] = []
        """What this attempt has logged, to send again if W&B's service process is lost."""

    name, version = "lightning", ""  # a ModelCheckpoint writes under these

    @property
    def experiment(self) -> Any:
        from lightning.fabric.loggers.logger import _DummyExperiment

        return self.run or _DummyExperiment()

    @contextmanager
    def open(self, run_id: str, config: dict[str, Any]) -> Iterator[None]:
        """A crash is recorded as one, and a stop on a signal as a pre-emption."""
        self._restart = partial(self._start, run_id, config)
        with self._survive():
            self._restart()
        status = 1
        try:
            yield
            status = 0
        except Interrupted as stop:
            status = 128 + stop.signal
            raise
        finally:
            self._send(partial(self._finish, status))
            self.run = None
            if self.settings.job_type != SUMMARY:  # a comparison says it once, for all its runs
                say_how_to_sync(self.folder)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Against the steps that are done, as in `metrics.csv`. Lightning's own count is one behind."""
        if self.run:
            self._rows.append({**metrics, STEP: getattr(self.trainer, "global_step", step)})
            with self._survive(), suppress(ConnectionError):  # mending that must not hold up a checkpoint
                self.run.log(dict(self._rows[-1]))

    def log_hyperparams(self, *parameters: Any, **options: Any) -> None:
        """The whole config went with `wandb.init`."""

    def finalize(self, status: str) -> None:
        """The run ends when `open` does, after the test."""

    def report(
        self, summary: dict[str, Any], images: dict[str, Path], tables: dict[str, "pd.DataFrame"]
    ) -> None:
        def send() -> None:
            import wandb

            self.run.summary.update(flatten(summary, separator="/"))
            self.run.log(
                {f"figures/{name}": wandb.Image(str(path)) for name, path in images.items()}
                | {f"tables/{name}": wandb.Table(dataframe=table) for name, table in tables.items()}
            )

        self._send(send)

    def upload_model(self, files: list[Path]) -> None:
        def send() -> None:
            import wandb

            artifact = wandb.Artifact(f"model-{self.run.id}", type="model")
            for file in files:
                artifact.add_file(str(file), file.relative_to(self.folder).as_posix())
            self.run.log_artifact(artifact)

        if self.settings.log_model:
            self._send(send)

    def _send(self, action: Callable[[], None]) -> None:
        if self.run:
            with self._survive():
                try:
                    action()
                except ConnectionError:
                    self._revive()
                    action()

    def _revive(self) -> None:
        """A scheduler's SIGTERM also ends W&B's service process, with whatever that had not yet sent."""
        lost, self.run = self.run, None
        _forget_service()
        self._restart()
        arrived = self.run.summary.get(STEP, -1)  # a server has told the resumed run how far it got
        for row in self._rows:
            if row[STEP] >= arrived:
                self.run.log(dict(row))
        if lost.offline and lost.dir != self.run.dir:  # the new segment has all that it had
            shutil.rmtree(Path(lost.dir).parent)

    def _start(self, run_id: str, config: dict[str, Any]) -> None:
        import wandb

        settings = self.settings

        def start(**options: Any) -> Any:
            return wandb.init(
                dir=self.folder,
                id=run_id,
                config=config | settings.config,
                name=settings.name or self.folder.name,
                resume="allow",  # offline too, or its segments would not join when they are synced
                # `wandb.log` and `watch` use the global run. One that the user has open is left to them.
                reinit="create_new" if wandb.setup().most_recent_active_run else "default",
                settings=wandb.Settings(init_timeout=CONNECT_SECONDS, console="off", silent=True),
                **settings.model_dump(include={"project", "entity", "group", "job_type", "tags"}),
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
                _forget_service()
        if reason:
            warn(f"{reason}, so this run is logged offline.")
        self.run = self.run or start(mode="disabled" if mode == "disabled" else "offline")
        self.run.define_metric("*", step_metric=STEP)

    def _finish(self, status: int) -> None:
        if status > 128 and status != 128 + signal.SIGINT:
            self.run.mark_preempting()
        self.run.finish(exit_code=status)

    @contextmanager
    def _survive(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failed, self.run = self.run, None
            warn(f"W&B failed, and the run goes on without it: {error}")
            if failed and not isinstance(error, ConnectionError):
                with suppress(Exception):  # or it would stay the global run, and get the next one's rows
                    failed.finish()


def say_how_to_sync(folder: Path) -> None:
    """The command for all that was logged offline within a folder. A resumed run's segments join in it."""
    patterns = (Path(*["*"] * depth, "wandb", "offline-run-*") for depth in range(DEEPEST_RUN + 1))
    found = [
        f"{shlex.quote(str(folder))}/{pattern}" for pattern in patterns if any(folder.glob(str(pattern)))
    ]
    if found:
        say(f"To upload the W&B log: wandb login; wandb sync {' '.join(found)}")


def _forget_service() -> None:
    import wandb

    os.environ.pop("WANDB_SERVICE", None)
    with suppress(SystemExit, ConnectionError):  # if that process has failed
        wandb.teardown()
