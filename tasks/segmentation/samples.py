"""The labelled samples, read once and kept ready to crop."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tdtrain.errors import UsageError

from .labels import UNLABELLED, LabelCount
from .preprocessing import Preprocessor, intensity_range, nearest, sampled
from .scans import InMemory, Item, Scan, ScanReader, palette_of

IN_MEMORY = 2**30  # bytes; further samples are kept in temporary files
PLACES = 256  # kept for each class of a sample, for crops to centre on
POOLED_VOXELS = 2**22


class Sample(NamedTuple):
    name: str
    x: np.ndarray
    """`(*shape, channels)`, at the model's spacing."""
    y: np.ndarray
    """Classes, or -1. A training sample's are at the model's spacing, and the others at their own."""
    places: list[np.ndarray]
    """For each foreground class that it has, some of its cells."""


class Survey(NamedTuple):
    """What the training samples hold."""

    preprocessor: Preprocessor
    shapes: list[tuple[int, ...]]
    labels: list[int]


def source_of(item: Item, mask: bool = False) -> object:
    return item.name if isinstance(item, InMemory) else item.mask if mask else item.images[0]


def survey(
    items: Sequence[Item],
    reader: ScanReader,
    spacing: list[float] | None,
    shared_scale: bool,
    trusted_labels: Collection[int] | None,
) -> Survey:
    grids: list[Scan] = []
    labels, voxels, colours = LabelCount(), [], dict[int, tuple[list[int], object]]()
    for item in items:
        scan, mask = reader.labelled(item)
        if grids and len(scan.shape) != len(grids[0].shape):
            raise UsageError(f"{source_of(item)} and {source_of(items[0])} cannot be mixed: one is a volume.")
        _require_same_colours(item, labels.add(mask, source_of(item, mask=True)), colours)
        voxels.append(sampled(scan.values, POOLED_VOXELS // len(items) + 1).copy())
        grids.append(scan._replace(values=np.broadcast_to(0, scan.values.shape)))
    rank, counts = len(grids[0].shape), [grid.values.shape[-1] for grid in grids]
    if spacing and (rank == 2 or len(spacing) != rank):
        raise UsageError(
            f"task.spacing={spacing} needs volumes, and a size in millimetres for each of their 3 axes."
        )
    if rank == 3 and (reader.bands, reader.colour_bits) != ("all", 16):
        raise UsageError("task.bands and task.colour_bits are for pictures. A volume keeps all its channels.")
    channels = max(set(counts), key=lambda n: (counts.count(n), n)) if reader.bands == "all" else max(counts)
    spacing = spacing or np.median([grid.spacing for grid in grids], 0).tolist()
    preprocessor = Preprocessor(channels, spacing, None, reader.bands)
    if shared_scale:
        pooled = map(preprocessor.with_channels, voxels, map(source_of, items))
        preprocessor = preprocessor._replace(intensities=intensity_range(np.concatenate([*pooled])))
    return Survey(preprocessor, [*map(preprocessor.shape_for, grids)], labels.classes(trusted_labels))


def _require_same_colours(item: Item, labels: set[int], colours: dict[int, tuple[list[int], object]]) -> None:
    """A palette's indices are the labels. A program that shrinks files may have renumbered each one's."""
    palette = palette_of(item)
    for label in labels if palette else ():
        own = (palette or [])[3 * label : 3 * label + 3]
        colour, first = colours.setdefault(label, (own, source_of(item, mask=True)))
        if colour != own:
            raise UsageError(
                f"Index {label} has the colour {own} in {source_of(item, mask=True)}, and {colour} in "
                f"{first}. A palette's indices are the labels, so all masks need the same palette."
            )


class Store:
    """Prepares samples. Those past the room in memory are mapped from files, which forked workers share."""

    def __init__(self, preprocessor: Preprocessor, labels: list[int], reader: ScanReader) -> None:
        self.preprocessor, self.labels, self.reader = preprocessor, labels, reader
        self.room = IN_MEMORY

    def samples(self, items: Sequence[Item], to_crop: bool) -> list[Sample]:
        arrays = self._prepared(items, to_crop)
        with tempfile.TemporaryFile() as file:  # it lasts for as long as it is mapped

            def kept(array: np.ndarray) -> np.ndarray | tuple[int, tuple[int, ...], np.dtype]:
                self.room -= array.nbytes
                if self.room >= 0:
                    return array
                offset = file.seek(-file.tell() % 8, 1)
                file.write(array.data)
                return offset, array.shape, array.dtype

            held = [
                (sample._replace(x=np.empty(0), y=np.empty(0)), kept(sample.x), kept(sample.y))
                for sample in arrays
            ]
            file.flush()
            mapped = np.memmap(file, mode="r") if file.tell() else None

        def found(place: np.ndarray | tuple[int, tuple[int, ...], np.dtype]) -> np.ndarray:
            return (
                place if isinstance(place, np.ndarray) else np.ndarray(place[1], place[2], mapped, place[0])
            )

        return [sample._replace(x=found(x), y=found(y)) for sample, x, y in held]

    def _prepared(self, items: Sequence[Item], to_crop: bool) -> Iterator[Sample]:
        for item in items:
            scan, mask = self.reader.labelled(item)
            x = self.preprocessor(scan, source_of(item)).numpy()
            y = np.ascontiguousarray(self._classes(nearest(mask, x.shape[:-1]) if to_crop else mask, item))
            yield Sample(item.name, x, y, _places(y) if to_crop else [])

    def _classes(self, mask: np.ndarray, item: Item) -> np.ndarray:
        if mask.dtype == bool:
            mask = mask * (self.labels[1] if len(self.labels) == 2 else 1)
        found, labels = set(np.unique(mask).tolist()) - {UNLABELLED}, self.labels
        if unknown := sorted(found - set(labels)):
            raise UsageError(
                f"{source_of(item, mask=True)} has the label {unknown[0]}, which no training mask has; they "
                f"have {labels}. Mend it, set task.ignore, or split the data so that training sees every "
                "class."
            )
        classes = np.full(mask.shape, -1, np.int8)
        for label in found:
            classes[mask == label] = labels.index(label)
        return classes


def _places(y: np.ndarray) -> list[np.ndarray]:
    places = []
    for label in np.unique(y[y > 0]):
        cells = np.flatnonzero(y == label)
        chosen = np.random.default_rng(0).choice(cells, min(len(cells), PLACES), replace=False)
        places.append(np.stack(np.unravel_index(chosen, y.shape), 1))
    return places


def example() -> list[Item]:
    """Discs and squares, striped in different directions, on noise, in pictures of mixed sizes."""
    rng, items = np.random.default_rng(0), list[Item]()
    for index in range(80):
        rows, columns = np.indices(rng.integers(40, 65, 2).tolist())
        mask = np.zeros(rows.shape, np.uint8)
        for label, norm in ((1, 2), (2, np.inf)):
            offsets = np.stack([rows, columns], -1) - rng.uniform(0.2, 0.8, 2) * rows.shape
            mask[np.linalg.norm(offsets, norm, -1) < rng.uniform(5, 9)] = label
        stripes = np.where(mask == 2, np.cos(1.5 * rows), np.cos(1.5 * columns))
        image = (mask > 0) * (1 + 0.6 * stripes) + rng.normal(0, 0.4, mask.shape)
        items.append(InMemory(f"example {index}", image * 10 ** rng.uniform(0, 3), mask))
    return items
