"""Where a comparison's runs are trained: side by side on this machine, or as SLURM jobs."""

import math
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
import torch

from tdtrain.comparison.folder import LOG, THREADS, Trial
from tdtrain.config.devices import resolve_devices
from tdtrain.config.schema import Config
from tdtrain.distributed import DistInfo
from tdtrain.errors import Interrupted, UsageError, require_choice
from tdtrain.files import write_text
from tdtrain.processes import Worker, call_in_workers, keep_freed_memory, pack
from tdtrain.runs.folder import RunFolder, locked
from tdtrain.runs.scores import scores_text
from tdtrain.terminal import printing
from tdtrain.training.fit import fit

USUAL_MINUTES = 60  # a job that runs out of time is queued again, and resumes
REQUEUES = 100
QUEUE_SECONDS = 10  # between questions to the scheduler


class Executor(Protocol):
    slots: int

    def start(self, run: Trial, job: Callable[[], None]) -> None: ...

    def ended(self) -> dict[Trial, BaseException | None]:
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
        self.running: dict[int, Trial] = {}

    def call(self, function: Callable[[], Any]) -> Any:
        """In a process of its own, so that this one holds no context on a GPU."""
        return call_in_workers(function, [self._environment(0)])

    def start(self, run: Trial, job: Callable[[], None]) -> None:
        slot, message = min(set(range(self.slots)) - self.running.keys()), pack(job)
        if slot not in self.workers:
            self.workers[slot] = Worker(self._environment(slot))
        self.workers[slot].submit(message)
        self.running[slot] = run

    def ended(self) -> dict[Trial, BaseException | None]:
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


class SlurmExecutor:
    """`options` are those of submitit's `SlurmExecutor`. The nodes must be able to reach `folder`."""

    def __init__(self, slots: int, folder: Path, options: dict[str, Any], wants_gpu: bool) -> None:
        try:
            self.submitit = submitit = import_module("submitit")
        except ImportError:
            raise UsageError(
                "launcher=slurm needs submitit. Install it: pip install 'tdtrain[slurm]'"
            ) from None
        known = sorted(submitit.SlurmExecutor._valid_parameters() - {"nodes", "ntasks_per_node"})
        for key in options:
            require_choice("key", f"slurm.{key}", [f"slurm.{name}" for name in known])
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise UsageError("launcher=slurm needs sbatch and srun, and they are not on the PATH.")
        usual: dict[str, Any] = {"job_name": "tdtrain", "time": USUAL_MINUTES, "ntasks_per_node": 1}
        if wants_gpu and not any("gpus" in key or key == "gres" for key in options):
            usual["gpus_per_node"] = 1
        self.slots, self.folder, self.options = slots, folder, usual | options
        self.jobs: dict[Trial, Any] = {}
        self._asked, self._gone = time.monotonic(), set[str]()

    def start(self, run: Trial, job: Callable[[], None]) -> None:
        executor = self.submitit.SlurmExecutor(self.folder / "slurm", max_num_timeout=REQUEUES)
        executor.update_parameters(**self.options)
        try:
            with (
                self.submitit.helpers.clean_env()
            ):  # inside a job, its SLURM_* would be taken for the new one's
                self.jobs[run] = executor.submit(
                    _Requeued(cloudpickle.dumps(job), [*map(os.path.abspath, sys.path)])
                )
        except self.submitit.core.utils.FailedJobError as error:
            raise UsageError(f"SLURM refused a job. Check the slurm.* keys.\n{error}") from None

    def ended(self) -> dict[Trial, BaseException | None]:
        """Asks `squeue`, because without accounting submitit never learns that a job has died."""
        if time.monotonic() > self._asked + QUEUE_SECONDS:
            self._asked = time.monotonic()
            listing = subprocess.run(
                ["squeue", "--me", "--noheader", "--format=%A"], capture_output=True, text=True, check=False
            )
            if not listing.returncode:
                self._gone = {job.job_id for job in self.jobs.values()} - set(listing.stdout.split())
        done = [run for run, job in self.jobs.items() if job.job_id in self._gone or self._has_answer(job)]
        return {run: self._answer(self.jobs.pop(run)) for run in done}

    def stop(self) -> None:
        for job in self.jobs.values():
            job.cancel(check=False)
        self.jobs.clear()

    def _has_answer(self, job: Any) -> bool:
        """A job that a signal stopped may be queued again, so only `squeue` can tell that it has ended."""
        return job.paths.result_pickle.exists() and not isinstance(self._answer(job), Interrupted)

    def _answer(self, job: Any) -> BaseException | None:
        with suppress(FileNotFoundError):
            outcome, answer = self.submitit.core.utils.pickle_load(job.paths.result_pickle)
            if outcome == "success":
                return answer
        return OSError(f"SLURM job {job.job_id} ended without a result. See {job.paths.stderr}.")


class _Requeued:
    """submitit calls `checkpoint` at the time limit, once the run has saved."""

    def __init__(self, job: bytes, search_path: list[str]) -> None:
        self.job, self.search_path = job, search_path

    def __call__(self) -> Exception | None:
        sys.path += [each for each in self.search_path if each not in sys.path]
        keep_freed_memory()
        try:
            cloudpickle.loads(self.job)()
        except (UsageError, Interrupted) as error:
            return error
        except Exception as error:
            return OSError(f"{type(error).__name__}: {error}")
        return None

    def checkpoint(self) -> Any:
        return import_module("submitit").helpers.DelayedSubmission(self)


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
