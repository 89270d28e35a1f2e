"""What splitting needs to know of images and volumes of mixed sizes."""

from collections.abc import Sequence

import numpy as np
from torch.nn import functional as F

from ..samples.catalog import Catalog, digest
from .files import Case
from .preprocessing import Preprocessor
from .samples import source_of
from .scans import Item, ScanReader

SIDE = 8  # of a likeness


def catalog_of(items: Sequence[Item], reader: ScanReader) -> Catalog:
    """Each scan is standardised by itself, so that it is known again at any brightness."""
    digests, likenesses, masks = [], [], []
    for item in items:
        scan, mask = reader.labelled(item)
        x = Preprocessor(scan.values.shape[-1], list(scan.spacing), None, reader.bands)(scan, source_of(item))
        digests.append(digest(x.numpy().data))
        pool = F.adaptive_avg_pool2d if mask.ndim == 2 else F.adaptive_avg_pool3d
        likenesses.append(pool(x.mean(-1)[None], SIDE).unsqueeze(-1).numpy())
        masks.append([max(mask.max(), 0), (mask > 0).mean()])
    names = [item.images[0].name for item in items if isinstance(item, Case)]
    return Catalog.of(likenesses, digests=digests, targets=[np.array(masks)], names=names)
