"""How each class fares on the test split, which accuracy hides when a class is rare."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from tdtrain.data.task import Predict, Task
from tdtrain.errors import note

if TYPE_CHECKING:
    import pandas as pd

POOR_RECALL = 0.25
NAMED = 3


def class_scores(task: Task, predict: Predict, batch_size: int, classes: Sequence[Any]) -> "pd.DataFrame":
    """A row for each class. Those that the model hardly finds get a note."""
    import pandas as pd

    counts = torch.zeros(3, len(classes), dtype=torch.int64)
    for batch in task.batches("test", batch_size):
        true, guessed = batch.y[batch.y >= 0], predict(batch).argmax(-1)[batch.y >= 0]
        for row, labels in zip(counts, (true, guessed, true[true == guessed]), strict=True):
            row += batch.slabs.summed(labels.bincount(minlength=len(classes))[: len(classes)])
    targets, predicted, found = counts.numpy()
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
    return table


def _missed(row: dict[Any, Any], total: int) -> str:
    size = f"{row['targets']:,} target(s) ({row['targets'] / total:.1%})"
    fate = f"is found {row['found']:,} time(s)" if row["predicted"] else "is never predicted"
    return f"the class {row['class']!r}, with {size}, {fate}"
