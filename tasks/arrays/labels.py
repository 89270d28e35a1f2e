"""Stored labels as class indices, and back."""

from typing import Any

import numpy as np

from tdtrain.errors import UsageError, note

from ..missing_codes import is_code, unnamed_codes
from ..values import ValueRules
from .samples import Samples
from .values import chunks

MAX_CLASSES = 100_000
UNLABELLED = (-1, -100, "")  # as scikit-learn, PyTorch and a blank cell say it
VOID = 255  # as segmentation masks often do


def find_classes(sources: list[Samples]) -> list[Any]:
    found: set[Any] = set()
    for source in sources:
        for rows in chunks(source):
            y, labelled = _stored_labels(source, rows)
            found.update(np.unique(y[labelled]).tolist())
            if len(found) > MAX_CLASSES:
                raise UsageError(
                    f"y has more than the limit of {MAX_CLASSES:,} classes. Set task.kind=regression."
                )
    if len({isinstance(label, str) for label in found}) > 1:
        raise UsageError("y is text in one of task.path and task.test_path, and numbers in the other.")
    classes, rules = sorted(found), sources[0].rules
    if classes and rules.searches:
        classes = _without_placeholders(classes, rules, f"y in {sources[0].source}")
    if len(classes) < 2:
        raise UsageError(f"y has {len(classes)} class, and classification needs at least two.")
    return classes


def classes_at(source: Samples, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Indices into the sorted `classes`, with -1 where not scored."""
    y, labelled = _stored_labels(source, rows)
    index = classes.searchsorted(y).clip(max=len(classes) - 1)
    known = classes[index] == y
    if not known.all() and (unknown := labelled & ~known & ~is_code(y, UNLABELLED)).any():
        raise UsageError(
            f"y in {source.source} has the class {y[unknown][0].item()!r}, which the run never saw. "
            "To leave it unscored, add it to task.missing."
        )
    return np.where(labelled & known, index, -1)


def labels_of(index: np.ndarray, classes: list[Any]) -> np.ndarray:
    """The user's labels. The index -1 becomes what is no class: NaN, empty text or a negative integer."""
    if (index >= 0).all():
        return np.array(classes)[index]
    lowest = classes[0]
    nothing = "" if isinstance(lowest, str) else np.nan if isinstance(lowest, float) else min(lowest, 0) - 1
    return np.array([*classes, nothing])[index]


def _stored_labels(source: Samples, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and where there is one."""
    assert source.y is not None
    if source.y.dtype.kind not in "biufUS":
        raise UsageError(f"y in {source.source} holds {source.y.dtype}, and labels are numbers or text.")
    y = source.y[rows].reshape(len(rows), *(source.x.shape[1:-1] if source.is_per_cell() else ()))
    y, masked = np.ma.getdata(y), np.ma.getmask(y)
    y = np.strings.decode(y, errors="replace") if y.dtype.kind == "S" else y
    labelled = (y == y) & ~masked & ~is_code(y, source.rules.missing or ())
    return y, labelled & (
        True if y.ndim == 1 or source.present is None else source.present[rows].astype(bool)
    )


def _without_placeholders(found: list[Any], rules: ValueRules, what: str) -> list[Any]:
    """Among labels such as -1 and 1, or -2 to 2, -1 is a class."""
    others = [label for label in found if label not in UNLABELLED or label in rules.not_missing]
    text = isinstance(found[0], str)
    if not text:
        labels = np.array(found, float)[:, None]
        rules.refuse_codes([labels], labels.dtype, what)
        is_void = len(others) > 2 and others[-1] == VOID and others[-2] <= len(others) < VOID / 2
        if is_void and VOID not in rules.not_missing:
            raise unnamed_codes(what, [VOID], rules.missing)
    if len(others) == len(found) or len(others) < 2 or (not text and others[0] < 0):
        return found
    blanks = " and ".join(repr(label) for label in found if label not in others)
    note(
        f"The label {blanks} is taken to mean none, and is not scored. If it is a class, set task.missing=[]."
    )
    return others
