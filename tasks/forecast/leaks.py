"""Refusing data whose gaps would flatter the scores: rows or plans that exist only where there was a sale."""

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError

from ..panels.observations import chunks
from ..panels.panel import Panel

# The share of rows that a gap follows, above which a table may be a list of sales. Outages are fewer.
COUNT_BREAKS, AMOUNT_BREAKS = 0.05, 0.2
NEAR_ZERO = 4  # usual changes from one row to the next
RETURNS = 0.1  # the largest share of a list of sales that is negative
FEW_STEPS = 0.05
SURE = 5  # standard errors
# How much more often a target moves with a covariate's presence than against it. A text may well be blank
# on ordinary days, so it must match the sales themselves.
NUMBER_AGREES, TEXT_AGREES = 0.2, 0.95


def refuse_list_of_sales(panel: Panel) -> None:
    """Rows that come and go, of a target that is never 0 though it well might be."""
    assert panel.listed is not None
    followed = panel.listed[:-1] & np.maximum.accumulate(panel.listed[::-1])[::-1][1:]
    breaks = (followed & ~panel.listed[1:]).sum() / max(followed.sum(), 1)
    if breaks <= COUNT_BREAKS:
        return
    for channel, name in enumerate(panel.index.targets):
        values = panel.values[:][..., channel]
        known = values[~np.isnan(values)]
        if (known == 0).any() or (known < 0).mean() > RETURNS:
            continue
        least, change = (
            np.abs(known).min(),
            pd.DataFrame(values).ffill().diff().abs().where(panel.listed).mean(),
        )
        are_counts = np.allclose(known / least, (known / least).round(), rtol=0, atol=1e-6)
        is_near_zero = (pd.DataFrame(values).min() < NEAR_ZERO * change)[change.notna()].mean() > 0.5
        if are_counts or (is_near_zero and breaks > AMOUNT_BREAKS):
            raise UsageError(
                f"In {panel.source}, a step without a row follows {breaks:.0%} of the rows, and {name!r} is "
                "never 0, as in a list of sales. Set task.absent_rows=zero if no row means that nothing was "
                "sold, or task.absent_rows=missing if it means that the value is unknown."
            )


def refuse_plans_from_sales(panel: Panel) -> None:
    """Where absent rows are 0, a future covariate must be known there too, from other series' rows."""
    assert panel.listed is not None
    listed, index = panel.listed, panel.index
    if listed.all():
        return
    for channel, name in enumerate(index.future, len(index.channels) - len(index.future)):
        given = np.where(listed, panel.values[:][..., channel], np.nan)
        low, high = np.fmin.reduce(given, 1), np.fmax.reduce(given, 1)
        changes = np.diff(low[~np.isnan(low)]) != 0
        is_shared = (listed.sum(1) > 1).any() and not (low < high).any()
        if (is_shared and min(np.isnan(low).mean(), changes.mean()) <= FEW_STEPS) or _is_constant(given):
            continue
        raise UsageError(
            f"{panel.source} has {name!r} only in the rows of a sale, so as a future covariate it would tell "
            "the model when there is one. List the steps without a sale too, with their plans. Or name it in "
            "task.covariates, or in task.static_covariates if each series has one value."
        )


def refuse_telling_blanks(panel: Panel, stop: int) -> None:
    """A future covariate that is blank where the target is low, or where it is high, before `stop`."""
    index, n_targets = panel.index, len(panel.index.targets)
    for channel, name in enumerate(index.future, len(index.channels) - len(index.future)):
        is_text, agreement, events = name in index.categories, np.zeros(n_targets), np.zeros(n_targets)
        for steps in chunks(panel.values, 0, stop):
            values = panel.values[steps]
            targets, plans = values[..., :n_targets], values[..., channel, None]
            appears = np.diff((plans > 0 if is_text else ~np.isnan(plans)).astype(int), axis=0)
            moves = np.sign(np.diff(np.sign(np.abs(targets)) if is_text else targets, axis=0))
            agreement += np.nansum(appears * moves, (0, 1))
            events += ((appears != 0) & ~np.isnan(moves)).sum((0, 1))
        least = np.maximum(SURE * np.sqrt(events), (TEXT_AGREES if is_text else NUMBER_AGREES) * events)
        if (telling := (agreement if is_text else np.abs(agreement)) > least).any():
            target = index.targets[telling.argmax()]
            raise UsageError(
                f"In {panel.source}, whether {name!r} is blank depends on {target!r}, "
                "so as a future covariate it would give the target away. Fill in what was known in advance, "
                "such as the price on offer or 0 for no discount, or name it in task.covariates."
            )


def _is_constant(values: np.ndarray) -> bool:
    return not np.fmin.reduce(values, None) < np.fmax.reduce(values, None)
