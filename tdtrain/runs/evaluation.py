"""Scoring a finished run's model on a task's test split."""

from pathlib import Path
from typing import Any

from tdtrain.data.evaluator import SplitBatches, predicting, score_split
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.task import Forward, Task
from tdtrain.runs.folder import RESULT_FORMAT
from tdtrain.runs.team import Team


def evaluated(
    team: Team, task: Task, model: ScaledModel, metrics: dict[str, Any], batch_size: int, target: Path | None
) -> dict[str, Any]:
    """The scores, on each process. Every test prediction is written to `target`, if there is one."""

    def write(forward: Forward) -> None:
        assert target
        task.write_predictions(predicting(forward, task.objective), batch_size, target)

    if target:
        team.led(lambda shape: model, write)
    own, predict = team.task(task), predicting(model, task.objective)
    batches = SplitBatches(own, "test", batch_size, team.rank, team.world, team.group)
    scores = score_split(batches, {"model": predict} | own.baselines(), metrics, team.device)
    findings = own.findings(predict, -(-batch_size // team.world))
    test, further = scores.pop("model").metrics | findings.test_metrics, findings.baseline_metrics
    baselines = {name: {"test": score.metrics | further.get(name, {})} for name, score in scores.items()}
    return {"format": RESULT_FORMAT, "test": test, "baselines": baselines}
