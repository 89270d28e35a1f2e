"""A comparison's runs as SLURM jobs."""

import os
import shutil
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import submitit

from tdtrain.errors import Interrupted, UsageError, require_choice
from tdtrain.processes import keep_freed_memory
from tdtrain.slurm import QUEUE_SECONDS, REQUEUES, QueueWatcher, submitting

USUAL_MINUTES = 60


class SlurmExecutor:
    """`options` are those of submitit's `SlurmExecutor`. The nodes must be able to reach `folder`."""

    def __init__(self, slots: int, folder: Path, options: dict[str, Any], wants_gpu: bool) -> None:
        known = sorted(submitit.SlurmExecutor._valid_parameters() - {"nodes", "ntasks_per_node"})
        for key in options:
            require_choice("key", f"slurm.{key}", [f"slurm.{name}" for name in known])
        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise UsageError("launcher=slurm needs sbatch, srun and squeue, and they are not on the PATH.")
        usual: dict[str, Any] = {"job_name": "tdtrain", "time": USUAL_MINUTES, "ntasks_per_node": 1}
        if wants_gpu and not any("gpus" in key or key == "gres" for key in options):
            usual["gpus_per_node"] = 1
        self.slots, self.folder, self.options = slots, folder, usual | options
        self.queue = QueueWatcher(QUEUE_SECONDS)
        self.jobs: dict[Any, submitit.Job[Any]] = {}

    def start(self, run: Hashable, job: Callable[[], None]) -> None:
        executor = submitit.SlurmExecutor(self.folder / "slurm", max_num_timeout=REQUEUES)
        executor.update_parameters(**self.options)
        with submitting():
            self.jobs[run] = executor.submit(_Job(cloudpickle.dumps(job), [*map(os.path.abspath, sys.path)]))

    def ended(self) -> dict[Any, BaseException | None]:
        done = [
            run
            for run, job in self.jobs.items()
            if job.paths.result_pickle.exists() or self.queue.is_done(job.job_id)
        ]
        return {run: _error_of(self.jobs.pop(run)) for run in done}

    def stop(self) -> None:
        for job in self.jobs.values():
            job.cancel(check=False)
        self.jobs.clear()


class _Job:
    """What runs on the node. At the time limit the run saves, and then submitit calls `checkpoint`."""

    def __init__(self, job: bytes, search_path: list[str]) -> None:
        self.job, self.search_path = job, search_path

    def __call__(self) -> Exception | None:
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        keep_freed_memory()
        try:
            cloudpickle.loads(self.job)()
        except Interrupted as stop:
            sys.exit(128 + stop.signal)  # with no answer, because SLURM may run the job again
        except UsageError as error:
            return error
        except Exception as error:
            return OSError(f"{type(error).__name__}: {error}")
        return None

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        return submitit.helpers.DelayedSubmission(self)


def _error_of(job: submitit.Job[Any]) -> BaseException | None:
    with suppress(FileNotFoundError):
        outcome, answer = submitit.core.utils.pickle_load(job.paths.result_pickle)
        if outcome == "success":
            return answer
    return OSError(f"SLURM job {job.job_id} ended without a result. See {job.paths.stderr}.")
