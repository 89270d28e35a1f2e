"""A trained model from its run folder."""

from dataclasses import replace
from pathlib import Path

import torch

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.training.folder import RunFolder
from tdtrain.training.predictor import Predictor


def load(
    run: str | Path,
    device: str | torch.device = "cpu",
    *,
    lattice: Lattice | None = None,
    trust_code: bool = False,
) -> Predictor:
    """The tested model of a finished run, in eval mode: `model(x, present=None)`, in the task's units.

    `lattice` is a finer or coarser grid over the same domain. `trust_code` lets the run's own classes run.
    """
    folder = RunFolder.finished(run)
    description, architecture = folder.description(), folder.architecture(trust_code)
    if lattice is not None:
        trained = description.lattice
        if (lattice.rank, lattice.time) != (trained.rank, trained.time):
            raise UsageError(
                f"{folder.path} was trained on {trained}, and cannot run on the axes of {lattice}."
            )
        description = replace(
            description, lattice=Lattice(lattice.shape, trained.names, lattice.valid, lattice.time)
        )
    with torch.random.fork_rng(
        devices=[]
    ):  # the starting weights are discarded, so they cost the caller no draws
        predictor = architecture.build(description)
    weights = folder.read_weights()
    predictor.model.to(weights["head.weight"].dtype).load_state_dict(weights)
    return predictor.to(device).eval()
