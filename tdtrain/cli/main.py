"""The `tdtrain` command: choose a command, and turn mistakes into messages."""

import gc
import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import tdtrain
from tdtrain.cli.usage import COMMANDS, usage
from tdtrain.errors import Interrupted, UsageError, require_choice
from tdtrain.processes import own_process
from tdtrain.terminal import printing, say


def main(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    arguments = list(arguments)
    if "--version" in arguments:
        print(tdtrain.__version__)
        return 0
    if not arguments or {"-h", "--help"} & set(arguments) or arguments[0] == "help":
        task = next((word.removeprefix("task=") for word in arguments if word.startswith("task=")), None)
        print(usage(next((word for word in arguments if word in COMMANDS), None), task))
        return 0
    if arguments[0] in ("-sc", "--shell-completion"):  # Hydra's completion knows nothing of commands
        os.environ["COMP_LINE"] = re.sub(
            r"^(\s*\S+)\s+(train|compare|cost)\b", r"\1", os.environ.get("COMP_LINE", "")
        )
        arguments.insert(0, "train")
    with printing():
        try:
            if "=" in arguments[0]:
                raise UsageError(f"Name a command first, as in: tdtrain train {' '.join(arguments)}")
            require_choice("command", arguments[0], COMMANDS)
            module, name = (
                ("train", "main") if arguments[0] == "train" else ("commands", arguments[0].replace("-", "_"))
            )
            return getattr(import_module(f"tdtrain.cli.{module}"), name)(arguments[1:]) or 0
        except (UsageError, OSError) as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
            return getattr(error, "status", 1)
        except (Interrupted, KeyboardInterrupt) as stop:
            say(str(stop))
            return 128 + getattr(stop, "signal", signal.SIGINT)
        except SystemExit as stop:
            if not isinstance(stop.code, int):
                raise
            return stop.code


def run(command: str | None = None) -> NoReturn:
    """The entry point."""
    own_process()
    sys.path.append(str(Path.cwd()))  # for a `_target_` in the working folder
    status = main([command, *sys.argv[1:]] if command else sys.argv[1:])
    gc.freeze()  # spares a last collection at exit
    sys.exit(status)
