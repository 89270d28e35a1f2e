"""The errors that a user can mend, and notes."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UsageError(ValueError):
    """A mistake in arguments, settings or data. The command line prints it without a traceback."""

    status = 2
    """The exit status."""


class Diverged(UsageError):
    """The loss or the weights stopped being finite."""

    status = 3


class Interrupted(Exception):
    """A signal stopped the work, which is saved. The same call resumes it."""

    def __init__(self, signal: int, message: str = "Stopped by a signal.", is_agreed: bool = False) -> None:
        super().__init__(signal, message)
        self.signal, self.message = signal, message
        self.is_agreed = is_agreed
        """Whether all the run's processes stop at this step."""

    def __str__(self) -> str:
        return self.message


def require_choice(what: str, given: object, choices: Iterable[str]) -> None:
    """Refuse a `given` that is not among `choices`, and suggest the nearest."""
    known = list(choices)
    if given not in known:
        hint = suggestion(str(given), known)
        raise UsageError(f"Unknown {what} {given!r}.{hint} Choose from: {', '.join(known)}.")


def require_count(what: str, given: object) -> None:
    if isinstance(given, bool) or not isinstance(given, int) or given < 1:
        raise UsageError(f"{what} must be a whole number of at least 1, not {given!r}.")


def suggestion(given: str, known: Iterable[str]) -> str:
    close = get_close_matches(given, list(known))
    nearest = sorted(close, key=lambda name: sorted(name) != sorted(given))  # swapped letters come first
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


@contextmanager
def without_notes() -> Iterator[None]:
    """For work that is done a second time."""

    def is_no_note(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING

    logging.getLogger("tdtrain").addFilter(is_no_note)
    try:
        yield
    finally:
        logging.getLogger("tdtrain").removeFilter(is_no_note)


def note(text: str) -> None:
    """For what the user should know, but need not mend."""
    logging.getLogger("tdtrain").warning("Note: %s", text)
