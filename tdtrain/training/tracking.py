"""Weights & Biases. It may fail in any way; training goes on."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdtrain.training.display import say
from tdtrain.training.keys import flatten
from tdtrain.training.settings import LoggerSettings

if TYPE_CHECKING:
    import pandas as pd

CONNECT_SECONDS = 15


class Tracker:
    """Does nothing until it is opened with `logger=wandb`."""

    def __init__(self) -> None:
        self.run: Any = None

    @contextmanager
    def open(
        self, settings: LoggerSettings, folder: Path, run_id: str, config: dict[str, Any]
    ) -> Iterator[None]:
        """Ends the run with the status that the process will have, so that a crash is recorded as one."""
        if settings.kind == "wandb":
            with self._survive():
                self._start(settings, folder, run_id, config)
        status = 1
        try:
            yield
            status = 0
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else 1
            raise
        finally:
            self._finish(status)

    def log(self, row: dict[str, float]) -> None:
        if self.run:
            with self._survive():
                self.run.log(
                    {"trainer/global_step" if key == "step" else key: value for key, value in row.items()}
                )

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

    def upload_model(self, folder: Path, files: list[Path]) -> None:
        if self.run:
            import wandb

            with self._survive():
                artifact = wandb.Artifact(f"model-{self.run.id}", type="model")
                for file in files:
                    artifact.add_file(str(file), file.relative_to(folder).as_posix())
                self.run.log_artifact(artifact)

    def _start(self, settings: LoggerSettings, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        import wandb

        def start(**options: Any) -> Any:
            return wandb.init(
                dir=folder,
                id=run_id,
                config=config,
                name=settings.name or folder.name,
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
                    self.run = start(resume="allow")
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
            say(f"{reason}, so this run is logged offline.", "yellow")
        if self.run is None and mode != "disabled":
            self.run = start(mode="offline")
        if self.run:
            self.run.define_metric("*", step_metric="trainer/global_step")

    def _finish(self, status: int) -> None:
        if self.run:
            with self._survive():
                offline, folder = self.run.offline, Path(self.run.dir).parent
                self.run.finish(exit_code=status)
                if offline:
                    say(f"To upload the W&B log: wandb login; wandb sync {shlex.quote(str(folder))}")
            self.run = None

    @contextmanager
    def _survive(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            say(f"W&B failed, and the run goes on without it: {error}", "yellow")
