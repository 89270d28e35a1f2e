"""Image classification. A model takes pixels in [0, 1], channels last."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Classification, Description, Task
from tdtrain.data.baselines import majority_baseline
from tdtrain.data.draws import Draw
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError
from tdtrain.figures.pictures import pictures_figure
from tdtrain.files import write_csv

from ..arguments import checked
from ..samples.augmentation import augmented
from ..samples.class_scores import class_scores
from ..samples.defaults import sample_defaults
from ..samples.overlap import check_unseen, remember
from ..samples.simple_models import simple_models
from ..samples.split_names import SplitNames
from ..samples.splitting import Shares
from .inspection import inspect_all
from .listing import users_files
from .prediction import predict_images
from .preprocessing import as_trained, decoder_of, fit_preprocessing, lattice_of, note_other_depth
from .sources import Source
from .splits import evaluation_split, training_splits

CACHE_BYTES = 2**31  # a split that decodes to less is decoded once


class Images(Task):
    """Classify images, of any sizes and colour modes.

    Args:
        path: class folders, split folders that hold class folders, Parquet files, or a hub id.
        test_path: the same, to be the test split.
        image, label: the columns of a Parquet file or hub data set.
        config, revision: of a hub data set.
        split_names: which split a folder, file or hub split of another name is, as `{"eval": "test"}`;
            or `"none"` if no name is a split.
        value_range: the 16-bit values that are black and white; by default the range that the images use.
        size: a side or `(height, width)`; by default the median size, scaled to at most 224.
        channels: 1 or 3; by default 1 if the images are grey.
        mean, std: of pixels in [0, 1], for each channel; by default fitted on training images.
        resample: the filter that resizes; by default bilinear.
        flip, crop: mirror half of the training images; shift each by up to this many pixels. Unless they are
            given, `tdtrain.train` chooses them from the data.
        split: train, validation and test, as shares or counts, for the splits that the data lacks.
        seed: shuffles the images before they are split.
    """

    @checked
    def __init__(
        self,
        path: str | Path,
        test_path: str | Path | None = None,
        image: str | None = None,
        label: str | None = None,
        size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None,
        channels: Literal[1, 3] | None = None,
        mean: list[float] | None = None,
        std: list[PositiveFloat] | None = None,
        resample: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] | None = None,
        flip: bool = False,
        crop: NonNegativeInt = 0,
        split: Shares = (0.8, 0.1, 0.1),
        seed: int = 0,
        config: str | None = None,
        revision: str | None = None,
        split_names: SplitNames = None,
        value_range: tuple[FiniteFloat, FiniteFloat] | None = None,
        _trained: Description | None = None,
    ) -> None:
        self.flip, self.crop, self.objective = flip, crop, Classification(label_smoothing=0.1)
        self._decoded: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        options: dict[str, Any] = {"size": size, "channels": channels, "mean": mean, "std": std}
        options |= {"resample": resample, "value_range": value_range}
        if size:
            lattice_of(size)  # checks its limit before any image is read
        source = Source(image, label, config, revision, split_names)
        if _trained:
            self.description = as_trained(_trained, options)
            test, cut = evaluation_split(_trained, source, path, test_path, split, seed)
            self.pictures, facts = {"test": test}, inspect_all(test)
            check_unseen(_trained.arrays, facts["digest"], test.source, cut=cut)
            note_other_depth(test, facts, self.description)
        else:
            self.pictures, known = training_splits(source, path, test_path, split, seed)
            self.description = self._describe(known, options)
        self.classes = self.description.facts["classes"]
        number = {label: index for index, label in enumerate(self.classes)}
        self.labels = {
            name: torch.tensor([number[label] for label in pictures.labels])
            for name, pictures in self.pictures.items()
        }

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        options = {"path": options.get("test_path")} | options
        return cls(**options, _trained=trained)

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        if target.suffix != ".csv":
            raise UsageError(f"output={target} must end in .csv.")
        write_csv(target, predict_images(trained, options, forward, source))

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """A DataFrame for a path or a list of paths or PIL images; labels for an array of images."""
        table = predict_images(trained, options, forward, data)
        return np.array(table["label"].tolist()) if isinstance(data, np.ndarray | Tensor) else table

    @classmethod
    def data_files(cls, path: Path) -> list[Path]:
        return [file for file in users_files(path) if file.exists()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoded": {}}

    def size(self, split: Split) -> int:
        return len(self.pictures[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        pictures, decoder, rows = self.pictures[split], decoder_of(self.description), samples.numpy()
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
        return sample_defaults(self, fill=0.0)

    def baselines(self) -> dict[str, Predict]:
        chance = {"chance": majority_baseline(self.description.facts["class_counts"])}
        return chance | (simple_models(self) if "train" in self.pictures else {})

    def summary(self) -> dict[str, str]:
        facts = self.description.facts
        names = ", ".join(map(str, self.classes[:10])) + ", …" * (len(self.classes) > 10)
        pixels = "grey" if self.description.d_input == 1 else "RGB"
        if kept := facts["value_range"]:
            pixels += f", 16-bit from {kept[0]:g} to {kept[1]:g}"
        revision = {"revision": facts["revision"]} if facts.get("revision") else {}
        return super().summary() | {"pixels": pixels, "classes": f"{len(self.classes)}: {names}"} | revision

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        batch = self.batch("test", torch.linspace(0, self.size("test") - 1, 16).long().unique())
        guessed = torch.cat(
            [predict(batch.take(part)) for part in torch.arange(batch.size).split(batch_size)]
        )
        true, predicted = ([self.classes[i] for i in each.tolist()] for each in (batch.y, guessed.argmax(-1)))
        return Findings(
            figures={"prediction": pictures_figure(batch.x.clamp(0, 1), true, predicted)},
            tables={"classes": class_scores(self, predict, batch_size, self.classes)},
        )

    def _describe(self, known: dict[str, Any], options: dict[str, Any]) -> Description:
        facts = {name: inspect_all(pictures) for name, pictures in self.pictures.items()}
        described = fit_preprocessing(self.pictures["train"], facts["train"], len(known["classes"]), options)
        if self.crop > (side := max(described.lattice.shape)):
            raise UsageError(f"task.crop={self.crop} is past the limit of {side} pixels, the images' side.")
        kept = remember(np.concatenate([facts["train"], facts["val"]])["digest"], facts["test"]["digest"])
        check_unseen(kept, facts["test"]["digest"], self.pictures["test"].source)
        if described.facts["value_range"] or not facts["train"]["wide"].any():
            for name, pictures in self.pictures.items():
                note_other_depth(pictures, facts[name], described)
        counts = Counter(self.pictures["train"].labels)
        known = known | {"class_counts": [counts[label] for label in known["classes"]]}
        return replace(described, facts=described.facts | known, arrays=kept)
