"""Runs side by side on this machine, each in a process of its own."""

import fcntl
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol

import torch

from tdtrain.analysis.comparison import LOG, THREADS, Run
from tdtrain.cli.main import keep_freed_memory, main
from tdtrain.files import write_text

PRELOAD = [
    "torch._dynamo",
    "matplotlib.backends.backend_agg",
    "tdtrain.training.fit",
    "tdtrain.cli.train",
    "tdtrain.cli.assemble",
    __name__,
]


class Pool(Protocol):
    slots: int

    def start(self, run: Run, arguments: list[str], folder: Path) -> None: ...

    def ended(self) -> dict[Run, int]:
        """The exit status of each run that has ended since the last call."""

    def stop(self) -> None:
        """End the runs that are left, so that they can be resumed."""


def train_logged(arguments: list[str], folder: Path) -> int:
    """`tdtrain train`, with all that this process prints going to the run's log."""
    gc.freeze()  # or each collection walks, and so copies, all that was imported before the fork
    keep_freed_memory()
    with _turn(folder), (folder / LOG).open("w") as log:
        write_text(folder / THREADS, str(torch.get_num_threads()))
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
        try:
            return main(["train", *arguments])
        except Exception:
            traceback.print_exc()
            return 1
        finally:
            sys.stdout.flush()


def warm_up() -> None:
    """Start the process that jobs are forked from. It imports Lightning once, and never touches a device."""
    multiprocessing.set_forkserver_preload(PRELOAD)
    before = dict(os.environ)
    os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), PYTHONSAFEPATH="1")  # the same tdtrain as here
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # or Ctrl-C breaks its imports with a traceback
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)
        _set_environment(before)


class LocalPool:
    """`gpus` are values for `CUDA_VISIBLE_DEVICES`, which the slots take by turns."""

    def __init__(self, slots: int, threads: int, gpus: list[str]) -> None:
        self.slots, self.threads, self.gpus = slots, threads, gpus
        self.jobs: dict[int, tuple[Run, Path, BaseProcess]] = {}

    def start(self, run: Run, arguments: list[str], folder: Path) -> None:
        slot = min(set(range(self.slots)) - self.jobs.keys())
        gpu = {"CUDA_VISIBLE_DEVICES": self.gpus[slot % len(self.gpus)]} if self.gpus else {}
        process = multiprocessing.get_context("forkserver").Process(
            target=_job, args=(arguments, folder, os.environ | gpu, self.threads)
        )
        process.start()
        self.jobs[slot] = run, folder, process

    def ended(self) -> dict[Run, int]:
        statuses = {}
        for slot, (run, _, process) in list(self.jobs.items()):
            if (code := process.exitcode) is not None:
                statuses[run] = code if code >= 0 else 128 - code
                del self.jobs[slot]
        return statuses

    def stop(self) -> None:
        for _, _, process in self.jobs.values():
            with suppress(ProcessLookupError):
                process.terminate()
        for _, folder, process in self.jobs.values():
            process.join()
            with _turn(folder):  # join returns early if the signal also ended the fork server
                pass
        self.jobs.clear()


def _job(arguments: list[str], folder: Path, environment: dict[str, str], threads: int) -> None:
    def follow_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(128 + signal.SIGKILL)

    for number in (signal.SIGINT, signal.SIGTERM):  # until there is work to save
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=follow_parent, daemon=True).start()
    _set_environment(environment)
    torch.set_num_threads(threads)
    sys.exit(train_logged(arguments, folder))


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Wait for any job that an earlier attempt left at work on this run."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".job.lock").open("a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
