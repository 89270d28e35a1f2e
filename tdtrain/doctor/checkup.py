"""Running the checks, each in a process of its own, so that a crash or a hang is a finding too."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError
from tdtrain.processes import Worker, pack
from tdtrain.terminal import log

QUIET = {"OMP_NUM_THREADS": "1", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}


class Finding(NamedTuple):
    check: str
    result: Literal["", "ok", "note", "FAILED"]
    """Empty for a plain fact."""
    detail: str


def checkup(folder: Path, seconds: float) -> list[Finding]:
    """Files are tried in a scratch folder inside `folder`. What has not ended after `seconds` has failed."""
    if launcher := DistInfo.detect().launcher:
        raise UsageError(f"doctor starts its own processes. Under {launcher}, run it as one task.")
    made = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=".doctor-", dir=folder, ignore_cleanup_errors=True) as scratch:
            checks = {
                "this machine": partial(_call, "machine", "check_machine", Path(scratch)),
                "mixers": partial(_call, "numerics", "check_mixers"),
                "routes": partial(_call, "routes", "check_routes"),
                "presets": partial(_call, "training", "check_presets", Path(scratch)),
                "kill and resume": partial(_call, "training", "check_resume", Path(scratch)),
            }
            return _side_by_side(checks, seconds)
    finally:
        for parent in made:
            if not any(parent.iterdir()):
                parent.rmdir()


def attempt(check: str, test: Callable[[], Finding]) -> Finding:
    try:
        return test()
    except Exception as error:
        return failure(check, error)


def failure(check: str, error: BaseException) -> Finding:
    return Finding(check, "FAILED", " ".join(f"{type(error).__name__}: {error}".split())[:300])


def _side_by_side(checks: Mapping[str, Callable[[], list[Finding]]], seconds: float) -> list[Finding]:
    deadline, findings = time.monotonic() + seconds, list[Finding]()
    workers = {name: Worker(QUIET) for name in checks}
    try:
        for name, worker in workers.items():
            worker.submit(pack(checks[name], prints=False))
        for name, worker in workers.items():
            while not worker.done() and time.monotonic() < deadline:
                time.sleep(0.05)
            late = TimeoutError(f"it had not ended after {seconds:g} s. On a busy machine, raise seconds=.")
            answer = worker.result() if worker.done() else late
            findings += [failure(name, answer)] if isinstance(answer, BaseException) else answer
    finally:
        for worker in workers.values():
            worker.process.kill()
            worker.close()
    return findings


def _call(module: str, function: str, *arguments: Any) -> list[Finding]:
    """By name, so that only the worker imports torch, and a broken installation is a finding."""
    check: Callable[..., Iterable[Finding]] = getattr(import_module(f"tdtrain.doctor.{module}"), function)
    log.addHandler(logging.NullHandler())  # the table says what there is to say
    return list(check(*arguments))
