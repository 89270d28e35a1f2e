"""`tdtrain compare`. The slow imports wait until the arguments are known to be good."""

import secrets
import time
from pathlib import Path

from tdtrain.cli.candidates import line_up
from tdtrain.cli.compare_options import USUAL, refuse_unsuitable, take_options


def main(arguments: list[str]) -> int:
    options, rest = take_options(arguments)
    lineup = line_up(rest, USUAL)
    for candidate in lineup.candidates:
        refuse_unsuitable(candidate.settings)
    task = Path(lineup.shared.task.name.rpartition(":")[2]).stem
    name = "_".join([time.strftime("%Y-%m-%d_%H-%M-%S"), "compare", task, secrets.token_hex(2)])

    from tdtrain.cli.compare_session import Session

    return Session(options, lineup, lineup.shared.out or Path("outputs", name)).run()
