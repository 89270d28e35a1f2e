"""Which routes each device would take, and whether they agree with their twins."""

from collections.abc import Iterator

import torch

import tdtrain.ops.resampling  # noqa: F401  # only a task imports it
from tdtrain.doctor.checkup import Finding
from tdtrain.ops.gate import has_ampere
from tdtrain.ops.routes import OPERATIONS
from tdtrain.ops.trial import Setting


def check_routes() -> Iterator[Finding]:
    """The CPU, and the first card of each kind in the precision that it would train in."""
    yield _finding(Setting(torch.device("cpu"), torch.float32))
    cards = {torch.cuda.get_device_name(index): index for index in reversed(range(torch.cuda.device_count()))}
    for index in sorted(cards.values()):
        card = torch.device("cuda", index)
        yield _finding(Setting(card, torch.bfloat16 if has_ampere(card) else torch.float32))


def _finding(setting: Setting) -> Finding:
    """A route that fails is only a note, since a run goes on without it."""
    passed, failed = [], []
    for name, operation in sorted(OPERATIONS.items()):
        verdicts = operation.survey(setting)
        if names := [route for route, passes in verdicts.items() if passes]:
            passed.append(f"{name}: {', '.join(names)}")
        failed += [
            f"{name} goes without {route}, which failed {operation.faults[route]}"
            for route, passes in verdicts.items()
            if not passes
        ]
    return Finding(f"routes, {setting}", "note" if failed else "ok", "; ".join(failed + passed) or "none")
