"""Where a comparison's runs are trained: what any executor offers, and the one for this machine."""

import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch

from tdtrain.comparison.folder import LOG, THREADS
from tdtrain.config.devices import resolve_devices
from tdtrain.config.schema import Config
from tdtrain.distributed import DistInfo
from tdtrain.errors import Interrupted, UsageError
from tdtrain.files import write_text
from tdtrain.processes import Worker, call_in_workers, pack
from tdtrain.runs.folder import RunFolder, locked
from tdtrain.runs.scores import scores_text
from tdtrain.terminal import printing
from tdtrain.training.fit import fit


class Executor(Protocol):
    slots: int

    def start(self, run: Hashable, job: Callable[[], None]) -> None: ...

    def ended(self) -> dict[Any, BaseException | None]:
        """What went wrong, if anything, with each run that has ended since the last call."""

    def stop(self) -> None:
        """End the runs that are left, so that they can be resumed."""


def train_logged(config: Config, digests: dict[str, str]) -> None:
    """One run, with all that its process prints going to its log."""
    folder = Path(str(config.out))
    # An earlier attempt may have left a job at work on this run.
    with locked(folder, ".job.lock", math.inf), _logging_to(folder / LOG), printing():
        write_text(folder / THREADS, str(torch.get_num_threads()))
        try:
            fit(config.changed(trainer=resolve_devices(config.trainer, DistInfo())), digests)
            print(scores_text(RunFolder(folder).result()))
        except (UsageError, Interrupted) as error:
            print(f"Error: {error}" if isinstance(error, UsageError) else error)
            raise
        except Exception:
            traceback.print_exc()
            raise


class LocalExecutor:
    """A process for each slot, which imports Lightning once. The slots take `gpus` by turns."""

    def __init__(self, slots: int, threads: int, gpus: list[str]) -> None:
        self.slots, self.threads, self.gpus = slots, threads, gpus
        self.workers: dict[int, Worker] = {}
        self.running: dict[int, Any] = {}

    def call(self, function: Callable[[], Any]) -> Any:
        """In a process of its own, so that this one holds no context on a GPU."""
        return call_in_workers(function, [self._environment(0)])

    def start(self, run: Hashable, job: Callable[[], None]) -> None:
        slot, message = min(set(range(self.slots)) - self.running.keys()), pack(job)
        if slot not in self.workers:
            self.workers[slot] = Worker(self._environment(slot))
        self.workers[slot].submit(message)
        self.running[slot] = run

    def ended(self) -> dict[Any, BaseException | None]:
        errors = {}
        for slot in [slot for slot in self.running if self.workers[slot].done()]:
            errors[self.running.pop(slot)] = error = self.workers[slot].result()
            if error and not isinstance(error, UsageError):  # it may have left its process in any state
                self.workers.pop(slot).close()
        return errors

    def stop(self) -> None:
        for slot in self.running:
            self.workers[slot].process.terminate()
        while any(not self.workers[slot].done() for slot in self.running):
            time.sleep(0.01)
        for worker in self.workers.values():
            worker.connection.close()
        for worker in self.workers.values():
            worker.close()
        self.workers, self.running = {}, {}

    def _environment(self, slot: int) -> dict[str, str]:
        gpu = {"CUDA_VISIBLE_DEVICES": self.gpus[slot % len(self.gpus)]} if self.gpus else {}
        return gpu | {"OMP_NUM_THREADS": str(self.threads)}


@contextmanager
def _logging_to(file: Path) -> Iterator[None]:
    with file.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
    try:
        yield
    finally:
        sys.stdout.flush()
