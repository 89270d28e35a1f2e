"""One run on each of its processes, from its folder's lock to its result."""

import os
import secrets
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar

from tdtrain.config.architecture import Architecture
from tdtrain.config.build import build_task, with_task_defaults
from tdtrain.config.devices import device_names
from tdtrain.config.schema import Config, WandbConfig
from tdtrain.costs.estimate import check_memory
from tdtrain.data.datamodule import LatticeDataModule
from tdtrain.data.evaluator import SplitBatches, predicting, score_split
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.task import Split, Task
from tdtrain.distributed import DistInfo
from tdtrain.errors import Interrupted, UsageError
from tdtrain.figures.curves import curves_figure
from tdtrain.figures.style import save_figure
from tdtrain.files import write_bytes, write_csv, write_json
from tdtrain.ops.library import kernels_in_use
from tdtrain.processes import SignalFlag
from tdtrain.runs.folder import RESULT_FORMAT, RunFolder, locked, write_arrays
from tdtrain.runs.provenance import environment
from tdtrain.runs.resume import keep_result, run_status
from tdtrain.runs.transfer import choose_architecture, starting_model
from tdtrain.terminal import say, say_facts
from tdtrain.training.advice import advise, trend
from tdtrain.training.callbacks import ExactResume, GlobalLossCount, StopOnSignal
from tdtrain.training.loggers import SafeWandbLogger, build_loggers
from tdtrain.training.module import LatticeModule
from tdtrain.training.process_group import joined
from tdtrain.training.progress import BestWeights, History, MetricsCSV, StepBar
from tdtrain.training.refit import refit
from tdtrain.training.throughput import Throughput
from tdtrain.training.trainer import build_trainer, own_callbacks, trainer_globals


def fit(config: Config, digests: dict[str, str]) -> Path:
    """Train, test and write the run folder. `config` has its `out`, and no `auto` left."""
    with ExitStack() as stack:
        stack.enter_context(trainer_globals(config.trainer.tf32))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.enable_grad())
        place = DistInfo.detect()
        peers = stack.enter_context(joined(torch.device(device_names(config.trainer)[place.local_rank])))
        bare = build_trainer(config, [], [])  # finds a mistake in trainer.* before the data is read
        strategy = bare.strategy
        config = config.changed(out=peers.from_first(config.out))
        folder, task = RunFolder(str(config.out)), build_task(config)
        if folder.has_work:
            task = task.resuming(folder.description())
        elif config.init_from:
            task = task.starting_from(RunFolder(config.init_from).description())
        config = with_task_defaults(config, task)
        architecture, model = _starting_model(config, task, folder, place)
        config = config if folder.has_work else architecture.recorded_in(config)
        module = LatticeModule._for_config(config, model, architecture, task.objective)
        data = LatticeDataModule(task, config.batch_size, seed=config.seed, num_workers=config.num_workers)
        limits = _limits(bare, task, config.batch_size)
        users_callbacks, loggers = own_callbacks(config), build_loggers(config, folder.path)

        kernels = kernels_in_use() if strategy.root_device.type == "cpu" else None
        status = (
            _open_folder(config, digests, kernels, task, architecture, stack) if place.rank == 0 else None
        )
        if (status := peers.from_first(status)) == "finished":
            return folder.path
        wandb = (
            SafeWandbLogger(config.logger, folder.path) if isinstance(config.logger, WandbConfig) else None
        )
        csv = MetricsCSV(folder.metrics, History())
        saves = config.trainer.options.get("enable_checkpointing", True)
        callbacks = [
            StopOnSignal(),
            BestWeights(csv, config.early_stopping.patience, config.batch_size, limits["val"]),
            ExactResume(folder.checkpoint if saves else None, config.checkpoint.every_n_steps, config.seed),
            GlobalLossCount(),
            *users_callbacks,
        ]
        if others := [*loggers, *filter(None, [wandb])]:
            callbacks.append(Throughput(others))
        if config.trainer.enable_progress_bar and not any(
            isinstance(each, ProgressBar) for each in callbacks
        ):
            callbacks.append(StepBar(csv.history))
        trainer = build_trainer(config, callbacks, [*others, csv])
        flag = stack.enter_context(SignalFlag())  # from here on, a signal waits for W&B and for the result
        if wandb and place.rank == 0:
            wandb.trainer = trainer  # type: ignore[assignment]
            stack.enter_context(wandb.open(folder.record()["id"], config.plain()))
        for logger in loggers:
            logger.log_hyperparams(config.plain())
        if flag.signal and place.world == 1:
            raise Interrupted(flag.signal)
        _fit(
            trainer,
            module,
            data,
            folder.checkpoint if status != "new" and folder.checkpoint.exists() else None,
        )
        test_and_save(trainer, module, data, architecture, csv.history, folder, limits, wandb)
        peers.wait_for_first()
    return folder.path


def test_and_save(
    trainer: Trainer,
    module: LatticeModule,
    data: LatticeDataModule,
    architecture: Architecture,
    history: History,
    folder: RunFolder,
    limits: dict[Split, int],
    wandb: SafeWandbLogger | None,
) -> None:
    """Score the best weights beside the baselines. The weights are written first, and `result.json` last."""
    task, model, device = data.task, module.model, trainer.strategy.root_device
    assert isinstance(model, ScaledModel)
    if trainer.is_global_zero:
        folder.write_weights(history.best_weights)
    model.load_weights(history.best_weights)
    model.to(device).eval()
    with torch.compiler.set_stance("force_eager"):
        calibrated = task.calibrated(model.infer, data.batch_size) if limits["val"] else task
    if calibrated is not task and trainer.is_global_zero:
        folder.write_description(calibrated.description)
    task, objective, data.task = calibrated, calibrated.objective, calibrated
    predict, baselines = predicting(model, objective), task.baselines()
    scores = {
        split: score_split(
            data.split_batches(split), {"model": predict} | baselines, module.metrics, device, limit
        )
        for split, limit in limits.items()
    }
    with _advising_resume(module.config):
        refit_steps = refit(module.config, task, architecture, history.best_step, trainer.global_step)
    if not trainer.is_global_zero:
        return
    with torch.compiler.set_stance("force_eager"):
        findings = task.findings(predict, -(-data.batch_size // trainer.world_size))
    result: dict[str, Any] = {
        "format": RESULT_FORMAT,
        "steps": trainer.global_step,
        "best_step": history.best_step,
        "stopped_early": trainer.global_step < module.total_steps,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "seconds": round(history.seconds, 2),
        "metric": objective.metric,
        "higher_is_better": objective.higher_is_better,
        "val": scores["val"]["model"].metrics,
        "test": scores["test"]["model"].metrics | findings.test_metrics,
        "baselines": {name: {split: scores[split][name].metrics for split in scores} for name in baselines},
    }
    for name, metrics in findings.baseline_metrics.items():
        result["baselines"][name]["test"] |= metrics
    if found := trend(history.rows, objective.metric, objective.higher_is_better):
        result["trend"] = found
    result |= findings.facts | ({} if refit_steps is None else {"refit_steps": refit_steps})
    sizes = {split: (len(scores[split]["model"].per_sample.n), task.size(split)) for split in scores}
    if partial := {
        split: {"scored": scored, "samples": n} for split, (scored, n) in sizes.items() if scored < n
    }:
        result["partial"] = partial
    per_sample = {
        f"{split}/{name}": each.per_sample for split in scores for name, each in scores[split].items()
    }
    write_arrays(folder.scores, {key: torch.stack(tally).numpy() for key, tally in per_sample.items()})
    levels = {name: scores["val"][name].metrics[objective.metric] for name in baselines}
    figures = {
        "curves": curves_figure(history.rows, objective.metric, levels, history.best_step)
    } | findings.figures
    images = {name: folder.figures / f"{name}.png" for name in figures}
    for name, figure in figures.items():
        save_figure(figure, images[name])
    for name, gif in findings.animations.items():
        write_bytes(folder.figures / f"{name}.gif", gif)
    for name, table in findings.tables.items():
        write_csv(folder.tables / f"{name}.csv", table)
    for logger in trainer.loggers[:-1]:
        if logger is not wandb:
            logger.log_metrics(
                {f"test/{name}": each for name, each in result["test"].items()}, trainer.global_step
            )
            logger.finalize("success")
    if wandb:
        wandb.report(result, images, findings.tables)
        wandb.upload_model(
            [folder.weights, folder.record_file, folder.arrays, folder.config_file, *folder.code.glob("*")]
        )
    write_json(folder.result_file, result)


def _starting_model(
    config: Config, task: Task, folder: RunFolder, place: DistInfo
) -> tuple[Architecture, ScaledModel]:
    description, resumed = task.description, folder.has_work and folder.checkpoint.exists()
    architecture = (
        Architecture.choose(config, description) if resumed else choose_architecture(config, description)
    )
    if resumed and architecture.model is None:  # with the automatic choices of its own release
        stored = folder.record()["architecture"]["options"]
        architecture.options.update({key: stored[key] for key in ("patch", "n_layers", "trained_shape")})
    # The estimate counts every activation as kept, and needs a model that it can build at any size.
    if config.check_memory and architecture.is_built_in and not getattr(config.model, "freeze", False):
        device = torch.device(device_names(config.trainer)[place.local_rank])
        check_memory(
            description, architecture, -(-config.batch_size // place.world), device, config.trainer.precision
        )
    model = starting_model(config, description, architecture, resumed)
    if config.trainer.precision == "64-true":
        model.double()
    if not architecture.is_built_in:
        if not model.model.training:
            model.train()
        task.objective.output(model.infer, SplitBatches(task, "val", 2)[0])  # gives lazy layers their sizes
    say_facts(task.summary())
    advise(config, architecture, model)
    return architecture, model


def _open_folder(
    config: Config,
    digests: dict[str, str],
    kernels: str | None,
    task: Task,
    architecture: Architecture,
    stack: ExitStack,
) -> str:
    folder = RunFolder(str(config.out))
    stack.enter_context(locked(folder.path))
    status = run_status(folder, config, digests)
    if status == "finished":
        return status
    if status == "new":
        facts = {"id": _run_id(folder, config), "digests": digests, "cpu_kernels": kernels} | environment()
        folder.begin(facts, config.task.spec, task.description, architecture)
    if status == "extended":
        keep_result(folder)
    folder.write_config(config)
    say(f"{ {'new': 'Writing to', 'unfinished': 'Resuming', 'extended': 'Extending'}[status] } {folder.path}")
    return status


def _fit(trainer: Trainer, module: LatticeModule, data: LatticeDataModule, checkpoint: Path | None) -> None:
    with _advising_resume(module.config):
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)


@contextmanager
def _advising_resume(config: Config) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        raise Interrupted(
            stop.signal, f"{stop} To continue, run it again with out={config.out}", stop.is_agreed
        ) from None
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning's answer to one
            raise Interrupted(signal.SIGINT) from None
        raise


def _limits(trainer: Trainer, task: Task, batch_size: int) -> dict[Split, int]:
    """How many batches of each split are scored."""
    limits: dict[Split, Any] = {"val": trainer.limit_val_batches, "test": trainer.limit_test_batches}
    for split, limit in limits.items():
        whole = len(SplitBatches(task, split, batch_size))
        limits[split] = min(limit, whole) if isinstance(limit, int) else int(limit * whole)
        if limit and not limits[split]:
            raise UsageError(
                f"trainer.limit_{split}_batches={limit} leaves none of the {whole} batches. Raise it."
            )
    return limits


def _run_id(folder: RunFolder, config: Config) -> str:
    if "WANDB_SWEEP_ID" in os.environ and "WANDB_RUN_ID" in os.environ:  # a sweep's agent has made the run
        return os.environ["WANDB_RUN_ID"]
    killed_before_saving = folder.config_file.exists() and folder.config() == config.plain()
    return folder.record()["id"] if killed_before_saving else secrets.token_hex(4)
