"""Numbers that stand for a missing value: those that the user names, and those that look like one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tdtrain.errors import UsageError

NINES = [10**digits - 1 for digits in range(2, 11)] + [
    99.9,
    99.99,
    99.999,
    999.9,
    999.99,
    9999.9,
    9999.99,
    99999.9,
]
HUGE = [1e20, 1e30, 1e33, 1e34, 1e35, 1e36, 1e37, 1e38, 9.999e20, 9.99e33, 9.96921e36, 3.4028235e38]
USUAL_CODES = np.array(
    [
        *(sign * code for sign in (-1, 1) for code in (*NINES, *HUGE, 9.99e8, 32767, 2**31 - 1)),
        *(-777, -888, -6999, -7777, -7999, -8888, -32768, -1e8, -1e9, -(2**31), 65535, 2**32 - 1),
    ]
)
APART = 2.4  # a code is at least this many times as far from 0 as any other value on its side
APART_IN_SERIES = 10


def equals(values: np.ndarray, code: float, slack: float = 0) -> np.ndarray:
    """At the values' own precision, or at the single precision that they may have had before."""
    with np.errstate(over="ignore", invalid="ignore"):
        own = values.dtype.type(code) if values.dtype.kind == "f" else np.float64(code)
        return (values == own) | (np.abs(values - np.float64(code)) <= max(slack, _rounding(code)))


def _rounding(codes: Any) -> Any:
    """How far single precision may have moved a code. The next whole number is another number."""
    return np.where(np.isfinite(codes) & ((codes % 1 != 0) | (np.abs(codes) > 1e10)), 1e-7 * np.abs(codes), 0)


class CodeSearch:
    """Looks through a variable, in parts, for a usual code that lies far from all its other values."""

    def __init__(self, genuine: Sequence[float], codes: np.ndarray = USUAL_CODES) -> None:
        self.codes = np.sort(codes[~np.any([equals(codes, each) for each in (np.nan, *genuine)], 0)])
        self.found: set[float] = set()
        self.low, self.high = np.inf, -np.inf

    def add(self, values: np.ndarray) -> np.ndarray:
        """The code that each value is, or 0."""
        codes, large = np.zeros(values.shape), (values >= 99) | (values <= -99)
        nearest = np.searchsorted((self.codes[1:] + self.codes[:-1]) / 2, values[large])
        matches = np.abs(values[large] - self.codes[nearest]) <= _rounding(self.codes)[nearest]
        codes[large] = self.codes[nearest] * matches
        self.found.update(self.codes[np.unique(nearest[matches])].tolist())
        others = values[codes == 0]
        self.low = np.fmin.reduce(others, initial=self.low, dtype=float)
        self.high = np.fmax.reduce(others, initial=self.high, dtype=float)
        return codes

    def suspects(self) -> list[float]:
        return [code for code in sorted(self.found) if _stands_apart(code, self.low, self.high, APART)]


def unnamed_codes(where: str, suspects: list[float], named: Sequence[str]) -> UsageError:
    codes = ",".join(f"{code:.12g}" for code in suspects)
    return UsageError(
        f"{where} has {codes}, far from its other values: it looks like a code for a missing value. If it "
        "is, set "
        f'"task.missing=[{",".join([*map(_quoted, named), codes])}]". If it is a real value, set '
        f'"task.not_missing=[{codes}]".'
    )


def suspects_in_series(
    values: np.ndarray, series: np.ndarray, genuine: Sequence[float]
) -> dict[float, np.ndarray]:
    """A column's suspects, and where each is. Among series of many sizes, it may stand apart in one alone."""
    search = CodeSearch(genuine)
    codes = search.add(values)
    if not search.found:
        return {}
    low, high = np.full((2, series.max() + 1), np.nan)
    np.fmin.at(low, series[codes == 0], values[codes == 0])
    np.fmax.at(high, series[codes == 0], values[codes == 0])
    suspects = {}
    for code in sorted(search.found):
        own = np.unique(series[codes == code])
        own = own[~np.isnan(low[own])]
        if code in search.suspects():
            is_suspect = len(own) > 0 or not 0 < code < 9999  # a price may always be 999
        else:
            is_suspect = not -999 < code < 9999 and bool(
                _stands_apart(code, low[own], high[own], APART_IN_SERIES).any()
            )
        if is_suspect:
            suspects[code] = codes == code
    return suspects


def _stands_apart(code: float, low: np.ndarray | float, high: np.ndarray | float, times: float) -> np.ndarray:
    return np.greater(low, code / times) if code < 0 else np.less(high, code / times)


def _quoted(marker: str) -> str:
    return marker if marker.lstrip("-").replace(".", "").isdecimal() else repr(marker)
