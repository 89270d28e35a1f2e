"""A class for each pixel or voxel."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Description, Draw, Findings, Forward, Predict, Split, Task
from tdtrain.data.baselines import majority_baseline
from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.geometry import Lattice

from ..rasters import Bands, later_bands
from ..samples.catalog import Catalog
from ..samples.keys import SplitKeys
from ..samples.task import SampleTask, all_to_test
from .cataloguing import catalog_of
from .crops import Cropper
from .files import class_names, folder_pairs, labelled_cases
from .findings import segmentation_findings
from .labels import ignored_labels
from .objective import WHOLE, Overlap
from .prediction import Segmenter
from .preprocessing import Preprocessor, window_for
from .samples import Store, example, survey
from .scans import InMemory, Item, ScanReader, palette_of, suitable_bands
from .windows import SlidingWindows

Millimetres = Annotated[float, Field(gt=0, allow_inf_nan=False)]
AXES = {2: ("height", "width"), 3: ("x", "y", "z")}
TOKENS = 1024  # the most that `model.patch=auto` leaves, unless the patch would be wider than 4
LARGEST_WINDOW = 2**26
EXAMPLE_STEPS = 400


@dataclass(frozen=True)
class SegmentationKeys(SplitKeys):
    path: str | Path | None = None
    test_path: str | Path | None = None
    images: Any = None
    masks: Any = None
    ignore: int | list[int] | None = None
    window: list[PositiveInt] | None = None
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.25
    spacing: list[Millimetres] | None = None
    normalize: Literal["sample", "dataset"] = "sample"
    foreground: Annotated[float, Field(ge=0, le=1)] = 0.5
    augment: Annotated[float, Field(ge=0, le=4)] = 0.5
    flip: Sequence[str] = ()
    _: KW_ONLY
    distort: Annotated[float, Field(ge=0, le=4)] = 0.0
    slice_axis: str | None = None
    bands: Bands | None = None
    colour_bits: Literal[8, 16] = 16

    @property
    def in_memory(self) -> bool:
        return self.images is not None or self.masks is not None


class Segmentation(SampleTask[Sequence[Item]], keys=SegmentationKeys):
    """Segment images or volumes of mixed sizes: `Segmentation("folder")`.

    Args:
        path: a folder with `images/` and `masks/`, or `imagesTr/` and `labelsTr/`. None runs an example.
        test_path: the same, to be the test split.
        images, masks: arrays in place of a path, each a list or a stack. Channels come last.
        ignore: labels that are neither learned nor scored. By default, the one that nnU-Net's
            `dataset.json` calls so. `[]` says that every label is a class.
        bands: `all` bands and pages; grey or RGB `colour`; or only what is `visible` of more bands.
        colour_bits: 8 keeps only the high byte of 16-bit colour.
        window: the shape of a training crop and of a sliding window. By default it follows the data.
        overlap: the least share of a sliding window that the next one covers too.
        spacing: what volumes are resampled to, in millimetres. By default, their median.
        normalize: standardise each `sample` by itself, or all by the `dataset`'s values, as suits CT.
        foreground: the share of crops that are made to hold some foreground.
        augment: how much crops are turned, scaled and brightened. 0 is not at all.
        distort: how much crops are warped, shaded and made noisy. It is for long runs on few samples.
        slice_axis: the axis across the slices that were scanned or labelled one by one. Crops are then
            turned, scaled and warped only within slices.
        flip: axes along which crops are mirrored, and mirrored windows are averaged.
    """

    keys: SegmentationKeys
    automatic = ("window", "spacing")
    for_training = ("foreground", "augment", "distort", "slice_axis")
    mixed_sizes = True

    def read(self) -> dict[Split, Sequence[Item]]:
        keys, found = self.keys, self._found()
        self._names = class_names(Path(keys.path).expanduser()) if keys.path else {}
        bands = keys.bands or suitable_bands(found.get("train", ()))
        self.reader = ScanReader(
            keys.rules, bands, keys.colour_bits, ignored_labels(keys.ignore, self._names)
        )
        return found

    def read_to_evaluate(self) -> dict[Split, Sequence[Item]]:
        keys, self.reader = self.keys, self._run_reader()
        if keys.test_path:
            return all_to_test(_cases(keys.test_path, "task.test_path"))
        return {"test": _in_memory(keys.images, keys.masks)} if keys.in_memory else self._found()

    def catalog(self, pool: Sequence[Item]) -> Catalog:
        return catalog_of(pool, self.reader)

    def fit(self) -> Description:
        keys, items = self.keys, self._items("train")
        named = None if keys.ignore == [] else self._names
        preprocessor, shapes, labels = survey(
            items, self.reader, keys.spacing, keys.normalize == "dataset", named
        )
        lattice = _lattice(keys.window or window_for(shapes), len(preprocessor.spacing))
        facts = {
            "preprocessor": preprocessor._asdict(),
            "labels": labels,
            "palette": palette_of(items[0]),
            "ignored": self.reader.ignore,
        }
        classes = [self._names.get(label, str(label)) for label in labels]
        return Description(
            lattice,
            preprocessor.channels,
            len(labels),
            patch=_patch(lattice),
            other_shape="larger",
            classes=classes,
            facts=facts,
        )

    @classmethod
    def fitted_keys(cls, trained: Description) -> dict[str, Any]:
        preprocessor = Preprocessor(**trained.facts["preprocessor"])
        spacing = {"spacing": preprocessor.spacing} if trained.lattice.rank == 3 else {}
        normalize = "dataset" if preprocessor.intensities else "sample"
        return {"window": list(trained.lattice.shape), "normalize": normalize} | spacing

    def choices(self) -> dict[str, Any]:
        bands = {} if self.keys.bands else {"bands": self.reader.bands}
        ignore = {"ignore": self.reader.ignore} if self.keys.ignore is None and self.reader.ignore else {}
        return super().choices() | bands | ignore

    def load(self) -> None:
        keys, lattice, facts = self.keys, self.description.lattice, self.description.facts
        preprocessor, windows = Preprocessor(**facts["preprocessor"]), self._windows()
        if keys.slice_axis is not None:
            require_choice("task.slice_axis", keys.slice_axis, lattice.names)
        store, self.classes = (
            Store(preprocessor, facts["labels"], self.reader),
            self.description.classes or [],
        )
        self.samples = {
            split: store.samples(self._items(split), to_crop=split == "train") for split in self.rows
        }
        self.objective: Overlap = Overlap(windows, facts["labels"])
        across = lattice.names.index(keys.slice_axis) if keys.slice_axis else None
        self.cropper = Cropper(
            lattice.shape,
            preprocessor.spacing,
            keys.foreground,
            keys.augment,
            windows.flips,
            keys.distort,
            across,
        )

    def predict(self, forward: Forward, data: Any) -> Any:
        return self._segmenter(forward).masks(data)

    @classmethod
    def predict_folder(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path
    ) -> dict[str, Callable[[Path], None]]:
        return cls._for_run(trained, options)._segmenter(forward).writers(source)

    @classmethod
    def data_files(cls, path: Path) -> list[Path]:
        """Of a data set's folder, only the images and masks, so that predictions may be kept beside them."""
        folders = [folder for pair in folder_pairs(path).values() for folder in pair]
        if folders or not path.is_dir():
            return [file for folder in folders or [path] for file in Task.data_files(folder)]
        return [
            file
            for file in Task.data_files(path)
            if file.parent == path or "images" in file.parent.name.lower()
        ]

    def batch(self, split: Split, samples: Tensor) -> Batch:
        if len(samples) > 1:
            raise UsageError("Whole samples differ in shape, so Segmentation gives them one at a time.")
        sample = self.samples[split][int(samples)]
        return Batch(
            torch.tensor(sample.x)[None], torch.tensor(sample.y).long()[None], None, {WHOLE: torch.ones(1)}
        )

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        return super().batches(split, 1)

    @property
    def makes_slabs(self) -> bool:
        return type(self) is Segmentation and "train" in self.samples

    def in_share(self, batch: Batch) -> Batch:
        return batch if WHOLE in (batch.extra or {}) else super().in_share(batch)

    def train_batch(self, draw: Draw) -> Batch:
        if "train" in self.samples:
            return self.own_part(self.cropper.batch(self.samples["train"], draw))
        first = self.samples["test"][0]  # a task that only evaluates is asked for crops to show its model
        return self.cropper.batch([first._replace(y=np.zeros(first.x.shape[:-1], np.int8))], draw)

    def baselines(self) -> dict[str, Predict]:
        return {"background": majority_baseline([1] + [0] * (self.description.d_output - 1))}

    def defaults(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"batch_size": 8} if self.description.lattice.rank == 2 else {}
        steps = {"max_steps": EXAMPLE_STEPS, "val_check_interval": EXAMPLE_STEPS // 4}
        return keys | ({"trainer": steps} if self.keys.path is None and not self.keys.in_memory else {})

    def summary(self) -> dict[str, str]:
        general = super().summary()
        sizes = " × ".join(f"{size:.3g}" for size in self.cropper.spacing)
        spacing = f", at {sizes} mm" if self.description.lattice.rank == 3 else ""
        return {
            "window": f"{general.pop('lattice')}{spacing}",
            **general,
            "input": f"{self.description.d_input} channel(s)",
            "classes": f"{self.classes[0]} (the background), {', '.join(self.classes[1:])}",
        }

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        names = [sample.name for sample in self.samples["test"]]
        return segmentation_findings(predict, self.objective, self.batches("test", 1), names, self.classes)

    def _found(self) -> dict[Split, Sequence[Item]]:
        keys = self.keys
        if keys.in_memory and keys.path is not None:
            raise UsageError("Give either a path, or images and masks as arrays.")
        found: dict[Split, Sequence[Item]] = (
            {"train": _in_memory(keys.images, keys.masks) if keys.in_memory else example()}
            if keys.path is None
            else _cases(keys.path, "task.path")
        )
        return found | (all_to_test(_cases(keys.test_path, "task.test_path")) if keys.test_path else {})

    def _items(self, split: Split) -> list[Item]:
        return [self.pools[split][row] for row in self.rows[split]]

    def _windows(self) -> SlidingWindows:
        lattice = self.description.lattice
        for axis in self.keys.flip:
            require_choice("axis in task.flip", axis, lattice.names)
        flips = sorted({lattice.names.index(axis) for axis in self.keys.flip})
        return SlidingWindows(lattice.shape, self.description.d_output, self.keys.overlap, flips)

    def _segmenter(self, forward: Forward) -> Segmenter:
        return Segmenter(self.description, self._run_reader(), self._windows(), forward)

    def _run_reader(self) -> ScanReader:
        keys, facts = self.keys, self.description.facts
        ignore = facts["ignored"] if keys.ignore is None else ignored_labels(keys.ignore, {})
        return ScanReader(
            keys.rules, later_bands(facts["preprocessor"]["bands"], keys.bands), keys.colour_bits, ignore
        )


def _cases(path: str | Path, key: str) -> dict[Split, Sequence[Item]]:
    return dict(labelled_cases(Path(path).expanduser(), key))


def _in_memory(images: Any, masks: Any) -> list[Item]:
    kinds = (list, tuple, np.ndarray, Tensor)
    if not (isinstance(images, kinds) and isinstance(masks, kinds) and len(images) == len(masks) > 0):
        raise UsageError("images and masks must be equally many arrays, each in a list or a stack.")
    pairs = enumerate(zip(images, masks, strict=True))
    return [InMemory(f"sample {i}", image, mask) for i, (image, mask) in pairs]


def _lattice(window: list[int], rank: int) -> Lattice:
    if len(window) != rank or math.prod(window) > LARGEST_WINDOW:
        raise UsageError(f"task.window={window} needs {rank} lengths, and at most {LARGEST_WINDOW:,} cells.")
    return Lattice(window, AXES[rank])


def _patch(lattice: Lattice) -> int:
    return next((patch for patch in (1, 2) if lattice.n_cells <= TOKENS * patch**lattice.rank), 4)
