"""Naming in `run.json` the routes that a run's operations took."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from tdtrain.ops.routes import failed_routes, forget_use, routes_in_use
from tdtrain.runs.folder import RunFolder


class RouteRecord(Callback):
    """Those of the first process, in the run's latest attempt."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.written = folder, dict[str, Any]()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        forget_use()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        facts = {"routes": routes_in_use(), "failed_routes": failed_routes()}
        if trainer.is_global_zero and facts != self.written:
            self.folder.amend(facts)
            self.written = facts

    on_train_end = on_test_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        with suppress(OSError):  # it must not hide the first error
            self.on_validation_end(trainer, pl_module)
