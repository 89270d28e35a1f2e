"""Sizing a model so that it costs what another does."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tdtrain.errors import UsageError

TOLERANCE = 0.05
CLOSE_ENOUGH = 0.01
WIDEST = 8  # times the given width
MLP_FREEDOM = 4  # the factor by which the MLP may grow or shrink
TRIMMED = {"fno": "modes", "unet": "growth"}


class Sizes(NamedTuple):
    d_model: int
    mlp_ratio: float


def match_sizes(measure: Callable[[Sizes], float], target: float, given: Sizes, n_heads: int) -> Sizes:
    """The nearest width, and then the MLP that makes up the rest. `measure` must grow with both."""

    @cache
    def miss(sizes: Sizes) -> float:
        return measure(sizes) / target - 1

    if abs(miss(given)) <= CLOSE_ENOUGH:
        return given
    nearby = [given._replace(d_model=width) for width in _neighbours(miss, given, n_heads)]
    nearby.sort(key=lambda sizes: abs(miss(sizes)))
    if not given.mlp_ratio:  # no MLP to make up the rest, but a mixer without heads takes any width
        between = range(min(nearby).d_model, max(nearby).d_model + 1)
        widths = (given._replace(d_model=width) for width in between)
        return min(filter(lambda sizes: _builds(miss, sizes), widths), key=lambda sizes: abs(miss(sizes)))
    tuned = _with_tuned_mlp(miss, nearby[0])
    if abs(miss(tuned)) <= TOLERANCE:
        return tuned
    return min((_with_tuned_mlp(miss, sizes) for sizes in nearby), key=lambda sizes: abs(miss(sizes)))


def match_rival(
    measure: Callable[[Sizes, float], float], target: float, given: Sizes, key: str, value: float
) -> tuple[Sizes, float]:
    """The nearest width, with `key` as close to `value` as a match allows. A rival has no MLP to tune."""
    if key == "modes":
        values = [value - step for step in range(int(value) // 2 + 1)]
    else:
        values = [round(value + sign * step / 20, 2) for step in range(7) for sign in (-1, 1)]
    tried = {}
    for trim in dict.fromkeys([value, *(other for other in values if 1 <= other <= 4 or key == "modes")]):
        given = match_sizes(lambda sizes, trim=trim: measure(sizes, trim), target, given, 1)  # type: ignore[misc]
        tried[given, trim] = abs(measure(given, trim) / target - 1)
        if tried[given, trim] <= TOLERANCE:
            break
    return min(tried, key=tried.__getitem__)


def _neighbours(miss: Callable[[Sizes], float], given: Sizes, n_heads: int) -> list[int]:
    """The widths just below and just above the target. Wide ones are tried last, as they are slow to time."""
    too_small, widest = miss(given) < 0, given.d_model
    while too_small and widest < WIDEST * given.d_model and miss(given._replace(d_model=widest)) < 0:
        widest *= 2
    widths = range(n_heads, widest + 1, n_heads)

    def usable_from(width: int) -> int:
        wider = range(width, widest, n_heads)
        return next((wide for wide in wider if _builds(miss, given._replace(d_model=wide))), widest)

    at = bisect_left(widths, True, key=lambda width: miss(given._replace(d_model=usable_from(width))) >= 0)
    return [usable_from(width) for width in widths[max(at - 1, 0) : at + 1]] or [given.d_model]


def _with_tuned_mlp(miss: Callable[[Sizes], float], sizes: Sizes) -> Sizes:
    width, ratio = sizes
    if abs(miss(sizes)) <= CLOSE_ENOUGH:
        return sizes
    slope = (miss(Sizes(width, 2 * ratio)) - miss(sizes)) / ratio
    if slope <= 0:
        return sizes
    wanted = min(max(ratio - miss(sizes) / slope, ratio / MLP_FREEDOM), ratio * MLP_FREEDOM)
    tuned = Sizes(width, round(max(round(wanted * width), 1) / width, 4))
    return min(sizes, tuned, key=lambda tried: abs(miss(tried)))


def _builds(miss: Callable[[Sizes], float], sizes: Sizes) -> bool:
    try:
        miss(sizes)
    except (UsageError, AssertionError):  # torch's own modules assert on a width that they cannot split
        return False
    return True
