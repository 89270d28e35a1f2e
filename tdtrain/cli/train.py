"""`tdtrain train`, as a Hydra application."""

import argparse
import logging
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from tdtrain import api
from tdtrain.cli.overrides import SHIPPED, Composer, parse, short_errors
from tdtrain.config.overrides import as_argument
from tdtrain.config.request import Request
from tdtrain.distributed import DistInfo
from tdtrain.errors import Interrupted, UsageError
from tdtrain.processes import call_in_workers
from tdtrain.terminal import printing, say, warn


class _PastHydra(BaseException):
    """Carries an error that Hydra must not catch: it would go on with a sweep, or add to the message."""


def main(arguments: list[str]) -> None:
    bare_cfg = "--cfg" in arguments and not {"job", "hydra", "all"} & set(arguments)
    flags = hydra_flags([word for word in arguments if not (bare_cfg and word in ("--cfg", "--resolve"))])
    composer = Composer(flags.config_dir, flags.config_name, flags.config_path)
    lines = flags.overrides
    if not (flags.shell_completion or flags.hydra_help):
        sweeps = flags.multirun or "hydra.mode=MULTIRUN" in arguments
        lines = composer.for_hydra(parse(flags.overrides, sweeps))
    if bare_cfg:
        config = Request(composer.keywords(lines, composer.compose(lines))).config(allow_missing=True)
        return print(yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True), end="")
    out_is_distinct, launching = False, ExitStack()
    if not (flags.shell_completion or flags.hydra_help or flags.cfg or flags.info):
        config = composer.compose(lines, RunMode.MULTIRUN)
        if flags.multirun or config.hydra.mode == RunMode.MULTIRUN:
            lines, out_is_distinct = _for_sweep(composer, lines, config)
            if config.hydra.launcher._target_.endswith(".SlurmLauncher"):
                from tdtrain.slurm import REQUEUES, submitting

                launching.enter_context(submitting())
                if not config.hydra.launcher.max_num_timeout:
                    lines = [f"hydra.launcher.max_num_timeout={REQUEUES}", *lines]
        else:
            lines = _for_one_run(composer, lines, config)
    job = partial(_job, composer.arguments, out_is_distinct)
    words = [sys.argv[0], *(word for word in arguments if word not in flags.overrides), *lines]
    with (
        launching,
        patch.object(sys, "argv", words),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        patch.object(logging.root, "handlers", [*logging.root.handlers]),  # Hydra adds to them
        short_errors(),
    ):
        try:
            hydra.main(SHIPPED, "train", version_base="1.3")(lambda config: job(config))()
        except _PastHydra as stop:
            raise stop.args[0] from None
    return None


def hydra_flags(arguments: list[str]) -> argparse.Namespace:
    parser = get_args_parser()

    def refuse(message: str) -> None:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See --help.")

    parser.error = refuse  # type: ignore[method-assign, assignment]
    return parser.parse_intermixed_args(arguments)


def train_and_print(keywords: dict[str, Any]) -> dict[str, Any]:
    from tdtrain.runs.scores import doubts, scores_text

    run = api.train(**keywords)
    if DistInfo.detect().rank:
        return {}
    result = run.result
    say(scores_text(result))
    for doubt in doubts(result):
        warn(doubt)
    say(f"Tested the weights of step {result['best_step']}. Scores, weights and figures are in {run.path}")
    return result


def _for_one_run(composer: Composer, lines: list[str], config: Any) -> list[str]:
    """Hydra's output folder is the run folder. `out` wins over `hydra.run.dir`."""
    if OmegaConf.is_interpolation(config, "out"):
        return [*lines, "hydra.run.dir=${out}"]
    if config.out is None and not _is_usual(config, "run"):
        return lines
    folder = config.out or api.new_run_folder(
        Request(composer.keywords(lines, config)).config(allow_missing=True)
    )
    return [*lines, f"hydra.run.dir={_as_folder(folder)}"]


def _for_sweep(composer: Composer, lines: list[str], config: Any) -> tuple[list[str], bool]:
    """A mistake in any job stops all, at once. Jobs go under `out`, unless each has one of its own."""
    if DistInfo.detect().launcher:
        raise UsageError("-m cannot run under torchrun or srun. Use trainer.devices=N, or submit each job.")
    outs, overrides = [], parse(lines, sweeps=True)
    if all(each.is_discrete_sweep() or not each.is_sweep_override() for each in overrides):
        for each in overrides:
            each.config_loader = composer.loader  # for glob()
        (jobs,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
        outs = [
            Request(composer.keywords(job, composer.compose(job))).config(allow_missing=True).out
            for job in jobs
        ]
    else:
        outs = [config.out]
    if None not in outs and len(set(outs)) == 1:
        lines = [*lines, f"hydra.sweep.dir={_as_folder(outs[0])}"]
    elif _is_usual(config, "sweep"):
        lines = [*lines, f"hydra.sweep.dir={api.new_folder('sweep')}"]
    if not any("hydra_logging" in line for line in lines):
        lines = [*lines, "hydra/hydra_logging=default"]  # the launcher's and the sweeper's messages
    return lines, None not in outs and len(set(outs)) == len(outs) > 1


def _as_folder(path: Any) -> str:
    return as_argument(str(Path(path).expanduser()))


def _is_usual(config: Any, kind: str) -> bool:
    usual = {"run": "outputs", "sweep": "multirun"}[kind] + "/${now:%Y-%m-%d}/${now:%H-%M-%S}"
    return bool(OmegaConf.to_container(config.hydra[kind])["dir"] == usual)  # type: ignore[index, call-overload]


def _job(where: tuple[Any, ...], out_is_distinct: bool, config: DictConfig) -> float | None:
    """Returns the validation score, negated if the sweeper's direction would make it worse."""
    state = HydraConfig.get()
    is_sweep, made = state.mode == RunMode.MULTIRUN, Path(state.runtime.output_dir)
    keywords = Composer(*where).keywords(
        [*state.overrides.task, *(line for line in state.overrides.hydra if "searchpath" in line)], config
    )
    folder = made
    if is_sweep and keywords.get("out"):
        folder = Path(
            state.runtime.cwd,
            Path(keywords["out"]).expanduser(),
            "" if out_is_distinct else str(state.sweep.subdir),
        )
    keywords["out"] = str(
        folder.relative_to(Path.cwd())
        if folder.is_relative_to(Path.cwd()) and not Path(keywords.get("out") or "").is_absolute()
        else folder
    )
    if state.runtime.cwd not in sys.path:
        sys.path.append(state.runtime.cwd)
    try:
        with printing():
            if (
                is_sweep and not DistInfo.detect().launcher
            ):  # a fresh process, which no earlier job has touched
                result = call_in_workers(partial(train_and_print, keywords), [{}])
            else:
                result = train_and_print(keywords)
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
    score = result and result["val"][result["metric"]]
    maximises = "maximize" in str(OmegaConf.select(state, "sweeper.direction"))  # type: ignore[arg-type]
    return (
        None
        if score is None or not result
        else score * (1 if maximises == result["higher_is_better"] else -1)
    )
