"""Running checks, and saying which of them failed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

TOLERANCE = 1e-4  # of the output's scale: above float32 rounding, far below any real leak


class ConformanceError(AssertionError):
    """A part broke its contract. `failures` maps the name of each failed check to what is wrong."""

    def __init__(self, subject: str, failures: dict[str, str]) -> None:
        super().__init__(subject, failures)
        self.subject, self.failures = subject, failures

    def __str__(self) -> str:
        lines = [f"  {check}: {problem}" for check, problem in self.failures.items()]
        return "\n".join([f"{self.subject} does not conform.", *lines])


class Problem(Exception):
    """What one check found."""


def run_checks(subject: str, checks: Mapping[str, Callable[[], None]]) -> None:
    """Run each check from the same seed. If the first fails, the rest are skipped: they would echo it."""
    failures: dict[str, str] = {}
    crash = None
    for index, (name, check) in enumerate(checks.items()):
        try:
            with seeded(0), torch.enable_grad():
                check()
        except Problem as problem:
            failures[name], crash = str(problem), crash or problem.__cause__
        except Exception as error:
            failures[name], crash = _crashed(error), crash or error
        if failures and index == 0:
            break
    if failures:
        raise ConformanceError(subject, failures) from crash


def require(holds: object, problem: str) -> None:
    if not holds:
        raise Problem(problem)


def require_same(a: Tensor, b: Tensor, problem: str) -> None:
    gap = (a - b).detach().abs().max()
    require(gap <= TOLERANCE * b.detach().abs().max() + 1e-6, f"{problem} (by {gap:.2g})")


@contextmanager
def seen_in(setting: str) -> Iterator[None]:
    """Add to a problem the setting in which it arose."""
    try:
        yield
    except Problem as problem:
        raise Problem(f"{problem}. Seen in {setting}.") from None
    except Exception as error:
        raise Problem(f"{_crashed(error).rstrip('.')}. Seen in {setting}.") from error


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _crashed(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {error}"
