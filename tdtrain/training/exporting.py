"""A trained model as a `torch.export` program."""

import io
import logging
import warnings

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from tdtrain.errors import UsageError
from tdtrain.training.predictor import Predictor


def export_program(predictor: Predictor) -> tuple[bytes, int | None]:
    """The saved program, for any batch size, and its number of time steps if that had to be fixed."""
    description = predictor.description
    if description.occupancy < 1:
        raise UsageError(
            "This run cannot be exported: its mask differs from sample to sample, so the shapes inside "
            "the model depend on the data. Train with a fixed mask, or use tdtrain.load."
        )
    steps = max(description.steps, 2)  # a traced size of 1 is taken for a constant
    for any_length in (True, False) if description.lattice.time else (False,):
        try:
            program = _traced(predictor, steps if any_length else description.steps, any_length)
            saved = io.BytesIO()
            torch.export.save(program, saved)
            saved.seek(0)
            module = torch.export.load(saved).module()
            for batch, length in ((1, 1), (5, steps + 37)):
                x = _example(predictor, batch, length if any_length else description.steps)
                torch.testing.assert_close(module(x), predictor.infer(x), rtol=1e-4, atol=1e-4)
            return (
                saved.getvalue(),
                description.steps if description.lattice.time and not any_length else None,
            )
        except Exception as error:  # the tracer's errors share no class
            reason = str(error).strip().partition("\n")[0]
    raise UsageError(f"This run cannot be exported, because torch.export fails on its model: {reason}")


def _traced(predictor: Predictor, steps: int, any_length: bool) -> ExportedProgram:
    sizes = {0: Dim.DYNAMIC} | ({1: Dim.DYNAMIC} if any_length else {})
    logging.disable(logging.ERROR)  # an attempt that fails logs pages, and the next may succeed
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.export.export(
                predictor.requires_grad_(False), (_example(predictor, 3, steps),), dynamic_shapes=(sizes,)
            )
    finally:
        logging.disable(logging.NOTSET)


def _example(predictor: Predictor, batch: int, steps: int) -> Tensor:
    lattice, dtype = predictor.lattice, predictor.model.head.weight.dtype
    shape = (batch, *[steps] * lattice.time, *lattice.shape, predictor.description.d_input)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    mean, std = (0, 1) if predictor.input_scaling is None else predictor.input_scaling.to(dtype)
    return x * std + mean
