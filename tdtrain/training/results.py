"""After training: the best weights, their scores beside the baselines', and the figures."""

from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from tdtrain.data.datamodule import lattice_group
from tdtrain.data.evaluator import Score, predicting, score_split
from tdtrain.data.scaled_model import ScaledModel, load_weights, weights_of
from tdtrain.data.task import Findings, Split
from tdtrain.figures.curves import curves_figure
from tdtrain.figures.style import save_figure
from tdtrain.files import write_bytes, write_csv, write_json
from tdtrain.runs.folder import RESULT_FORMAT, write_arrays
from tdtrain.training.advice import trend
from tdtrain.training.attempt import Attempt
from tdtrain.training.best_weights import FIRST_LOADER, BestWeights, bare_name, logged_values
from tdtrain.training.module import LatticeModule
from tdtrain.training.refit import refit

Scores = dict[Split, dict[str, Score]]
"""By split, those of the `model` and of each baseline."""


def take_best_weights(attempt: Attempt, trainer: Trainer) -> None:
    """Put them in the module and write them. The task may calibrate itself on their validation errors."""
    best, folder, module = attempt.best, attempt.folder, attempt.best.module
    if attempt.peers.from_first(best.has_unjudged_weights(trainer)):
        attempt.seed_data()
        best.judge_last(trainer, folder.checkpoint)
    # The processes' running statistics may differ.
    load_weights(best.network, attempt.peers.from_first(best.history.best_weights))
    if isinstance(module, LatticeModule):
        module.adopt_average()
    if trainer.is_global_zero:
        network = best.model.model if isinstance(best.model, ScaledModel) else best.model
        folder.write_weights(weights_of(module if network is None else network))
        if network is not None and attempt.config.module:
            folder.write_weights(weights_of(module), folder.module_weights)
    if not best.scores_itself and best.limits["val"]:
        _calibrate(attempt, trainer)
    attempt.seed_data()


def can_test(trainer: Trainer) -> bool:
    module, sources = trainer.lightning_module, (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    has_loader = any(is_overridden("test_dataloader", source) for source in sources)
    return has_loader and is_overridden("test_step", module) and bool(trainer.limit_test_batches)


def write(attempt: Attempt, trainer: Trainer) -> None:
    """`result.json` is written last, and by the first process."""
    was_tested, architecture = can_test(trainer), attempt.architecture
    best, history = attempt.best, attempt.best.history
    best_row = next((row for row in history.rows if row["step"] == history.best_step), {})
    metric = attempt.config.monitor and bare_name(attempt.config.monitor)
    logged = logged_values(trainer.callback_metrics if was_tested else {})
    scores = {} if best.scores_itself else _task_scores(best, trainer, was_tested)
    steps, refit_steps = trainer.global_step, None
    if scores and architecture and best.task:
        refit_steps = refit(attempt.config, best.task, architecture, history.best_step, steps)
    if not trainer.is_global_zero:
        group = lattice_group(trainer)  # the first process cannot run its model without its own
        if scores and group is not None and trainer.global_rank < group.size():
            _findings(attempt, trainer)
        return
    result: dict[str, Any] = {
        "format": RESULT_FORMAT,
        "steps": steps,
        "best_step": history.best_step,
        "stopped_early": best.stopped_early(trainer),
        "parameters": sum(weight.numel() for weight in best.network.parameters()),
        "seconds": round(history.seconds, 2),
        "metric": metric,
        "higher_is_better": attempt.config.monitor_mode == "max",
        "val": _by_bare_name(best.of_validation(best_row), metric),
        "test": _by_bare_name(logged, metric),
        "baselines": {},
    }
    findings = _with_task_scores(result, attempt, trainer, scores) if scores else Findings()
    chose_weights = not best.scores_itself and attempt.config.keep_weights == "best"
    if chose_weights and (found := trend(history.rows, result["metric"], result["higher_is_better"])):
        result["trend"] = found
    result |= findings.facts | ({} if refit_steps is None else {"refit_steps": refit_steps})
    _publish(attempt, trainer, result, findings, already_logged=set(logged))
    write_json(attempt.folder.result_file, result)


def _by_bare_name(logged: dict[str, float], metric: str | None) -> dict[str, float]:
    """Of several loaders, the first one's score is the run's."""
    values = {bare_name(name): value for name, value in logged.items()}
    first = values.get(f"{metric}{FIRST_LOADER}")
    return values if first is None else {str(metric): first} | values


def _calibrate(attempt: Attempt, trainer: Trainer) -> None:
    best, module = attempt.best, attempt.best.module.to(trainer.strategy.root_device)
    assert best.task and best.predictor
    with torch.compiler.set_stance("force_eager"):
        calibrated = best.task.calibrated(best.predictor.infer, attempt.config.batch_size)
    if calibrated is not best.task:
        best.task = trainer.datamodule.task = calibrated  # type: ignore[attr-defined]
        if isinstance(module, LatticeModule):
            module.objective = calibrated.objective
        if trainer.is_global_zero:
            attempt.folder.write_description(calibrated.description)


def _task_scores(best: BestWeights, trainer: Trainer, was_tested: bool) -> Scores:
    """All processes share the work. The model's test scores come from `trainer.test`, where they can."""
    assert best.task
    data: Any = trainer.datamodule  # type: ignore[attr-defined]
    device, scores = trainer.strategy.root_device, Scores()
    best.module.to(device)
    tested = best.module.scores if was_tested and isinstance(best.module, LatticeModule) else None
    predictors = {"model": predicting(best.predictor, best.task.objective)} | data.own_task.baselines()
    for split, limit in best.limits.items():
        known = {"model": tested} if tested and split == "test" else {}
        unknown = {name: predict for name, predict in predictors.items() if name not in known}
        scores[split] = known | score_split(data.split_batches(split), unknown, best.metrics, device, limit)
    return scores


def _findings(attempt: Attempt, trainer: Trainer) -> Findings:
    task = trainer.datamodule.own_task  # type: ignore[attr-defined]
    with torch.compiler.set_stance("force_eager"):
        predict = predicting(attempt.best.predictor, task.objective)
        return task.findings(predict, -(-attempt.config.batch_size // trainer.world_size))


def _with_task_scores(result: dict[str, Any], attempt: Attempt, trainer: Trainer, scores: Scores) -> Findings:
    task, findings = attempt.best.task, _findings(attempt, trainer)
    assert task
    result |= {"metric": task.objective.metric, "higher_is_better": task.objective.higher_is_better}
    for split, by_name in scores.items():
        own = by_name["model"].metrics | (findings.test_metrics if split == "test" else {})
        result[split] = own | {
            name: value for name, value in result[split].items() if name not in {*own, "loss"}
        }
    for name in list(scores["test"])[1:]:
        result["baselines"][name] = {split: scores[split][name].metrics for split in scores}
        result["baselines"][name]["test"] |= findings.baseline_metrics.get(name, {})
    sizes = {split: (len(scores[split]["model"].per_sample.n), task.size(split)) for split in scores}
    if partial := {
        split: {"scored": scored, "samples": n} for split, (scored, n) in sizes.items() if scored < n
    }:
        result["partial"] = partial
    tallies = {
        f"{split}/{name}": score.per_sample for split in scores for name, score in scores[split].items()
    }
    write_arrays(attempt.folder.scores, {key: torch.stack(tally).numpy() for key, tally in tallies.items()})
    return findings


def _publish(
    attempt: Attempt, trainer: Trainer, result: dict[str, Any], findings: Findings, already_logged: set[str]
) -> None:
    """The figures and tables go to the folder, and with the scores to the loggers."""
    folder, best, metric = attempt.folder, attempt.best, result["metric"] or "loss"
    levels = {name: scores["val"][metric] for name, scores in result["baselines"].items()}
    rows = [  # the figure knows one spelling
        row | {f"val/{name}": value for name, value in _by_bare_name(best.of_validation(row), metric).items()}
        for row in best.history.rows
    ]
    figures = {"curves": curves_figure(rows, metric, levels, best.history.best_step)} | findings.figures
    images = {name: folder.figures / f"{name}.png" for name in figures}
    for name, figure in figures.items():
        save_figure(figure, images[name])
    for name, gif in findings.animations.items():
        write_bytes(folder.figures / f"{name}.gif", gif)
    for name, table in findings.tables.items():
        write_csv(folder.tables / f"{name}.csv", table)
    logged = set(map(bare_name, already_logged))
    further = {f"test/{name}": value for name, value in result["test"].items() if name not in logged}
    for logger in attempt.own_loggers:
        if further:
            logger.log_metrics(further, trainer.global_step)
        logger.finalize("success")
    if attempt.wandb:
        attempt.wandb.report(result, images, findings.tables)
        needed = (
            folder.weights,
            folder.module_weights,
            folder.record_file,
            folder.arrays,
            folder.config_file,
        )
        attempt.wandb.upload_model([*filter(Path.exists, needed), *folder.code.glob("*")])
