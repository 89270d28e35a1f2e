"""What training reads off the arrays: the lattice, the scaling, the classes and the baselines."""

from dataclasses import replace
from functools import reduce

import numpy as np

from tdtrain.data import Description, Scaling
from tdtrain.errors import UsageError, note
from tdtrain.lattice.geometry import Lattice

from ..samples.catalog import Catalog
from .labels import classes_at, find_classes
from .samples import Samples
from .values import check_inputs, check_numbers, chunks, numbers_at, observed_inputs


def catalog_of(samples: Samples, kind: str) -> Catalog:
    assert samples.y is not None
    is_labelled = _has_classes(samples, kind) and not samples.is_per_cell() and samples.y.dtype.kind != "O"
    is_numeric = samples.y.dtype.kind in "biuf"
    catalog = Catalog.of(
        (observed_inputs(samples, rows) for rows in chunks(samples)),
        targets=(numbers_at(samples, rows) for rows in chunks(samples) if is_numeric),
    )
    return catalog.labelled(np.ma.getdata(samples.y).ravel() if is_labelled else None).grouped(samples.groups)


def describe(
    sources: list[Samples], train: np.ndarray, names: list[str] | None, time: bool, kind: str
) -> Description:
    """All `sources` are checked. Only the rows `train` of the first are fitted to."""
    main = sources[0]
    assert main.y is not None
    cells, pooled, upsampling = main.target_cells, not main.is_per_cell(), main.upsampling
    if upsampling and (time or kind == "classification" or main.y.dtype.kind not in "iuf"):
        raise UsageError(
            f"In {main.source}, y is on a finer grid than x. That needs numbers as targets, and no task.time."
        )
    masks = [np.asarray(source.mask) for source in sources]
    fixed = not time and masks[0].shape == cells and np.array_equal(masks[0], masks[-1])
    described = Description(
        Lattice(cells[time:], names, masks[0].astype(bool) if fixed else None, time),
        d_input=main.x.shape[-1],
        d_output=0,
        pooled=pooled,
        missing_inputs=sum(map(check_inputs, sources)) > 0,
        input_scaling=Scaling.fit(observed_inputs(main, rows) for rows in chunks(main, train)),
        steps=cells[0] if time else 1,
        upsampling=upsampling,
        sample_shape=list(main.x.shape[1:]) if upsampling else None,
        occupancy=1.0 if fixed or main.mask is None else float(np.count_nonzero(main.mask) / main.mask.size),
    )
    if not _has_classes(main, kind):
        return _with_numbers(described, sources, train)
    classes = find_classes(sources)
    if kind == "auto" and main.y.dtype.kind in "iu" and len(classes) > len(main.y) / 5:
        note(f"y is read as {len(classes):,} classes. If it is a quantity, set task.kind=regression.")
    labels = (classes_at(main, rows, np.array(classes)) for rows in chunks(main, train))
    counts = reduce(np.add, (np.bincount(y[y >= 0], minlength=len(classes)) for y in labels))
    return replace(described, d_output=len(classes), classes=classes, facts={"class_counts": counts.tolist()})


def _has_classes(samples: Samples, kind: str) -> bool:
    assert samples.y is not None
    y, per_cell = samples.y, samples.is_per_cell()
    one_each = y.size == (samples.x[..., 0].size if per_cell else len(y))
    if kind == "classification" and not one_each:
        raise UsageError(f"Classes need one label for each sample or cell, and y has shape {y.shape}.")
    is_labels = one_each and y.dtype.kind in ("bUS" if per_cell else "biuUS")
    return kind == "classification" or (kind == "auto" and is_labels)


def _with_numbers(described: Description, sources: list[Samples], train: np.ndarray) -> Description:
    main = sources[0]
    assert main.y is not None
    for source in sources:
        check_numbers(source)
    scaling = Scaling.fit(numbers_at(main, rows) for rows in chunks(main, train))
    targets = (numbers_at(main, rows) for rows in chunks(main, train))
    sums = (np.stack([np.nansum(y, 0, np.float64), (y == y).sum(0)]) for y in targets)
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
