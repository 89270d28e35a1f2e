"""How each class fares on the test split, which accuracy hides when a class is rare."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tdtrain.data.task import Findings, Predict, Task
from tdtrain.errors import note

MOST_SHOWN = 30  # classes in the confusion matrix
POOR_RECALL = 0.25
NAMED = 3


def add_class_scores(
    findings: Findings, task: Task, predict: Predict, batch_size: int, classes: Sequence[Any]
) -> None:
    """A row for each class, and the confusion matrix. Classes that the model hardly finds get a note."""
    import pandas as pd

    from tdtrain.figures.confusion import confusion_figure

    counts, pairs = torch.zeros(3, len(classes), dtype=torch.int64), []
    for batch in task.batches("test", batch_size):
        true, guessed = batch.y[batch.y >= 0], predict(batch).argmax(-1)[batch.y >= 0]
        for row, labels in zip(counts, (true, guessed, true[true == guessed]), strict=True):
            row += batch.slabs.summed(labels.bincount(minlength=len(classes))[: len(classes)])
        pairs.append(torch.stack([true, guessed]).unique(dim=1, return_counts=True))
    targets, predicted, found = counts.numpy()
    # Of many classes, those with the most errors. One more row and column gather the rest.
    shown = np.sort(np.argsort(found - targets, kind="stable")[:MOST_SHOWN])
    places = torch.full((len(classes) + 1,), len(shown))
    places[shown], matrix = torch.arange(len(shown)), torch.zeros(len(shown) + 1, len(shown) + 1).long()
    for pair, count in pairs:
        matrix.index_put_(tuple(places[pair.clamp(max=len(classes))]), count, accumulate=True)
    names = [*(classes[i] for i in shown), *["all others"] * (len(shown) < len(classes))]
    matrix = batch.slabs.summed(matrix)[: len(names), : len(names)]
    findings.figures["confusion"] = confusion_figure(matrix.numpy(), names)
    table = pd.DataFrame({"class": classes, "targets": targets, "predicted": predicted, "found": found})
    table = table.assign(recall=table.found / table.targets, precision=table.found / table.predicted)
    if missed := table[table.recall < POOR_RECALL].sort_values("recall").to_dict("records"):
        total = targets.sum()
        more = f"; {len(missed) - NAMED:,} more classes fare little better" if len(missed) > NAMED else ""
        note(
            f"On the test split {'; '.join(_missed(row, total) for row in missed[:NAMED])}{more}. Accuracy "
            f"hides this: it is {found.sum() / total:.3f}, and always answering the commonest class "
            f"scores {targets.max() / total:.3f}."
        )
    findings.tables["classes"] = table


def _missed(row: dict[Any, Any], total: int) -> str:
    size = f"{row['targets']:,} target(s) ({row['targets'] / total:.1%})"
    fate = f"is found {row['found']:,} time(s)" if row["predicted"] else "is never predicted"
    return f"the class {row['class']!r}, with {size}, {fate}"
