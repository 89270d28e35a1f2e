"""Image classification. A model takes pixels in [0, 1], channels last."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL.Image import Resampling
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data import Batch, Classification, Description, Scaling, Task
from tdtrain.data.baselines import majority_baseline
from tdtrain.data.draws import Draw
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError
from tdtrain.figures.pictures import pictures_figure
from tdtrain.files import write_csv
from tdtrain.lattice.geometry import Lattice

from ..arguments import checked
from ..splitting import Shares, shuffled_splits
from .files import GREY_MODES, Pictures, find_pictures, pictures_in_memory

CACHE_BYTES = 2**31  # a split that decodes to less is decoded once
MAX_GUESSED_SIDE = 224
SURVEYED = 1000  # training images that settle the size, the colour mode and the scaling


class Images(Task):
    """Classify images, of any sizes and colour modes.

    Args:
        path: class folders, split folders that hold class folders, Parquet files, or a hub id.
        test_path: the same, to be the test split.
        image, label: the columns of a Parquet file or hub data set.
        size: a side or `(height, width)`; by default the median size, scaled to at most 224.
        channels: 1 or 3; by default 1 if the images are grey.
        mean, std: of pixels in [0, 1], for each channel; by default fitted on training images.
        resample: the filter that resizes; by default bilinear.
        flip, crop: mirror half of the training images; shift each by up to this many pixels.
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
        _trained: Description | None = None,
    ) -> None:
        self.flip, self.crop, self.objective = flip, crop, Classification(label_smoothing=0.1)
        found = {} if _trained and test_path else find_pictures(str(path), "task.path", image, label)
        if test_path:
            found["test"] = _tested(find_pictures(str(test_path), "task.test_path", image, label))
        if (
            "test" in found
            and not any(each is not None for each in found["test"].labels or ())
            and not test_path
        ):
            del found["test"]  # a competition's test images have no labels
        if _trained and test_path:
            self.indices = {"test": torch.arange(len(found["test"].images))}
        elif "train" not in found:
            raise UsageError(
                f"task.path={path} has the splits {', '.join(found) or 'none'}, and needs train."
            )
        else:
            given = {name: len(each.images) for name, each in found.items() if name != "train"}
            self.indices = shuffled_splits(len(found["train"].images), split, seed, given)
        self.pictures = {name: found.get(name) or found["train"] for name in self.indices}
        self.classes = _trained.facts["classes"] if _trained else _classes(list(found.values()))
        self.labels = {
            name: _numbered(self.pictures[name], self.classes)[rows] for name, rows in self.indices.items()
        }
        self.description = _trained or self._describe(size, channels, mean, std, resample)
        self._decoded: dict[str, tuple[Tensor, Tensor]] = {}

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        if isinstance(size := options.get("size"), int | tuple):
            shape = (size, size) if isinstance(size, int) else size
            trained = replace(trained, lattice=Lattice(shape, trained.lattice.names))
        return cls(**options, _trained=trained)

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        if target.suffix != ".csv":
            raise UsageError(f"output={target} must end in .csv.")
        write_csv(target, cls.predict_data(trained, options, forward, source))

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """A DataFrame for a path or a list of paths or PIL images; labels for an array of images."""
        import pandas as pd

        if not isinstance(data, str | Path):
            found = [pictures_in_memory(data)]
        elif Path(data).expanduser().exists():
            found = list(find_pictures(str(data), "input", options.get("image"), None).values())
        else:
            raise UsageError(f"input={data}: there is no such file or folder.")
        table: list[tuple[str, Any, float]] = []
        for pictures in found:
            for rows in torch.arange(len(pictures.images)).split(32):
                best = forward(_pixels(pictures, rows, trained) / 255, None).softmax(-1).max(-1)
                labels = [trained.facts["classes"][index] for index in best.indices.tolist()]
                table += zip(map(pictures.name, rows.tolist()), labels, best.values.tolist(), strict=True)
        if isinstance(data, np.ndarray | Tensor):
            return np.array([label for _, label, _ in table])
        return pd.DataFrame(table, columns=["image", "label", "probability"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoded": {}}

    def size(self, split: Split) -> int:
        return len(self.indices[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        rows, shape = self.indices[split], (*self.description.lattice.shape, self.description.d_input)
        if len(rows) * math.prod(shape) > CACHE_BYTES:
            pixels = _pixels(self.pictures[split], rows[samples], self.description)
            return Batch(pixels / 255, self.labels[split][samples])
        if split not in self._decoded:
            self._decoded[split] = (
                torch.empty(len(rows), *shape, dtype=torch.uint8),
                torch.zeros(len(rows), dtype=torch.bool),
            )
        cache, done = self._decoded[split]
        if len(new := samples[~done[samples]]):
            cache[new], done[new] = _pixels(self.pictures[split], rows[new], self.description), True
        return Batch(cache[samples] / 255, self.labels[split][samples])

    def train_batch(self, draw: Draw) -> Batch:
        batch = super().train_batch(draw)
        x, (mirror, down, across) = batch.x, draw.uniform(3).T
        if self.flip:
            x = torch.where(mirror.view(-1, 1, 1, 1) < 0.5, x.flip(2), x)
        if self.crop:
            crops = F.pad(x, (0, 0, *[self.crop] * 4)).unfold(1, x.shape[1], 1).unfold(2, x.shape[2], 1)
            top, left = ((share * (2 * self.crop + 1)).long() for share in (down, across))
            x = crops[torch.arange(len(x)), top, left].permute(0, 2, 3, 1)
        return batch._replace(x=x)

    def baselines(self) -> dict[str, Predict]:
        return {"chance": majority_baseline(self.description.facts["class_counts"])}

    def summary(self) -> dict[str, str]:
        names = ", ".join(map(str, self.classes[:10])) + ", …" * (len(self.classes) > 10)
        colour = "grey" if self.description.d_input == 1 else "RGB"
        return super().summary() | {"pixels": colour, "classes": f"{len(self.classes)}: {names}"}

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        batch = self.batch("test", torch.linspace(0, self.size("test") - 1, 16).long().unique())
        true, predicted = (
            [self.classes[i] for i in each.tolist()] for each in (batch.y, predict(batch).argmax(-1))
        )
        return Findings(figures={"prediction": pictures_figure(batch.x, true, predicted)})

    def _describe(
        self, size: Any, channels: int | None, mean: Any, std: Any, resample: str | None
    ) -> Description:
        pictures, rows = self.pictures["train"], self.indices["train"]
        surveyed = rows[:: math.ceil(len(rows) / SURVEYED)].split(32)
        seen = [(image.size[::-1], image.mode) for part in surveyed for image in pictures.open(part.tolist())]
        usual = np.median([shape for shape, _ in seen], 0)
        guess = np.maximum(usual * min(1, MAX_GUESSED_SIDE / usual.max()), 1).round().astype(int).tolist()
        lattice = Lattice((size, size) if isinstance(size, int) else size or guess, ("height", "width"))
        channels = channels or (1 if all(mode in GREY_MODES for _, mode in seen) else 3)
        counts = self.labels["train"].bincount(minlength=len(self.classes)).tolist()
        facts = {
            "classes": self.classes,
            "class_counts": counts,
            "resample": int(Resampling[(resample or "bilinear").upper()]),
        }
        patch = math.ceil(max(lattice.shape) / (4 if max(lattice.shape) <= 32 else 8))
        described = Description(lattice, channels, len(self.classes), pooled=True, patch=patch, facts=facts)
        if not (mean and std):
            fitted = Scaling.fit(_pixels(pictures, part, described).numpy() / 255 for part in surveyed)
            mean, std = mean or fitted.mean, std or fitted.std
        if {len(mean), len(std)} != {channels}:
            raise UsageError(f"task.mean and task.std need one number for each of the {channels} channel(s).")
        return replace(described, input_scaling=Scaling(mean, std))


def _pixels(pictures: Pictures, rows: Tensor, described: Description) -> Tensor:
    shape, resample = described.lattice.shape, described.facts["resample"]
    return torch.from_numpy(pictures.pixels(rows.tolist(), shape, described.d_input, resample))


def _tested(found: dict[str, Pictures]) -> Pictures:
    return found.get("test") or found.get("val") or found["train"]


def _classes(splits: list[Pictures]) -> list[Any]:
    classes = sorted({label for pictures in splits for label in pictures.labels or () if label is not None})
    if len(classes) < 2:
        raise UsageError(
            f"{splits[0].source} has {len(classes)} class(es), and needs two or more. "
            "Put each class in a folder of its own, or name the label column with task.label=."
        )
    return classes


def _numbered(pictures: Pictures, classes: list[Any]) -> Tensor:
    """By name, never by position: a test folder may lack a class."""
    number = {label: index for index, label in enumerate(classes)}
    for row, label in enumerate(pictures.labels or [None]):
        if label not in number:
            problem = "has no class" if label is None else f"has the class {label!r}, which the run never saw"
            raise UsageError(
                f"Image {pictures.name(row)} of {pictures.source} {problem}. Label or remove it."
            )
    return torch.tensor([number[label] for label in pictures.labels or ()])
