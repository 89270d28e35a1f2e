"""`tdtrain receptive-field`."""

from typing import Any

import torch

from tdtrain.analysis.receptive_field import receptive_field, receptive_field_figure
from tdtrain.cli.overrides import own_keys
from tdtrain.cli.stored import StoredRun
from tdtrain.errors import UsageError
from tdtrain.figures.style import save_figure
from tdtrain.training.display import say

SAMPLES = 16


def main(arguments: list[str]) -> None:
    keys = own_keys(arguments, ["run"], {"cell": None, "output": "receptive_field.png", "trust_code": False})
    run = StoredRun(keys)
    output, lattice = run.output(keys["output"]), run.description.lattice
    if output.suffix not in (".png", ".pdf", ".svg"):
        raise UsageError(f"output={output} must end in .png, .pdf or .svg.")
    kind, options = run.task()
    task = kind.for_evaluation(run.description, **options)
    batch = task.batch("test", torch.arange(min(task.size("test"), SAMPLES)))
    exists = (
        lattice.mask.expand(batch.x.shape[:-1]) & (True if batch.present is None else batch.present)
    ).any(0)
    cell = [] if run.description.pooled else _chosen(keys["cell"], exists, lattice.axis_names)
    field = receptive_field(run.model(), batch.x, batch.present, cell)
    save_figure(receptive_field_figure(lattice, field, cell), output)
    say(f"Wrote {output}. {int((field > 0).sum()):,} of {int(exists.sum()):,} cells have some influence.")


def _chosen(cell: Any, exists: torch.Tensor, names: tuple[str, ...]) -> list[int]:
    """By default, the present cell nearest to the middle."""
    if cell is None:
        cells = exists.nonzero()
        return cells[(cells - torch.tensor(exists.shape) // 2).abs().sum(1).argmin()].tolist()
    cell, sizes = cell if isinstance(cell, list) else [cell], exists.shape
    if len(cell) != len(sizes) or not all(
        isinstance(at, int) and -n <= at < n for at, n in zip(cell, sizes, strict=True)
    ):
        axes = ", ".join(f"{name} below {size}" for name, size in zip(names, sizes, strict=True))
        raise UsageError(f"cell={cell} needs one index for each axis: {axes}.")
    if not exists[tuple(cell)]:
        raise UsageError(f"cell={cell} is absent from the test samples, so it has no output. Choose another.")
    return [at % size for at, size in zip(cell, sizes, strict=True)]
