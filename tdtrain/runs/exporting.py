"""A trained model as a `torch.export` program."""

import io
import logging
import warnings

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from tdtrain.data.calling import weight_of
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.errors import UsageError


def export_program(model: ScaledModel) -> tuple[bytes, int | None]:
    """The saved program, for any batch size, and its number of time steps if that had to be fixed."""
    description = model.description
    if description.occupancy < 1:
        raise UsageError(
            "This run cannot be exported: its mask differs from sample to sample, so the shapes inside "
            "the model depend on the data. Train with a fixed mask, or use tdtrain.load."
        )
    steps = max(description.steps, 2)  # a traced size of 1 is taken for a constant
    for any_length in (True, False) if description.lattice.time else (False,):
        try:
            program = _traced(model, steps if any_length else description.steps, any_length)
            saved = io.BytesIO()
            torch.export.save(program, saved)
            saved.seek(0)
            module = torch.export.load(saved).module()
            for batch, length in ((1, 1), (5, steps + 37)):
                x = _example(model, batch, length if any_length else description.steps)
                torch.testing.assert_close(module(x), model.infer(x), rtol=1e-4, atol=1e-4)
            return (
                saved.getvalue(),
                description.steps if description.lattice.time and not any_length else None,
            )
        except Exception as error:  # the tracer's errors share no class
            reason = str(error).strip().partition("\n")[0]
    raise UsageError(f"This run cannot be exported, because torch.export fails on its model: {reason}")


def _traced(model: ScaledModel, steps: int, any_length: bool) -> ExportedProgram:
    sizes = {0: Dim.DYNAMIC} | ({1: Dim.DYNAMIC} if any_length else {})
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)  # an attempt that fails logs pages, and the next may succeed
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.export.export(
                model.requires_grad_(False), (_example(model, 3, steps),), dynamic_shapes=(sizes,)
            )
    finally:
        logging.disable(disabled)


def _example(model: ScaledModel, batch: int, steps: int) -> Tensor:
    dtype = weight_of(model).dtype
    shape = (batch, *model.description.input_shape(steps))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    mean, std = (0, 1) if model.input_scaling is None else model.input_scaling(dtype)
    return x * std + mean
