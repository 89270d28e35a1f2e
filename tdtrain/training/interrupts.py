"""SIGINT and SIGTERM as a flag, so that work stops at a point where it can be saved."""

import os
import signal
import time
from types import FrameType
from typing import Self

INSIST_SECONDS = 2.0  # a launcher and a terminal may both pass on one Ctrl-C


class Interrupts:
    """While entered, `signal` is the number of the signal received, or 0. A later Ctrl-C ends at once."""

    SIGNALS = (signal.SIGINT, signal.SIGTERM)

    def __init__(self) -> None:
        self.signal, self._since = 0, 0.0

    def __enter__(self) -> Self:
        self._previous = [signal.getsignal(number) for number in self.SIGNALS]
        self.install()
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in zip(self.SIGNALS, self._previous, strict=True):
            signal.signal(number, handler)

    def install(self) -> None:
        for number in self.SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._since + INSIST_SECONDS:
            os._exit(128 + number)
