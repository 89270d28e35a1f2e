"""What training reads off the arrays: the lattice, the scaling, the classes and the baselines."""

from dataclasses import replace
from functools import reduce

import numpy as np

from tdtrain.data import Description, Scaling
from tdtrain.errors import UsageError, note
from tdtrain.lattice.geometry import Lattice

from .labels import classes_at, find_classes
from .samples import Samples
from .values import check_inputs, check_numbers, chunks, numbers_at, observed_inputs


def describe(
    sources: list[Samples], train: np.ndarray, names: list[str] | None, time: bool, kind: str
) -> Description:
    """All `sources` are checked. Only the rows `train` of the first are fitted to."""
    main = sources[0]
    assert main.y is not None
    cells, pooled = main.x.shape[1:-1], not main.is_per_cell()
    masks = [np.asarray(each.mask) for each in sources]
    fixed = not time and masks[0].shape == cells and np.array_equal(masks[0], masks[-1])
    described = Description(
        Lattice(cells[time:], names, masks[0].astype(bool) if fixed else None, time),
        d_input=main.x.shape[-1],
        d_output=0,
        pooled=pooled,
        missing_inputs=sum(map(check_inputs, sources)) > 0,
        input_scaling=Scaling.fit(observed_inputs(main, rows) for rows in chunks(main, train)),
        steps=cells[0] if time else 1,
        occupancy=1.0 if fixed or main.mask is None else float(np.count_nonzero(main.mask) / main.mask.size),
    )
    one_each = main.y.size == (len(main.y) if pooled else main.x[..., 0].size)
    labelled = one_each and main.y.dtype.kind in ("biuUS" if pooled else "bUS")
    if kind == "regression" or (kind == "auto" and not labelled):
        return _with_numbers(described, sources, train)
    if not one_each:
        raise UsageError(f"Classes need one label for each sample or cell, and y has shape {main.y.shape}.")
    classes = find_classes(sources)
    if kind == "auto" and main.y.dtype.kind in "iu" and len(classes) > len(main.y) / 5:
        note(f"y is read as {len(classes):,} classes. If it is a quantity, set task.kind=regression.")
    labels = (classes_at(main, rows, np.array(classes)) for rows in chunks(main, train))
    counts = reduce(np.add, (np.bincount(each[each >= 0], minlength=len(classes)) for each in labels))
    return replace(
        described, d_output=len(classes), facts={"classes": classes, "class_counts": counts.tolist()}
    )


def _with_numbers(described: Description, sources: list[Samples], train: np.ndarray) -> Description:
    main = sources[0]
    assert main.y is not None
    for source in sources:
        check_numbers(source)
    scaling = Scaling.fit(numbers_at(main, rows) for rows in chunks(main, train))
    targets = (numbers_at(main, rows) for rows in chunks(main, train))
    sums = (np.stack([np.nansum(each, 0, np.float64), (each == each).sum(0)]) for each in targets)
    total, count = reduce(np.add, sums)
    if not count.any():
        raise UsageError(f"y in {main.source} is NaN throughout the training split.")
    mean_field = np.where(count > 0, total / np.maximum(count, 1), scaling.mean)
    return replace(
        described,
        d_output=len(scaling.mean),
        output_scaling=scaling,
        facts={"y_has_channels": main.y.ndim > (1 if described.pooled else main.x.ndim - 1)},
        arrays={} if described.pooled else {"mean_field": mean_field},
    )
