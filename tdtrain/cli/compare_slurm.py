"""Runs as SLURM jobs, through submitit."""

import shutil
from pathlib import Path
from typing import Any

from tdtrain.analysis.comparison import LOG, Run
from tdtrain.cli.compare_jobs import train_logged
from tdtrain.errors import UsageError, require_choice
from tdtrain.files import write_text

try:
    import submitit
except ImportError:
    raise UsageError("launcher=slurm needs submitit. Install it: pip install 'tdtrain[slurm]'") from None

USUAL_MINUTES = 60  # a job that runs out of time is queued again, and resumes
REQUEUES = 100
ONE_PROCESS = ("nodes", "ntasks_per_node")


class Training(submitit.helpers.Checkpointable):
    def __call__(self, arguments: list[str], folder: Path) -> int:
        return train_logged(arguments, folder)


class SlurmPool:
    """`options` are those of submitit's `SlurmExecutor`. The nodes must be able to reach `folder`."""

    def __init__(self, slots: int, folder: Path, options: dict[str, Any], wants_gpu: bool) -> None:
        known = sorted(submitit.SlurmExecutor._valid_parameters() - {*ONE_PROCESS})
        for key in options:
            require_choice("key", f"slurm.{key}", [f"slurm.{name}" for name in known])
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise UsageError("launcher=slurm needs sbatch and srun, and they are not on the PATH.")
        usual: dict[str, Any] = {"job_name": "tdtrain", "time": USUAL_MINUTES, "ntasks_per_node": 1}
        if wants_gpu and not any("gpus" in key or key == "gres" for key in options):
            usual["gpus_per_node"] = 1
        self.executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=REQUEUES)
        self.executor.update_parameters(**usual | options)
        self.slots = slots
        self.jobs: dict[Run, tuple[Path, submitit.Job[int]]] = {}

    def start(self, run: Run, arguments: list[str], folder: Path) -> None:
        try:
            self.jobs[run] = folder, self.executor.submit(Training(), arguments, folder)
        except submitit.core.utils.FailedJobError as error:
            raise UsageError(f"SLURM refused a job. Check the slurm.* keys.\n{error}") from None

    def ended(self) -> dict[Run, int]:
        done = [run for run, (_, job) in self.jobs.items() if job.done()]
        return {run: _status(*self.jobs.pop(run)) for run in done}

    def stop(self) -> None:
        for _, job in self.jobs.values():
            job.cancel(check=False)
        self.jobs.clear()


def _status(folder: Path, job: submitit.Job[int]) -> int:
    try:
        return job.result()
    except (submitit.core.utils.FailedJobError, submitit.core.utils.UncompletedJobError):
        log = (folder / LOG).read_text(errors="replace") if (folder / LOG).exists() else ""
        cause = f"Error: SLURM job {job.job_id} ended as {job.state}. See {job.paths.stderr}."
        write_text(folder / LOG, f"{log}\n{cause}\n")
        return 1
