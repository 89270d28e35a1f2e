"""`-m`: each job in a process and a folder of its own, one after another."""

import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

from tdtrain.cli import launch
from tdtrain.cli.config import resolve, split_config_dir
from tdtrain.cli.overrides import parse
from tdtrain.errors import UsageError
from tdtrain.training.cluster import Cluster
from tdtrain.training.interrupts import Interrupts
from tdtrain.training.settings import Settings


def sweep(arguments: Sequence[str]) -> int:
    """A failed job does not stop the others. Run again with the same `out=`, it skips finished jobs."""
    if Cluster.detect().launcher:
        raise UsageError("-m cannot run under torchrun or srun. Use trainer.devices=N, or submit each job.")
    overrides, folder = split_config_dir(arguments)
    (jobs,) = BasicSweeper.split_arguments(parse(overrides), max_batch_size=None)
    jobs = [[*job, *([f"--config-dir={folder}"] if folder else [])] for job in jobs]
    outs = [Settings.check(resolve(job)).out for job in jobs]  # a mistake in any job stops all, at once
    if None in outs or len(set(outs)) < len(outs) or len(outs) == 1:
        default = Path("outputs", time.strftime("%Y-%m-%d_%H-%M-%S_sweep"))
        outs = [str(Path(out or default, str(index))) for index, out in enumerate(outs)]
    failed = []
    with Interrupts() as interrupts:
        for index, (job, out) in enumerate(zip(jobs, outs, strict=True)):
            print(f"\nJob {index + 1} of {len(jobs)}: {shlex.join(job)}", flush=True)
            if launch.wait([launch.start(["train", *job, f"out={out}"])], interrupts):
                failed.append(out)
            if interrupts.signal:
                return 128 + interrupts.signal
    if failed:
        raise UsageError(f"{len(failed)} of {len(jobs)} jobs failed: {', '.join(map(str, failed))}.")
    return 0
