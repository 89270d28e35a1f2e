"""A class for each pixel or voxel."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Description, Task
from tdtrain.data.baselines import majority_baseline
from tdtrain.data.draws import Draw
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.geometry import Lattice

from ..arguments import checked, require_as_trained
from ..samples.overlap import check_unseen, remember
from ..samples.splitting import Shares, split_groups
from .crops import Cropper
from .files import Case, class_names, folder_pairs, labelled_cases
from .findings import segmentation_findings
from .objective import WHOLE, Overlap
from .prediction import Segmenter
from .preprocessing import Preprocessor, window_for
from .samples import InMemory, Item, Store, example, survey
from .scans import palette_of
from .windows import SlidingWindows

Millimetres = Annotated[float, Field(gt=0, allow_inf_nan=False)]
AXES = {2: ("height", "width"), 3: ("x", "y", "z")}
TOKENS = 1024  # the most that `model.patch=auto` leaves, unless the patch would be wider than 4
OVERLAP = 0.25
LARGEST_WINDOW = 2**26
EXAMPLE_STEPS = 400


class Segmentation(Task):
    """Segment images or NIfTI volumes of mixed sizes: `Segmentation("folder")`.

    Args:
        path: a folder with `images/` and `masks/`, or `imagesTr/` and `labelsTr/`. None runs an example.
        test_path: the same, to be the test split.
        images, masks: arrays in place of a path, each a list or a stack. Channels come last.
        ignore: a label that is neither learned nor scored.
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
        split: train, validation and test, as shares or counts, after a shuffle.
        seed: of that shuffle.
    """

    mixed_sizes = True

    @checked
    def __init__(
        self,
        path: str | Path | None = None,
        test_path: str | Path | None = None,
        images: Any = None,
        masks: Any = None,
        ignore: int | None = None,
        window: list[PositiveInt] | None = None,
        overlap: Annotated[float, Field(ge=0, le=0.9)] = OVERLAP,
        spacing: list[Millimetres] | None = None,
        normalize: Literal["sample", "dataset"] = "sample",
        foreground: Annotated[float, Field(ge=0, le=1)] = 0.5,
        augment: Annotated[float, Field(ge=0, le=4)] = 0.5,
        flip: Sequence[str] = (),
        split: Shares = (0.8, 0.1, 0.1),
        seed: int = 0,
        distort: Annotated[float, Field(ge=0, le=4)] = 0.0,
        slice_axis: str | None = None,
        _trained: Description | None = None,
    ) -> None:
        in_memory = images is not None or masks is not None
        self.is_example = path is None and not in_memory
        if in_memory and path is not None and not _trained:
            raise UsageError("Give either a path, or images and masks as arrays.")
        if is_other_data := bool(_trained) and (test_path is not None or in_memory):
            items = {"test": _tested(test_path) if test_path else _in_memory(images, masks)}
        else:
            groups = (
                {"train": _in_memory(images, masks) if in_memory else example()}
                if path is None
                else _cases(path)
            )
            items = split_groups(groups | ({"test": _tested(test_path)} if test_path else {}), split, seed)

        if _trained:
            facts, items = _trained.facts, {"test": items["test"]}
            preprocessor, labels = Preprocessor(**facts["preprocessor"]), facts["labels"]
        else:
            preprocessor, shapes, labels = survey(items["train"], spacing, normalize == "dataset", ignore)
            lattice = _lattice(window or window_for(shapes), len(preprocessor.spacing))
        lattice = _trained.lattice if _trained else lattice
        windows = _windows(lattice, labels, overlap, flip)
        if slice_axis is not None:
            require_choice("task.slice_axis", slice_axis, lattice.names)
        store = Store(preprocessor, labels, ignore)
        self.samples = {name: store.samples(each, to_crop=name == "train") for name, each in items.items()}
        digests = {name: np.array([each.digest for each in own]) for name, own in self.samples.items()}
        if not _trained:
            names, first = class_names(Path(path).expanduser()) if path else {}, items["train"][0]
            facts = {
                "preprocessor": preprocessor._asdict(),
                "labels": labels,
                "classes": [names.get(label, str(label)) for label in labels],
                "palette": palette_of(first.mask) if isinstance(first, Case) and first.mask else None,
            }
            seen = remember(np.concatenate([digests["train"], digests["val"]]), digests["test"])
        self.description = _trained or Description(
            lattice, preprocessor.channels, len(labels), patch=_patch(lattice), facts=facts, arrays=seen
        )
        source = str(test_path or path or "the arrays")
        check_unseen(self.description.arrays, digests["test"], source, cut=not is_other_data)
        self.objective: Overlap = Overlap(windows, labels)
        across = lattice.names.index(slice_axis) if slice_axis else None
        self.cropper = Cropper(
            lattice.shape, preprocessor.spacing, foreground, augment, windows.flips, distort, across
        )

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        _require_same_model(trained, options)
        return cls(**options, _trained=trained)

    @classmethod
    def predict_folder(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path
    ) -> dict[str, Callable[[Path], None]]:
        return _segmenter(trained, options, forward).writers(source)

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        return _segmenter(trained, options, forward).masks(data)

    @classmethod
    def data_files(cls, path: Path) -> list[Path]:
        """Of a data set's folder, only the images and masks, so that predictions may be kept beside them."""
        folders = [folder for pair in folder_pairs(path).values() for folder in pair]
        if folders or not path.is_dir():
            return [file for each in folders or [path] for file in Task.data_files(each)]
        return [
            file
            for file in Task.data_files(path)
            if file.parent == path or "images" in file.parent.name.lower()
        ]

    def size(self, split: Split) -> int:
        return len(self.samples[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        if len(samples) > 1:
            raise UsageError("Whole samples differ in shape, so Segmentation gives them one at a time.")
        sample = self.samples[split][int(samples)]
        return Batch(
            torch.tensor(sample.x)[None], torch.tensor(sample.y).long()[None], None, {WHOLE: torch.ones(1)}
        )

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        return super().batches(split, 1)

    def train_batch(self, draw: Draw) -> Batch:
        if "train" in self.samples:
            return self.cropper.batch(self.samples["train"], draw)
        first = self.samples["test"][0]  # a task that only evaluates is asked for crops to show its model
        return self.cropper.batch([first._replace(y=np.zeros(first.x.shape[:-1], np.int8))], draw)

    def baselines(self) -> dict[str, Predict]:
        return {"background": majority_baseline([1] + [0] * (self.description.d_output - 1))}

    def defaults(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"batch_size": 8} if self.description.lattice.rank == 2 else {}
        steps = {"max_steps": EXAMPLE_STEPS, "val_check_interval": EXAMPLE_STEPS // 4}
        return keys | ({"trainer": steps} if self.is_example else {})

    def summary(self) -> dict[str, str]:
        facts, general = self.description.facts, super().summary()
        sizes = " × ".join(f"{each:.3g}" for each in self.cropper.spacing)
        spacing = f", at {sizes} mm" if self.description.lattice.rank == 3 else ""
        return {
            "window": f"{general['lattice']}{spacing}",
            "samples": general["samples"],
            "input": f"{self.description.d_input} channel(s)",
            "classes": f"{facts['classes'][0]} (the background), {', '.join(facts['classes'][1:])}",
        }

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        names, classes = [each.name for each in self.samples["test"]], self.description.facts["classes"]
        return segmentation_findings(predict, self.objective, self.batches("test", 1), names, classes)


def _cases(path: str | Path, key: str = "task.path") -> dict[str, list[Item]]:
    return {split: [*cases] for split, cases in labelled_cases(Path(path).expanduser(), key).items()}


def _tested(path: str | Path) -> list[Item]:
    """Those of the test folder, or else all."""
    groups = _cases(path, "task.test_path")
    return groups.get("test") or [case for group in groups.values() for case in group]


def _in_memory(images: Any, masks: Any) -> list[Item]:
    kinds = (list, tuple, np.ndarray, Tensor)
    if not (isinstance(images, kinds) and isinstance(masks, kinds) and len(images) == len(masks) > 0):
        raise UsageError("images and masks must be equally many arrays, each in a list or a stack.")
    pairs = enumerate(zip(images, masks, strict=True))
    return [InMemory(f"sample {i}", np.asarray(image), np.asarray(mask)) for i, (image, mask) in pairs]


def _lattice(window: list[int], rank: int) -> Lattice:
    if len(window) != rank or math.prod(window) > LARGEST_WINDOW:
        raise UsageError(f"task.window={window} needs {rank} lengths, and at most {LARGEST_WINDOW:,} cells.")
    return Lattice(window, AXES[rank])


def _patch(lattice: Lattice) -> int:
    return next((patch for patch in (1, 2) if lattice.n_cells <= TOKENS * patch**lattice.rank), 4)


def _windows(lattice: Lattice, labels: Sequence[int], overlap: float, flip: Sequence[str]) -> SlidingWindows:
    for axis in flip:
        require_choice("axis in task.flip", axis, lattice.names)
    return SlidingWindows(
        lattice.shape, len(labels), overlap, sorted({lattice.names.index(axis) for axis in flip})
    )


def _require_same_model(trained: Description, options: dict[str, Any]) -> None:
    preprocessor = Preprocessor(**trained.facts["preprocessor"])
    fixed = {"window": list(trained.lattice.shape), "spacing": preprocessor.spacing}
    require_as_trained(options, fixed | {"normalize": "dataset" if preprocessor.intensities else "sample"})


def _segmenter(trained: Description, options: dict[str, Any], forward: Forward) -> Segmenter:
    _require_same_model(trained, options)
    return Segmenter(
        trained,
        _windows(
            trained.lattice, trained.facts["labels"], options.get("overlap", OVERLAP), options.get("flip", ())
        ),
        forward,
    )
