"""Numbers such as -9999 that stand for a missing value."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tdtrain.errors import UsageError

Missing = Sequence[float | str] | None
"""The codes that the user names. An empty list says that there are none, and None does not say."""

NINES = (999, 9999, 99999, 999999, 9999999, 999.9, 999.99, 9999.9, 9999.99, 99999.9)
HUGE = (1e20, 1e30, 1e32, 1e33, 1e34, 1e35, 1e36, 1e37, 1e38, 9.96921e36, 3.4e38, 3.4028235e38)
INTEGER_LIMITS = (-32768, -32767, 32767, 65535, -2147483648, -2147483647, 2147483647, 4294967295)
USUAL_CODES = (
    *(sign * code for code in NINES + HUGE for sign in (-1, 1)),
    -99,
    -99.9,
    -99.99,
    *INTEGER_LIMITS,
)


def is_code(values: np.ndarray, codes: Missing) -> np.ndarray:
    """Where `values` hold one of `codes`, which their type, or float32 on the way, may have rounded."""
    text = values.dtype.kind == "U"
    codes = [code for code in codes or () if isinstance(code, str) == text]
    return np.isin(values, codes if text else _as_stored(codes, values.dtype))


def refuse_unnamed_codes(chunks: Iterable[np.ndarray], stored: np.dtype, missing: Missing, what: str) -> None:
    """Refuse a usual code that lies far outside the other values of its channel. Chunks are float."""
    low = high = np.array(np.nan)
    usual = _as_stored(USUAL_CODES, stored)
    channels_of: dict[float, Any] = {}
    for chunk in chunks:
        values = chunk.reshape(-1, chunk.shape[-1])
        ends = np.fmin.reduce(values), np.fmax.reduce(values)
        if np.isin(ends, usual).any():
            coded = np.isin(values, usual)
            for code in np.unique(values[coded]).tolist():
                channels_of[code] = channels_of.get(code, False) | (values == code).any(0)
            values = np.where(coded, np.nan, values)
            ends = np.fmin.reduce(values), np.fmax.reduce(values)
        low, high = np.fmin(low, ends[0], dtype=float), np.fmax(high, ends[1], dtype=float)
    found = [code for code, channels in channels_of.items() if _stands_apart(code, low, high)[channels].any()]
    if found and (missing is None or missing):
        names = np.tile(np.array(USUAL_CODES, object), 2)
        raise unnamed_codes([names[usual == code][0] for code in found], missing, what)


def unnamed_codes(codes: list[Any], missing: Missing, what: str) -> UsageError:
    return UsageError(
        f"{what} holds {' and '.join(map(str, codes))}, far from its other values, as a code for a missing "
        f"value is. If it is one, set task.missing=[{','.join(map(str, [*(missing or ()), *codes]))}]. "
        "If it is real, set task.missing=[]."
    )


def _as_stored(codes: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    exact = np.array(codes, np.float64)
    if dtype.kind != "f":
        return np.tile(exact, 2)
    with np.errstate(over="ignore"):
        rounded = np.concatenate([exact, exact.astype(np.float32)]).astype(dtype)
    return np.where(np.isinf(rounded), np.nan, rounded)


def _stands_apart(code: float, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Codes like -9999 are so common that a small gap gives them away. Others are often real."""
    gap, span = np.maximum(low - code, code - high), high - low
    if code <= -999 or code >= min(HUGE):
        return np.isnan(low) | (gap > span / 10) | ((code < 0) & (low >= 0))
    return ((gap > 2 * span) & (span > 0)) | ((code < 0) & (low >= 0))
