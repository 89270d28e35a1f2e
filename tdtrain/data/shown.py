"""The plane of a sample that a run's figure shows. No more of it than that leaves its slab."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.figures.fields import prediction_figure


def shown_prediction(described: Description, batch: Batch, prediction: Tensor) -> Figure:
    """The first sample's first channel, on the fullest plane of the last two axes."""
    lattice, x = described.lattice, described.on_lattice(batch.x) if described.upsampling else batch.x
    slabs, lead, x, y = batch.slabs, 1 + lattice.time, x[0, ..., 0], batch.y[0]
    if y.is_floating_point():
        target, predicted = y[..., 0], prediction[0, ..., 0]
        error = predicted - target
    else:
        target, predicted = torch.where(y >= 0, y, torch.nan), prediction[0].argmax(-1)
        error = torch.where(y >= 0, (predicted != y).float(), torch.nan)
    exists = slabs.cut(lattice.mask, 0).expand(x.shape)
    exists = exists if batch.present is None else exists & slabs.cut(batch.present, lead)[0]
    fields = torch.where(
        exists, torch.stack([field.double() for field in (x, target, predicted, error)]), torch.nan
    )

    counts = fields[1].isfinite().flatten(max(x.ndim - 2, 0)).sum(-1)
    if slabs.slab and slabs.slab.axis < lattice.rank - 2:
        counts = slabs.planes(counts[..., None, None], lattice.time)[..., 0, 0]
    else:
        counts = slabs.summed(counts)
    place = [int(index) for index in np.unravel_index(int(counts.argmax()), counts.shape)]
    spans = [slice(index, index + 1) for index in place]
    plane = slabs.planes(fields[:, *spans[: lattice.time]], lead, *spans[lattice.time :])
    return prediction_figure(lattice, plane.reshape(4, -1, plane.shape[-1]).numpy(), place)
