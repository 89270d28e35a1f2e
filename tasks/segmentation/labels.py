"""A mask's values as labels, and which of them are the classes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tdtrain.errors import UsageError

from ..missing_codes import USUAL_CODES

UNLABELLED = np.iinfo(np.int32).min
MOST_CLASSES = 127
VOID = 255


def ignored_labels(given: int | Sequence[int] | None, names: Mapping[int, str]) -> list[int]:
    """Those given, or else the one that nnU-Net's `dataset.json` calls `ignore`."""
    if given is None:
        return [label for label, name in names.items() if name.lower() == "ignore"]
    return [given] if isinstance(given, int) else list(given)


def whole_labels(values: np.ndarray, ignore: Sequence[int], step: float, what: str) -> np.ndarray:
    """`UNLABELLED` where NaN or ignored. A file of multiples of `step` only comes near a label."""
    unlabelled = np.isin(values, ignore) if ignore else np.False_
    if values.dtype.kind == "f":
        rounded = values.round()
        unlabelled = np.isnan(values) | np.isin(rounded, ignore)
        with np.errstate(invalid="ignore"):
            is_label = (np.abs(values - rounded) < max(0.01, 0.51 * step)) & (np.abs(values) < -UNLABELLED)
        if not (is_label | unlabelled).all():
            raise UsageError(
                f"{what} holds fractions or huge values, such as {values[~(is_label | unlabelled)][0]:g}. "
                "Labels must be whole numbers: resample masks by their nearest neighbours."
            )
        values = np.where(unlabelled, 0, rounded).astype(np.int32)
    return np.where(unlabelled, np.int64(UNLABELLED), values) if unlabelled.any() else values


class LabelCount:
    """The labels of the training masks, and how far each forms regions."""

    def __init__(self) -> None:
        self.cells, self.inner_cells, self.booleans = Counter[int](), Counter[int](), set[int]()

    def add(self, mask: np.ndarray, source: object) -> set[int]:
        """Returns the labels of this mask."""
        cells = _counts(mask)
        if mask.dtype == bool:
            self.booleans.update(cells)
            return set(cells)
        self.cells.update(cells)
        if len(self.cells) > MOST_CLASSES:
            raise UsageError(
                f"With {source}, the masks hold over {MOST_CLASSES} different values. They must be classes: "
                "not edges that were smoothed or compressed, and not a number for each object."
            )
        run = mask[..., 1:-1]
        self.inner_cells.update(_counts(run[(run == mask[..., :-2]) & (run == mask[..., 2:])]))
        return set(cells)

    def classes(self, trusted: Collection[int] | None) -> list[int]:
        """What looks like no class is refused, unless it is `trusted`. None trusts all."""
        labels = set(self.cells)
        labels |= self.booleans - {1} if len(labels - {0}) == 1 else self.booleans  # true may be a lone 255
        if len(labels) < 2:
            raise UsageError(
                f"The training masks hold only {sorted(labels)}, so there is nothing to tell apart."
            )
        *others, top = classes = sorted(labels)
        if classes[0] < 0:
            raise UsageError(
                f"The masks hold the label {classes[0]}. If it marks unlabelled cells, set task.ignore to it."
            )
        if trusted is None or labels <= set(trusted):
            return classes
        specks = [label for label, count in self.cells.items() if self.inner_cells[label] < count / 2]
        are_many = len(labels) / 2 <= len(specks) < len(labels) and (len(labels) > 4 or top - 1 in specks)
        if are_many and top > 2 * len(labels):  # classes would be numbered in a row
            raise UsageError(
                f"Of the masks' {len(labels)} values, {len(specks)} are only specks and edges, such as "
                f"{', '.join(map(str, sorted(specks)[:4]))}. JPEG compression and smooth resizing do that. "
                "Threshold the masks, or export them again. If each value is a class, set task.ignore=[]."
            )
        if len(others) > 1 and others[-1] < 64 and (top == VOID or (top > VOID and top in USUAL_CODES)):
            raise UsageError(
                f"The masks hold {top} beside the labels {others}. If it marks unlabelled cells, set "
                f"task.ignore={top}. If it is a class, set task.ignore=[]."
            )
        return classes


def _counts(labels: np.ndarray) -> dict[int, int]:
    found = zip(*np.unique(labels, return_counts=True), strict=True)
    return {int(label): int(count) for label, count in found if int(label) != UNLABELLED}
