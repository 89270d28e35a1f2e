"""A trained run on other images."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tdtrain.data import Description
from tdtrain.data.task import Forward
from tdtrain.errors import UsageError

from ..values import ValueRules
from .inspection import inspect_all
from .pictures import pictures_in_memory
from .preprocessing import as_trained, decoder_of, in_parts, require_fitting
from .sources import every_image

if TYPE_CHECKING:
    import pandas as pd


def predict_images(
    trained: Description, options: dict[str, Any], forward: Forward, data: Any
) -> "pd.DataFrame":
    """A row for every image, whatever folder or split it lies in."""
    import pandas as pd

    table: list[tuple[str, Any, float]] = []
    for names, x in image_batches(trained, options, data):
        best = forward(x, None).softmax(-1).max(-1)
        labels = [(trained.classes or [])[index] for index in best.indices.tolist()]
        table += zip(names, labels, best.values.tolist(), strict=True)
    return pd.DataFrame(table, columns=["image", "label", "probability"])


def image_batches(
    trained: Description, options: dict[str, Any], data: Any
) -> Iterator[tuple[list[str], Tensor]]:
    """The images' names, and their pixels as the model takes them."""
    described, rules = as_trained(trained, options), ValueRules.among(options)
    decoder = decoder_of(described, rules)
    if not isinstance(data, str | Path):
        found = [pictures_in_memory(data, decoder.shape[1], decoder.channels, bool(decoder.value_range))]
    elif (root := Path(data).expanduser()).exists():
        found = every_image(root, options.get("image"))
    else:
        raise UsageError(f"input={data}: there is no such file or folder.")
    for pictures in found:
        require_fitting(pictures, inspect_all(pictures, decoder.bands, rules), described, rules)
        for part in map(pictures.at, in_parts(np.arange(len(pictures)), described)):
            yield [picture.name for picture in part], torch.from_numpy(decoder.pixels(part, np.float32)) / 255
