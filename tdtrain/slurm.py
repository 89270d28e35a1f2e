"""Submitting through submitit, for `compare launcher=slurm` and for Hydra's launcher alike."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from submitit.core.utils import FailedJobError, UncompletedJobError
from submitit.helpers import clean_env
from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

from tdtrain.errors import UsageError

REQUEUES = 100  # a job that runs out of time is queued again, and resumes
QUEUE_SECONDS = 10  # between questions to the scheduler
SETTINGS = ("SLURM_CONF", "SBATCH_")
"""Variables of the site and the user, which `clean_env` would drop along with those of a job."""


class QueueWatcher(SlurmInfoWatcher):
    """Asks `squeue`. submitit asks `sacct`, and so waits for ever for a dead job without accounting."""

    def _make_command(self) -> list[str]:
        return ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]

    def read_info(self, string: bytes | str) -> dict[str, dict[str, str]]:
        queued = set(os.fsdecode(string).split())
        return {job: {"State": "RUNNING" if job in queued else "ENDED"} for job in self._registered}


@contextmanager
def submitting() -> Iterator[None]:
    """New jobs inherit nothing from a job that this process is in, and their failures are short errors."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(SETTINGS)}
    usual, SlurmJob.watcher = SlurmJob.watcher, QueueWatcher(QUEUE_SECONDS)
    with clean_env():
        os.environ.update(settings)
        try:
            yield
        except FailedJobError as error:
            raise UsageError(f"SLURM refused a job, or it failed.\n{str(error).strip()}") from None
        except UncompletedJobError as error:
            job = str(error).partition(" with path")[0]
            raise OSError(f"{job} ended without a result. Run the same command again to resume.") from None
        finally:
            SlurmJob.watcher = usual
