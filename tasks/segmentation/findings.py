"""Each test sample's and each class's scores, and overlays of the worst and the best."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from tdtrain.data import Batch
from tdtrain.data.task import Findings, Predict
from tdtrain.errors import note
from tdtrain.figures.style import literal, new_figure

from .objective import Overlap
from .preprocessing import nearest

SHOWN, LISTED_CLASSES, MOST_PIXELS = 6, 20, 256
OPACITY = 0.55
COLOURS = np.array(colormaps["tab20"].colors)[[*range(0, 20, 2), *range(1, 20, 2)]]  # type: ignore[attr-defined]


class Slice(NamedTuple):
    title: str
    image: np.ndarray
    true: np.ndarray
    predicted: np.ndarray


def segmentation_findings(
    predict: Predict,
    objective: Overlap,
    batches: Iterable[Batch],
    samples: Sequence[str],
    classes: Sequence[str],
) -> Findings:
    rows, slices = [], []
    for name, batch in zip(samples, batches, strict=True):
        logits = predict(batch)
        scores = {key: float(total / n) for key, (total, n) in objective.tally(logits, batch).items()}
        rows.append({"sample": name} | scores)
        slices.append(_fullest_slice(f"{name}\nDice {scores['dice']:.3f}", batch.x[0], batch.y[0], logits[0]))
    by_sample, labels = pd.DataFrame(rows), objective.labels[1:]
    by_class = pd.DataFrame(
        {"label": labels, "class": classes[1:]}
        | {kind: [by_sample[f"{kind}_{label}"].mean() for label in labels] for kind in ("dice", "iou")}
        | {"samples": [by_sample[f"dice_{label}"].count() for label in labels]}
    )
    if missed := by_class["class"][by_class.dice == 0].tolist():
        note(f"On the test split, the model never finds the class(es) {', '.join(missed[:SHOWN])}.")
    ranked = by_sample.dice.fillna(1).argsort(kind="stable").tolist()
    shown = [
        slices[ranked[i]] for i in sorted({round(i * (len(ranked) - 1) / (SHOWN - 1)) for i in range(SHOWN)})
    ]
    return Findings({"overlays": overlay_figure(shown, classes)}, {"samples": by_sample, "classes": by_class})


def overlay_figure(slices: Sequence[Slice], classes: Sequence[str]) -> Figure:
    """From the worst sample to the best. Cells that are not scored are white."""
    figure = new_figure(max(1.9 * len(slices), 5), 5)
    for column, shown in zip(figure.subplots(2, len(slices), squeeze=False).T, slices, strict=True):
        low, high = np.quantile(shown.image, [0.005, 0.995])
        picture = np.broadcast_to(
            ((shown.image - low) / (high - low or 1)).clip(0, 1), (*shown.true.shape, 3)
        )
        for axes, labels in zip(column, (shown.true, shown.predicted), strict=True):
            colours = np.where(labels[..., None] < 0, 1, COLOURS[(labels - 1) % len(COLOURS)])
            axes.imshow(
                picture + OPACITY * (labels != 0)[..., None] * (colours - picture), interpolation="nearest"
            )
            axes.set(xticks=[], yticks=[])
        column[0].set_title(literal(shown.title), fontsize="small")
    figure.axes[0].set_ylabel("truth")
    figure.axes[len(slices)].set_ylabel("prediction")
    named = classes[1 : 1 + LISTED_CLASSES]
    patches = [Patch(color=colour) for colour in COLOURS[: len(named)]]
    figure.legend(patches, [f" {literal(name)}" for name in named], loc="outside lower center", ncols=5)
    return figure


def _fullest_slice(title: str, x: Tensor, y: Tensor, logits: Tensor) -> Slice:
    """Of a volume, the plane that has the most foreground, among those across its shortest axis."""
    if y.ndim == 3:
        axis = int(np.argmin(y.shape))
        at = int((y > 0).movedim(axis, 0).flatten(1).sum(1).argmax())
        x = x.select(axis, at * x.shape[axis] // y.shape[axis])
        x, y, logits = (
            plane.transpose(0, 1).flip(0) for plane in (x, y.select(axis, at), logits.select(axis, at))
        )
    scale = min(MOST_PIXELS / max(x.shape[:2]), 1)
    shape = [max(round(length * scale), 1) for length in x.shape[:2]]
    image = x if x.shape[-1] == 3 else x[..., :1]
    true, predicted = (nearest(labels.numpy(), shape).astype(np.int8) for labels in (y, logits.argmax(-1)))
    return Slice(title, nearest(image.numpy(), (*shape, image.shape[-1])).copy(), true, predicted)
