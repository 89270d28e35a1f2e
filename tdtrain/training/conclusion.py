"""Testing the best weights, and writing what a finished run holds."""

import torch

from tdtrain.data.task import Split, Task
from tdtrain.figures.curves import curves_figure
from tdtrain.figures.style import save_figure
from tdtrain.files import write_csv, write_json
from tdtrain.training.display import say, show_result
from tdtrain.training.folder import FORMAT, write_arrays
from tdtrain.training.predictor import Predictor
from tdtrain.training.scoring import Place, Score, Scorer, predicting
from tdtrain.training.supervisor import Supervisor


def conclude(task: Task, predictor: Predictor, supervisor: Supervisor, steps: int, place: Place) -> None:
    history, folder, settings, objective = (
        supervisor.history,
        supervisor.folder,
        supervisor.settings,
        task.objective,
    )
    predictor.model.load_state_dict(history.best_weights)
    predict, baselines = predicting(predictor.to(place.device).eval(), objective), task.baselines()
    with torch.compiler.set_stance("force_eager"):
        scores: dict[Split, dict[str, Score]] = {
            "val": supervisor.validation.score({"model": predict} | baselines),
            "test": Scorer(task, "test", settings.batch_size, place).score({"model": predict} | baselines),
        }
        if place.rank:
            return
        findings = task.findings(predict, -(-settings.batch_size // place.world))

    def metrics(name: str) -> dict[str, dict[str, float]]:
        return {split: by_name[name].metrics for split, by_name in scores.items()}

    result = {
        "format": FORMAT,
        "steps": steps,
        "best_step": history.best_step,
        "parameters": sum(parameter.numel() for parameter in predictor.parameters()),
        "seconds": round(history.seconds, 2),
        "metric": objective.metric,
        "higher_is_better": objective.higher_is_better,
        "val": scores["val"]["model"].metrics,
        "test": scores["test"]["model"].metrics | findings.test_metrics,
        "baselines": {name: metrics(name) for name in baselines},
    }
    folder.write_weights(history.best_weights)
    per_sample = {
        f"{split}/{name}": score.per_sample for split in scores for name, score in scores[split].items()
    }
    write_arrays(folder.scores, {key: torch.stack(tally).numpy() for key, tally in per_sample.items()})
    levels = {name: scores["val"][name].metrics[objective.metric] for name in baselines}
    figures = {
        "curves": curves_figure(history.rows, objective.metric, levels, history.best_step)
    } | findings.figures
    images = {name: folder.figures / f"{name}.png" for name in figures}
    for name, figure in figures.items():
        save_figure(figure, images[name])
    for name, table in findings.tables.items():
        write_csv(folder.tables / f"{name}.csv", table)
    supervisor.tracker.report(result, images, findings.tables)
    if settings.logger.log_model:
        loadable = [folder.weights, folder.record_file, folder.arrays, folder.config_file]
        supervisor.tracker.upload_model(folder.path, [*loadable, *folder.path.glob("code/*.py")])
    write_json(folder.result_file, result)
    show_result(result)
    say(f"Tested the weights of step {history.best_step}. Scores, weights and figures are in {folder.path}")
