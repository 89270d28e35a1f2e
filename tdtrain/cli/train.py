"""`tdtrain train`, as a Hydra application. Each job is one call of `tdtrain.train`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from tdtrain import api
from tdtrain.cli.command_line import CommandLine
from tdtrain.config.composer import SHIPPED, short_errors
from tdtrain.config.keys import AUTO
from tdtrain.config.naming import new_folder
from tdtrain.config.overrides import as_argument
from tdtrain.config.request import Request
from tdtrain.distributed import DistInfo
from tdtrain.errors import Interrupted, UsageError
from tdtrain.processes import call_in_workers
from tdtrain.terminal import printing

USUAL_SWEEP_FOLDER = "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}"  # Hydra's


class _PastHydra(BaseException):
    """Carries an error that Hydra must not catch: it would go on with a sweep, or add to the message."""


def main(arguments: list[str]) -> None:
    line = CommandLine(arguments)
    flags, lines, outs_differ = line.flags, line.typed, False
    launching: AbstractContextManager[None] = nullcontext()
    if not (flags.shell_completion or flags.hydra_help):
        lines = line.for_hydra(line.typed, line.is_sweep)
    if flags.cfg in ("job", "all"):
        return _show(line, lines)
    starts_jobs = not (flags.shell_completion or flags.hydra_help or flags.cfg or flags.info)
    if starts_jobs and (line.is_sweep or line.has_own_files):  # a file may ask for a sweep
        config = line.composer.compose(lines, RunMode.MULTIRUN)
        if line.is_sweep or config.hydra.mode == RunMode.MULTIRUN:
            lines, outs_differ = _for_sweep(line, lines, config)
            if config.hydra.launcher._target_.endswith(".SlurmLauncher"):
                from tdtrain.slurm import REQUEUES, submitting

                launching = submitting()
                if not config.hydra.launcher.max_num_timeout:
                    lines = [f"hydra.launcher.max_num_timeout={REQUEUES}", *lines]
    if starts_jobs and any(word.startswith("out=") for word in line.typed):  # it wins over hydra.run.dir
        lines = [*lines, "hydra.run.dir=${run_folder:}"]
    words = [word for word in arguments if word not in line.typed]
    with launching, _handing_to_hydra([*words, *lines]), short_errors():
        try:
            hydra.main(SHIPPED, "train", version_base="1.3")(lambda config: _job(line, outs_differ, config))()
        except _PastHydra as stop:
            raise stop.args[0] from None
    return None


def _job(line: CommandLine, outs_differ: bool, config: DictConfig) -> float | None:
    """Returns the validation score, negated if the sweeper's direction would make it worse."""
    state = HydraConfig.get()
    is_sweep, made = state.mode == RunMode.MULTIRUN, Path(state.runtime.output_dir)
    searchpath = [override for override in state.overrides.hydra if "searchpath" in override]
    keywords = line.keywords([*state.overrides.task, *searchpath], config)
    folder, out = made, Path(keywords["out"]).expanduser() if _is_named(keywords.get("out")) else None
    if out:
        folder = Path(state.runtime.cwd, out, str(state.sweep.subdir) if is_sweep and not outs_differ else "")
    is_nearby = folder.is_relative_to(Path.cwd()) and not (out and out.is_absolute())
    train = partial(_train, keywords | {"out": str(folder.relative_to(Path.cwd()) if is_nearby else folder)})
    if state.runtime.cwd not in sys.path:
        sys.path.append(state.runtime.cwd)
    try:
        with printing():  # a sweep's job gets a fresh process, which no earlier job has touched
            result = call_in_workers(train, [{}]) if is_sweep and not DistInfo.detect().launcher else train()
    except Interrupted as stop:
        raise _PastHydra(stop) from None
    except UsageError as error:
        if not is_sweep:
            raise _PastHydra(error) from None  # or Hydra would print every override before it
        print(f"Job {state.job.num} failed: {error}", file=sys.stderr)
        raise
    finally:
        with suppress(OSError):
            made.rmdir()  # if Hydra made it for nothing
    if not result or (score := result["val"].get(result["metric"])) is None:
        return None
    maximises = "maximize" in str(OmegaConf.select(state, "sweeper.direction"))  # type: ignore[arg-type]
    return score if maximises == result["higher_is_better"] else -score


def _train(keywords: dict[str, Any]) -> dict[str, Any] | None:
    run = api.train(**keywords)
    return None if DistInfo.detect().rank else run.result


def _show(line: CommandLine, lines: list[str]) -> None:
    """Hydra's own --cfg knows nothing of the defaults that follow from other keys, or of a stored run."""
    composed = line.composer.compose(lines)
    config = api.planned(Request(line.keywords(lines, composed)), allow_missing=True)
    shown: Any = config.shown()
    if line.flags.cfg == "all":
        shown = {"hydra": OmegaConf.to_container(composed.hydra)} | shown
    if package := line.flags.package:
        for key in package.split(".") if package != "_global_" else ():
            if not isinstance(shown, dict) or key not in shown:
                raise UsageError(f"The config has no {package}.")
            shown = shown[key]
        print(f"# @package {package}")
    print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")


def _for_sweep(line: CommandLine, lines: list[str], config: DictConfig) -> tuple[list[str], bool]:
    """A mistake in any job stops all, at once. Jobs go under `out`, unless each has one of its own."""
    if DistInfo.detect().launcher:
        raise UsageError("-m cannot run under torchrun or srun. Use trainer.devices=N, or submit each job.")
    if jobs := line.jobs(lines):
        outs = [Request(line.keywords(job)).config(allow_missing=True).out for job in jobs]
    else:
        outs = [config.out if _is_named(config.out) else None]
    if None not in outs and len(set(outs)) == 1:
        lines = [*lines, f"hydra.sweep.dir={_as_folder(outs[0])}"]
    elif OmegaConf.to_container(config.hydra.sweep)["dir"] == USUAL_SWEEP_FOLDER:  # type: ignore[index, call-overload]
        lines = [*lines, f"hydra.sweep.dir={new_folder('sweep')}"]
    if not any("hydra_logging" in override for override in lines):
        lines = [*lines, "hydra/hydra_logging=default"]  # the launcher's and the sweeper's messages
    return lines, None not in outs and len(set(outs)) == len(outs) > 1


@contextmanager
def _handing_to_hydra(arguments: list[str]) -> Iterator[None]:
    """`hydra.main` reads `sys.argv`, and without HYDRA_FULL_ERROR it turns every error into exit status 1."""
    typed, sys.argv = sys.argv, [sys.argv[0], *arguments]
    handlers, logging.root.handlers = logging.root.handlers, [*logging.root.handlers]  # Hydra adds to them
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv, logging.root.handlers = typed, handlers


def _is_named(out: Any) -> bool:
    return out not in (None, "", AUTO)


def _as_folder(path: Any) -> str:
    return as_argument(str(Path(path).expanduser()))
