"""A feature vector for each sample, from a run's encoder."""

from collections.abc import Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

from tdtrain.data.pretraining import on_lattice
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.task import Inputs, Task
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.runs.stored_model import StoredModel


def embedded(stored: StoredModel, device: torch.device, batches: Iterable[Inputs]) -> Tensor:
    trained = stored.description

    @cache
    def model_for(shape: tuple[int, ...]) -> ScaledModel:
        lattice = None if shape == trained.lattice.shape else Lattice(shape, time=trained.lattice.time)
        return stored.scaled(lattice).to(device)

    if stored.record["architecture"] is None or not model_for(trained.lattice.shape).packs:
        raise UsageError(
            f"embed needs the tokens of a composition, and {stored.folder.path} has another model."
        )
    features = []
    for x, present, further in batches:
        shape = trained.on_lattice(x).shape[1 + trained.lattice.time : -1]
        features.append(model_for(tuple(shape)).features(x, present, **further or {}))
    if not features:
        raise UsageError("There are no samples to embed.")
    return torch.cat(features)


def tested_inputs(task: Task, batch_size: int) -> Iterator[Inputs]:
    for samples in torch.arange(task.size("test")).split(batch_size):
        batch = on_lattice(task, "test", samples)
        yield Inputs(batch.x, batch.present, batch.inputs)
