"""What splitting needs to know of images and volumes of mixed sizes."""

from collections.abc import Sequence

import numpy as np
from torch.nn import functional as F

from ..samples.catalog import Catalog, digest
from .files import Case
from .preprocessing import Preprocessor
from .samples import Item, read, source_of

SIDE = 8  # of a likeness


def catalog_of(items: Sequence[Item]) -> Catalog:
    """Each scan is standardised by itself, so that it is known again at any brightness."""
    digests, likenesses, masks = [], [], []
    for item in items:
        scan, mask = read(item)
        x = Preprocessor(scan.values.shape[-1], list(scan.spacing), None)(scan, source_of(item))
        digests.append(digest(x.numpy().data))
        pool = F.adaptive_avg_pool2d if mask.ndim == 2 else F.adaptive_avg_pool3d
        likenesses.append(pool(x.mean(-1)[None], SIDE).unsqueeze(-1).numpy())
        masks.append([mask.max(), np.count_nonzero(mask) / mask.size])
    names = [item.name for item in items if isinstance(item, Case)]
    return Catalog.of(likenesses, digests=digests, targets=[np.array(masks)], names=names)
