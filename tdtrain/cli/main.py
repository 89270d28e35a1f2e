"""The `tdtrain` command: choose a command, and turn mistakes into messages."""

import ctypes
import gc
import logging
import os
import platform
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import tdtrain
from tdtrain.cli import launch
from tdtrain.cli.usage import COMMANDS, usage
from tdtrain.errors import UsageError, require_choice


def main(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or reading a local file is reported to the hub
    logging.getLogger("tdtrain").handlers = [logging.lastResort]  # type: ignore[list-item]
    try:
        if "--version" in arguments:
            print(tdtrain.__version__)
            return 0
        if not arguments or {"-h", "--help"} & set(arguments) or arguments[0] == "help":
            print(usage(next((word for word in arguments if word in COMMANDS), None)))
            return 0
        if "=" in arguments[0]:
            raise UsageError(f"Name a command first, as in: tdtrain train {' '.join(arguments)}")
        require_choice("command", arguments[0], COMMANDS)
        return import_module(f"tdtrain.cli.{arguments[0].replace('-', '_')}").main(list(arguments[1:])) or 0
    except (UsageError, OSError) as error:
        if launch.first_to_fail():
            print(f"Error: {error}", file=sys.stderr, flush=True)
        return error.status if isinstance(error, UsageError) else 1
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except Exception:
        if launch.first_to_fail():
            raise
        return 1


def run(command: str | None = None) -> NoReturn:
    """The entry point."""
    # Until a command has work to save, a signal just ends it. An exception could be swallowed by an import.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: os._exit(128 + received))
    launch.follow_parent()
    gc.set_threshold(50_000)  # at Python's default, collecting takes a fifth of the start-up
    keep_freed_memory()
    status = main([command, *sys.argv[1:]] if command else sys.argv[1:])
    gc.freeze()  # spares a last collection at exit
    sys.exit(status)


def keep_freed_memory() -> None:
    """glibc gives a step's activations back to the system, and the next step pays to map them again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)  # the most that it allows
