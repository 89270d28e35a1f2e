"""Image classification. A model takes pixels in [0, 1], channels last."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from PIL.Image import Resampling
from pydantic import FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Classification, Description, Draw, Findings, Forward, Predict, Split
from tdtrain.data.baselines import majority_baseline
from tdtrain.data.listing import users_files
from tdtrain.data.task import Inputs
from tdtrain.errors import UsageError, without_notes
from tdtrain.figures.pictures import pictures_figure
from tdtrain.files import write_csv

from ..rasters import Bands
from ..samples.augmentation import augmented
from ..samples.catalog import Catalog
from ..samples.class_scores import add_class_scores
from ..samples.defaults import NO_MOVES, harmless_moves, sample_defaults
from ..samples.keys import SplitKeys
from ..samples.simple_models import simple_models
from ..samples.split_names import SplitNames
from ..samples.task import SampleTask
from .inspection import inspect_all
from .listing import is_data
from .pictures import Pictures
from .prediction import image_batches, predict_images
from .preprocessing import (
    as_trained,
    decoder_of,
    fit_preprocessing,
    lattice_of,
    pixels_summary,
    require_fitting,
)
from .sources import ImageFinder, files_of, groups_of
from .splits import evaluation_splits, training_splits

Level = FiniteFloat | list[FiniteFloat]
CACHE_BYTES = 2**31  # a split that decodes to less is decoded once


@dataclass(frozen=True)
class ImageKeys(SplitKeys):
    path: str | Path
    test_path: str | Path | None = None
    image: str | None = None
    label: str | None = None
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    channels: PositiveInt | None = None
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    resample: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] | None = None
    flip: bool = False
    crop: NonNegativeInt = 0
    _: KW_ONLY
    config: str | None = None
    revision: str | None = None
    split_names: SplitNames = None
    bands: Bands | None = None
    value_range: tuple[Level, Level] | None = None

    @property
    def source(self) -> ImageFinder:
        column = self.groups if isinstance(self.groups, str) else None
        return ImageFinder(self.image, self.label, self.config, self.revision, self.split_names, column)


class Inspected(NamedTuple):
    pictures: Pictures
    facts: np.ndarray


class Images(SampleTask[Inspected], keys=ImageKeys):
    """Classify images, of any sizes and colour modes.

    Args:
        path: class folders, split folders that hold class folders, Parquet files, or a hub id.
        test_path: the same, to be the test split.
        image, label: the columns of a Parquet file or hub data set.
        config, revision: of a hub data set.
        split_names: which split a folder, file or hub split of another name is, as `{"eval": "test"}`;
            or `"none"` if no name is a split.
        bands: `all` bands and pages; grey or RGB `colour`; or only what is `visible` of more bands.
        value_range: the 16-bit or float values that are black and white, for all channels or as two lists.
            By default, the range that the images use.
        size: a side or `(height, width)`; by default the median size, scaled to at most 224.
        channels: by default 1 for grey images, 3 for colour, and otherwise one for each band.
        mean, std: of pixels in [0, 1], for each channel; by default fitted on training images.
        resample: the filter that resizes; by default bilinear.
        flip, crop: mirror half of the training images; shift each by up to this many pixels. Unless they are
            given, `tdtrain.train` chooses them from the data.
    """

    keys: ImageKeys
    automatic = ("channels", "mean", "std", "resample")
    for_training = ("flip", "crop")
    _with_unlabelled = False

    def read(self) -> dict[Split, Inspected]:
        keys = self.keys
        if keys.size:
            lattice_of(keys.size)  # checks its limit before any image is read
        splits, self.classes, self._found = training_splits(
            keys.source, keys.path, keys.test_path, self._with_unlabelled
        )
        if len(self.classes) < 2:
            self.lacks_targets = (
                f"{keys.path} has {len(self.classes)} class(es), and needs two or more. Give the folder that "
                "holds a folder for each class, or name the label column with task.label=."
            )
        return self._inspected(splits)

    def for_pretraining(self) -> Self:
        train = self.pools["train"].pictures
        if len(train) == len(train.images):
            return self
        task = self._shallow_copy(_with_unlabelled=True)
        with without_notes():
            task._fit(task._divide(task.read()))
        return task

    def read_to_evaluate(self) -> dict[Split, Inspected]:
        keys = self.keys
        self.classes = self.description.classes or []
        return self._inspected(evaluation_splits(self.description, keys.source, keys.path, keys.test_path))

    def catalog(self, pool: Inspected) -> Catalog:
        pictures, facts = pool
        catalog = Catalog.of([facts["thumbnail"]], digests=facts["digest"], names=files_of(pictures))
        known = set(self.classes)
        catalog = catalog.labelled([str(label) for label in pictures.labels])
        classes = np.where([label in known for label in pictures.labels], catalog.classes, 0)
        return replace(catalog, classes=classes).grouped(groups_of(pictures))

    def fit(self) -> Description:
        splits = {split: self._part(split) for split in self.rows}
        train, self.flip, self.crop = splits["train"], self.keys.flip, self.keys.crop
        described = fit_preprocessing(*train, len(self.classes), vars(self.keys))
        if self.crop > (side := max(described.lattice.shape)):
            raise UsageError(f"task.crop={self.crop} is past the limit of {side} pixels, the images' side.")
        for part in splits.values():
            require_fitting(*part, described, self.keys.rules)
        counts = Counter(train.pictures.labels)
        facts = described.facts | self._found | {"class_counts": [counts[label] for label in self.classes]}
        return replace(
            described, classes=self.classes, inherited_keys=preprocessing_keys(described), facts=facts
        )

    def describe_test(self) -> Description:
        described = as_trained(self.description, vars(self.keys))
        require_fitting(*self._part("test"), described, self.keys.rules)
        return described

    @classmethod
    def fitted_keys(cls, trained: Description) -> dict[str, Any]:
        """Other images may have another size and range."""
        return {key: trained.inherited_keys[key] for key in cls.automatic}

    def choices(self) -> dict[str, Any]:
        chosen = (self.description.inherited_keys | {"bands": self.description.facts["bands"]}).items()
        return {key: value for key, value in chosen if value is not None and getattr(self.keys, key) is None}

    def load(self) -> None:
        self.classes, self.objective = self.description.classes or [], Classification(label_smoothing=0.1)
        self.pictures = {split: self._part(split).pictures for split in self.rows}
        number = {label: index for index, label in enumerate(self.classes)}
        self.labels = {
            split: torch.tensor([number.get(label, -1) for label in pictures.labels])
            for split, pictures in self.pictures.items()
        }
        self._decoded: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def predict(self, forward: Forward, data: Any) -> Any:
        """A DataFrame for a path or a list of paths or PIL images; labels for an array of images."""
        table = predict_images(self.description, vars(self.keys), forward, data)
        return np.array(table["label"].tolist()) if isinstance(data, np.ndarray | Tensor) else table

    @classmethod
    def inputs_of(cls, trained: Description, options: dict[str, Any], data: Any) -> Iterator[Inputs]:
        return (Inputs(x) for _, x in image_batches(trained, vars(cls._for_run(trained, options).keys), data))

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        if target.suffix != ".csv":
            raise UsageError(f"output={target} must end in .csv.")
        write_csv(target, cls.predict_data(trained, options, forward, source))

    @classmethod
    def data_files(cls, path: Path) -> list[Path]:
        return [file for file in users_files(path, is_data) if file.exists()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoded": {}}

    def batch(self, split: Split, samples: Tensor) -> Batch:
        pictures, decoder, rows = (
            self.pictures[split],
            decoder_of(self.description, self.keys.rules),
            samples.numpy(),
        )
        dtype = np.float32 if decoder.value_range else np.uint8
        shape = (len(pictures), *decoder.shape, decoder.channels)
        if np.prod(shape) * np.dtype(dtype).itemsize > CACHE_BYTES:
            pixels = decoder.pixels(pictures.at(rows.tolist()), dtype)
        else:
            if split not in self._decoded:
                self._decoded[split] = np.empty(shape, dtype), np.zeros(len(pictures), bool)
            cache, done = self._decoded[split]
            if len(new := np.unique(rows[~done[rows]])):
                cache[new], done[new] = decoder.pixels(pictures.at(new.tolist()), dtype), True
            pixels = cache[rows]
        return Batch(torch.from_numpy(pixels) / 255, self.labels[split][samples])

    def train_batch(self, draw: Draw) -> Batch:
        batch = super().train_batch(draw)
        return batch._replace(x=augmented(batch.x, draw, self.flip, self.crop))

    def defaults(self) -> dict[str, Any]:
        is_labelled = not (self.lacks_targets or self._with_unlabelled)
        return sample_defaults(self) | {"task": harmless_moves(self, fill=0.0) if is_labelled else NO_MOVES}

    def baselines(self) -> dict[str, Predict]:
        chance = {"chance": majority_baseline(self.description.facts["class_counts"])}
        return chance | (simple_models(self) if "train" in self.pictures else {})

    def summary(self) -> dict[str, str]:
        facts = self.description.facts
        names = ", ".join(map(str, self.classes[:10])) + (", …" if len(self.classes) > 10 else "")
        pixels = pixels_summary(self.description)
        revision = {"revision": facts["revision"]} if facts.get("revision") else {}
        return super().summary() | {"pixels": pixels, "classes": f"{len(self.classes)}: {names}"} | revision

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        batch = self.batch("test", torch.linspace(0, self.size("test") - 1, 16).long().unique())
        guessed = torch.cat(
            [predict(batch.take(part)) for part in torch.arange(batch.size).split(batch_size)]
        )
        true, predicted = ([self.classes[i] for i in y.tolist()] for y in (batch.y, guessed.argmax(-1)))
        findings = Findings(figures={"prediction": pictures_figure(batch.x.clamp(0, 1), true, predicted)})
        add_class_scores(findings, self, predict, batch_size, self.classes)
        return findings

    def _inspected(self, splits: dict[Split, Pictures]) -> dict[Split, Inspected]:
        return {
            split: Inspected(pictures, inspect_all(pictures, self.keys.bands, self.keys.rules))
            for split, pictures in splits.items()
        }

    def _part(self, split: Split) -> Inspected:
        pool, rows = self.pools[split], self.rows[split]
        return Inspected(pool.pictures.take(rows.tolist()), pool.facts[rows])


def preprocessing_keys(described: Description) -> dict[str, Any]:
    """The keys that prepare other images as these were."""
    assert described.input_scaling
    return described.input_scaling._asdict() | {
        "size": list(described.lattice.shape),
        "channels": described.d_input,
        "resample": Resampling(described.facts["resample"]).name.lower(),
        "value_range": described.facts.get("value_range"),
    }
