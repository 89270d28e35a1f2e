"""A table's covariates as numbers: text becomes categories, and attributes one value for each key."""

from contextlib import suppress

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, note

from ..cells import RawTable, some
from ..series import SeriesIndex
from .numbers import BOOLEANS, NumberHints, holds_numbers
from .pivot import LongTable, as_labels

Categories = dict[str, list[str]]
MOST_CATEGORIES = 64  # of a covariate that changes in time; each is an input of the model
NO_CATEGORY = ""


def find_categories(table: RawTable, timed: list[str], static: list[str], hints: NumberHints) -> Categories:
    """The texts of each column that is mostly text. A stray word among numbers is a mistake instead."""
    categories = {}
    for name in (*timed, *static):
        column, declared = table.rows[name], getattr(table.originals.get(name), "dtype", None) == "category"
        if column.dtype.kind in "Mb" or not (declared or not holds_numbers(column, hints)):
            continue
        texts = set(_texts(column, hints)[1]) - {NO_CATEGORY}
        if not {text.lower() for text in texts} - {*BOOLEANS, *hints.markers}:
            continue
        if name in timed and len(texts) > MOST_CATEGORIES:
            raise UsageError(
                f"Covariate {name!r} of {table.name} has {len(texts):,} different texts, and the limit for "
                f"one that changes in time is {MOST_CATEGORIES}. Group them, or if each series has one, "
                "name it in task.static_covariates."
            )
        categories[name] = [NO_CATEGORY, *sorted(texts)]
    return categories


def category_codes(table: RawTable, name: str, known: list[str], hints: NumberHints) -> np.ndarray:
    """A blank is a category too, as in a column that names holidays. A text new to the run is missing."""
    codes, texts = _texts(table.rows[name], hints)
    places = pd.Index(known).get_indexer(texts)
    meanings = {_meaning(text): place for place, text in enumerate(known)}
    places[places < 0] = [meanings.get(_meaning(text), -1) for text in texts[places < 0]]
    if unknown := texts[places < 0].tolist():
        note(
            f"Covariate {name!r} of {table.name} has {some(unknown)}, new to the run and so taken as unknown."
        )
    return np.where(places < 0, np.nan, places)[codes]


def static_values(rows: LongTable, index: SeriesIndex, values: np.ndarray) -> np.ndarray:
    """`(keys, attributes)` from `(rows, attributes)`. It is enough that one row of a key has its value."""
    if not index.static:
        return np.zeros((len(index.keys), 0))
    keys = rows.keys(index)
    values = np.where([name in index.categories for name in index.static] & (values == 0), np.nan, values)
    groups = pd.DataFrame(values).groupby(keys)
    low, high = (end.reindex(range(len(index.keys))).to_numpy() for end in (groups.min(), groups.max()))
    for key, column in np.argwhere(low < high)[:1]:
        raise UsageError(
            f"{index.static[column]!r} is in task.static_covariates, but changes within "
            f"{index.names(np.array([key * len(index.targets)]))} in {rows.table.name}. Name it in "
            "task.covariates, or in task.future_covariates if it is known in advance."
        )
    return low


def _meaning(text: str) -> float | str:
    """What stays of a category through a spreadsheet or a column of floats: 01 is 1.0, and TRUE is True."""
    with suppress(ValueError):
        return float(text.replace(",", "."))
    return text.strip().casefold()


def _texts(column: pd.Series, hints: NumberHints) -> tuple[np.ndarray, pd.Index]:
    """Each row's place among the column's texts. A blank has -1, which is the last."""
    codes, spellings = pd.factorize(column)
    texts = as_labels(spellings).append(pd.Index([NO_CATEGORY]))
    return codes, texts.where(~texts.isin(hints.missing), NO_CATEGORY)
