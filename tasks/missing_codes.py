"""Numbers such as -9999 that stand for a missing value: those that the user names, and those that look so."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tdtrain.errors import UsageError

SPIKES = "spikes"
"""In `not_missing`, it says that only the usual codes are to be looked for."""

NINES = [10**digits - 1 for digits in range(2, 11)]
DECIMAL_NINES = [99.9, 99.99, 99.999, 999.9, 999.99, 9999.9, 9999.99, 99999.9, 9.99e8, 9.999e20, 9.99e33]
HUGE = [1e20, 1e30, *(10.0**power for power in range(32, 39)), 9.96921e36, 3.4e38, 3.4028235e38]
TYPE_LIMITS = [32767, 65535, 2**31 - 1, 2**32 - 1]
USUAL_CODES = np.array(
    [
        *(sign * code for sign in (-1, 1) for code in (*NINES, *DECIMAL_NINES, *HUGE)),
        *(-777, -888, -6999, -7777, -7999, -8888, -1e8, -1e9, -32767, -32768, 1 - 2**31, -(2**31)),
        *TYPE_LIMITS,
        *(np.finfo(np.float64).min, np.finfo(np.float64).max),
    ]
)
FULL_SCALES = (100, 255, 1023, 4095, 16383)  # per cent, and sensors of 8 to 14 bits

APART = 2.4  # a usual code is at least this many times as far from 0 as any other value on its side
APART_IN_SERIES = 10
KEPT = 16  # distinct values, at each end of a variable
MOST_CODES = 3  # at each end, beside the usual ones
FEWEST_LEVELS = 6  # fewer distinct values are categories, among which none stands out
FEWEST_OTHERS = 20
FEWEST_REPEATS = 3
REPEATS_IN_SERIES = 10
LOWEST_POSITIVE_CODE = 77
HOT_PIXELS = 0.001  # the largest share of an image


def is_code(values: np.ndarray, codes: Iterable[Any], slack: float = 0) -> np.ndarray:
    """At the values' own precision, or at the single precision that they may have had before."""
    if values.dtype.kind == "U":
        return np.isin(values, [code for code in codes if isinstance(code, str)])
    found = np.zeros(values.shape, bool)
    with np.errstate(over="ignore", invalid="ignore"):
        for code in (np.float64(code) for code in codes if not isinstance(code, str)):
            own = values.dtype.type(code) if values.dtype.kind == "f" else code
            found |= values == own if np.isinf(own) == np.isinf(code) else False
            if reach := max(slack, _rounding(code)):
                found |= np.abs(values - code) <= reach
    return found


class Ends(NamedTuple):
    """A variable's lowest and highest distinct values in order, and how often each occurs."""

    values: np.ndarray = np.zeros(0)
    counts: np.ndarray = np.zeros(0)

    def joined(self, more: np.ndarray) -> "Ends":
        """With more values, of which only those at the ends are sorted."""
        some = np.unique(more[:: max(len(more) // 4096, 1)])
        some = some[np.isfinite(some)]
        if len(some) > 2 * KEPT:
            more = more[(more <= some[KEPT]) | (more >= some[-KEPT])]
        added, counts = np.unique(more[np.isfinite(more)], return_counts=True)
        values, places = np.unique(np.concatenate([self.values, added]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, counts]))
        middle = slice(KEPT, max(len(values) - KEPT, KEPT))
        return Ends(np.delete(values, middle), np.delete(counts, middle))

    def where(self, kept: Any) -> "Ends":
        return Ends(self.values[kept], self.counts[kept])

    def mirrored(self) -> "Ends":
        return Ends(-self.values[::-1], self.counts[::-1])


class CodeSearch:
    """Looks through a variable, in parts, for numbers that lie among its other values as codes do.

    A usual code need only lie far from them. Any other number must also be a spike: see `_spikes`.
    In an image, a spike above the other values is saturation, and a rare value may be a hot pixel.
    """

    def __init__(
        self, not_missing: Sequence[Any] = (), usual: np.ndarray = USUAL_CODES, is_image: bool = False
    ) -> None:
        self.not_missing, self.usual, self.is_image = not_missing, usual, is_image
        self.ends, self.stored, self.size = Ends(), np.dtype(float), 0

    def add(self, values: np.ndarray) -> "CodeSearch":
        self.ends, self.stored = self.ends.joined(values.ravel()), values.dtype
        self.size += values.size
        return self

    def suspects(self, apart: float = APART) -> list[float]:
        codes = _usual_codes(self.ends.values, self.usual, self.stored)
        usual, others = ~np.isnan(codes), self.ends.where(np.isnan(codes))
        spikes = []
        if SPIKES not in self.not_missing:
            high = [] if self.is_image else _spikes(others.mirrored(), positive=True)
            spikes = [*_spikes(others, positive=False), *(-value for value in high)]
            others = others.where(~np.isin(others.values, spikes))
        found = [
            code
            for code, count in zip(codes[usual].tolist(), self.ends.counts[usual], strict=True)
            if _stands_apart(code, count, others, apart)
            and not (self.is_image and -999 < code <= 65535 and count < HOT_PIXELS * self.size)
        ]
        suspects = np.unique([*found, *map(_as_typed, spikes)])
        return suspects[~is_code(suspects, self.not_missing)].tolist()


def suspects_in_series(values: np.ndarray, series: np.ndarray, not_missing: Sequence[Any]) -> list[float]:
    """A column's suspects. Among series of many sizes, a code may stand apart in one alone."""
    found = {
        code
        for code in CodeSearch(not_missing).add(values).suspects()
        # A price may always be 999, and one series may be far larger than the others.
        if code < 0 or (code >= 9999 and code in USUAL_CODES) or _varies(values, series, code)
    }
    # Of thousands of series, one has an odd value by chance. So in one series, a code must be plainer.
    low, high = np.full((2, series.max(initial=0) + 1), np.nan)
    np.fmin.at(low, series, values)
    np.fmax.at(high, series, values)
    doubtful = (low <= -99) & (np.bincount(series, values == low[series], len(low)) >= REPEATS_IN_SERIES)
    doubtful |= is_code(low, USUAL_CODES[USUAL_CODES <= -999]) | is_code(
        high, USUAL_CODES[USUAL_CODES >= 9999]
    )
    rows = np.flatnonzero((doubtful & (low < high))[series])
    rows = rows[np.argsort(series[rows])]
    for own in np.split(values[rows], np.flatnonzero(np.diff(series[rows])) + 1):
        suspects = CodeSearch(not_missing).add(own).suspects(APART_IN_SERIES)
        found.update(code for code in suspects if code <= -99 or (code >= 9999 and code in USUAL_CODES))
    return sorted(found)


def unnamed_codes(where: str, suspects: Sequence[float], named: Sequence[Any] | None) -> UsageError:
    codes = ",".join(map(_written, suspects))
    return UsageError(
        f"{where} holds {codes}, far from its other values: it looks like a code for a missing value. If it "
        f'is, set "task.missing=[{",".join([*map(_written, named or ()), codes])}]". If it is a real value, '
        f'set "task.not_missing=[{codes}]".'
    )


def _stands_apart(code: float, count: float, others: Ends, apart: float) -> bool:
    """Whether a usual code lies so far beyond the other values that it is none of them."""
    if len(others.values) < 2 and code in TYPE_LIMITS:  # white, in a mask
        return False
    if not len(others.values):
        return not 0 < code < 9999
    values = (others if code < 0 else others.mirrored()).values
    if values[0] > -abs(code) / apart:
        return True
    gap = values[0] + abs(code)
    if apart > APART or gap <= (values[-1] - values[0]) / 10:
        return False
    return code <= -999 or (count >= FEWEST_REPEATS and _is_isolated(gap, values))


def _spikes(ends: Ends, positive: bool) -> list[float]:
    """The negative values at the low end that were typed in again and again, with nothing near them.

    A spike at 0 or at a bound is data: other values come right up to a bound, or it is a full scale.
    `positive` says that the values are mirrored. Real values reach farther up than down, so more is asked.
    """
    values, counts = ends

    def is_repeated_code(place: int) -> bool:
        size = abs(values[place])
        is_ordinary = (values[place] < 0) == positive and (size < LOWEST_POSITIVE_CODE or size in FULL_SCALES)
        is_typed = size % 1 == 0 or _as_typed(size) == float(f"{size:.5g}")
        return counts[place] >= FEWEST_REPEATS and is_typed and size > 0 and not is_ordinary

    for count in range(min(MOST_CODES, len(values) - FEWEST_LEVELS), 0, -1):
        are_codes = values[count - 1] < 0 and all(map(is_repeated_code, range(count)))
        if not are_codes or counts[count:].sum() < FEWEST_OTHERS:
            continue
        others = values[count : -1 if is_repeated_code(-1) else None]  # the other end may have a code too
        gap, span = others[0] - values[count - 1], others[-1] - others[0]
        has_another_sign = not positive and others[0] >= 0 and gap > 3 * np.median(np.diff(others[:KEPT]))
        is_tall = counts[:count].min() >= FEWEST_REPEATS * np.median(counts[count : count + FEWEST_LEVELS])
        is_far = gap > span * (3 if positive else 1) and _is_isolated(gap, others)
        if has_another_sign or (is_tall and is_far):
            return values[:count].tolist()
    return []


def _is_isolated(gap: float, values: np.ndarray) -> bool:
    """Whether a gap below `values` is far wider than those between their lowest, as in no long tail."""
    return len(values) >= FEWEST_LEVELS - 1 and gap > 10 * np.diff(values[:FEWEST_LEVELS]).max()


def _usual_codes(values: np.ndarray, usual: np.ndarray, stored: np.dtype) -> np.ndarray:
    """The usual code that each value is, or NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        distances = np.abs(values[:, None] - usual)
        matches = distances <= _rounding(usual)
        if stored == np.float16:  # in which -9999 is -10000
            matches |= (values[:, None] == usual.astype(stored)) & (usual < 0)
    return np.where(matches.any(1), usual[np.where(matches, distances, np.inf).argmin(1)], np.nan)


def _rounding(codes: Any) -> Any:
    """How far single precision may have moved a code. The next whole number is another number."""
    return np.where(np.isfinite(codes) & ((codes % 1 != 0) | (np.abs(codes) > 1e10)), 1e-7 * np.abs(codes), 0)


def _as_typed(value: float) -> float:
    """-273.15 for what single precision made of it."""
    short = float(f"{value:.7g}")
    return short if abs(short - value) <= _rounding(value) else value


def _varies(values: np.ndarray, series: np.ndarray, code: float) -> bool:
    """Whether a series that has `code` has other values too."""
    coded = is_code(values, [code])
    return bool(np.isin(series[~coded & ~np.isnan(values)], series[coded]).any())


def _written(marker: float | str) -> str:
    """As a command line takes it."""
    if not isinstance(marker, str):
        return repr(float(marker)).removesuffix(".0")
    return marker if marker.lstrip("-").replace(".", "").isdecimal() else repr(marker)
