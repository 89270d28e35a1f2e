"""Rows round a table that are not data: units below the header, and totals or remarks at the foot."""

import numpy as np

from tdtrain.errors import note

from .quantities import rows_text
from .sheets import Sheet

MARGIN_ROWS = 10


def drop_margins(sheet: Sheet, time: list[str], axes: list[str]) -> None:
    """Such a row has no digit in its time. With the labels of a series, it is data with a mistake."""
    rows = sheet.rows
    margins: list[int] = []
    for edge in (rows[:MARGIN_ROWS], rows[: -MARGIN_ROWS - 1 : -1]):
        timed = edge[time].astype("str").apply(lambda column: column.str.contains(r"\d")).any(axis=1)
        if timed.any():
            margins += edge.index[: timed.argmax()].tolist()
    if margins:
        body = rows.drop(margins)
        if not (axes and np.all([rows.loc[margins, axis].isin(body[axis]) for axis in axes], 0).any()):
            sheet.rows = body
            note(f"Left out as units, totals or remarks: {rows_text(sorted(margins))} of {sheet.name}.")
