"""The user's own arrays: a value or a class, for each cell or for each sample."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Classification, Description, Regression, Scaling, Task
from tdtrain.data.baselines import constant_baseline, majority_baseline
from tdtrain.data.draws import Draw
from tdtrain.data.task import Forward, Predict, Split
from tdtrain.errors import UsageError, note
from tdtrain.lattice.geometry import Lattice

from ..arguments import checked
from ..splitting import Shares, shuffled_splits
from .files import portable
from .prediction import fitted, predict, write_predictions
from .samples import Array, Samples
from .symmetries import Symmetry, randomly_moved
from .values import chunks, find_classes, inputs_at, masked, scan_inputs, targets_at


class Arrays(Task):
    """Learn `y` from `x`: `Arrays(x=x, y=y)` in memory, or `Arrays("data.npz")`. Channels come last.

    Args:
        path: an `.npz` file, or a folder of `.npy` files, which are memory-mapped.
        test_path: the same, to be the test split.
        x: `(N, *shape[, C])`, as an array, a tensor or a name in the file. NaN is a missing input.
        y: `(N, *shape[, K])` for each cell, or `(N[, K])` for each sample. NaN is not scored.
        present: `(N, *shape)` or `shape`, false where a cell is absent. A file's `present` needs no naming.
        rank, names: the number of axes between samples and channels, and their names.
        time: the first of those axes is causal time.
        kind: by default booleans, strings and one integer for each sample are classes.
        loss: `rel_l2` is the mean over samples of ‖error‖/‖y‖.
        split: train, validation and test, as shares or counts, after a shuffle by `seed`.
        symmetries: augment with any of `flip`, `reflect` and `transpose`.
    """

    @checked
    def __init__(
        self,
        path: str | Path | None = None,
        test_path: str | Path | None = None,
        x: str | Array = "x",
        y: str | Array = "y",
        rank: PositiveInt | None = None,
        names: list[str] | None = None,
        time: bool = False,
        kind: Literal["auto", "regression", "classification"] = "auto",
        loss: Literal["mse", "rel_l2"] = "mse",
        split: Shares = (0.8, 0.1, 0.1),
        symmetries: Sequence[Symmetry] = (),
        seed: int = 0,
        present: str | Array | None = None,
        _trained: Description | None = None,
    ) -> None:
        self.symmetries = symmetries
        rank = len(_trained.lattice.axis_names) if _trained else rank or (names and len(names) + time) or None
        keys = {"x": x, "y": y, "present": present}
        in_memory = any(isinstance(each, Array) for each in keys.values())
        if in_memory:
            if isinstance(x, str) or isinstance(y, str) or (path and not _trained):
                raise UsageError("Give either a path, or both x and y as arrays.")
            main = Samples.of(x, y, None if isinstance(present, str) else present, rank)
        elif source := (_trained and test_path) or path:
            main = Samples.from_file(source, "task.path", rank=rank, **_names(keys, _trained))
        else:
            raise UsageError("There is no data. Give a file as task.path, or in Python x and y as arrays.")
        test = main
        if test_path and not _trained:
            test = Samples.from_file(test_path, "task.test_path", rank=main.x.ndim - 2, **_names(keys, None))
        if _trained and (test_path or in_memory):
            self.indices = {"test": torch.arange(len(test.x))}
        else:
            self.indices = shuffled_splits(
                len(main.x), split, seed, {"test": len(test.x)} if test_path else {}
            )
        assert main.y is not None and test.y is not None
        if (test.x.shape[1:], test.y.shape[1:]) != (main.x.shape[1:], main.y.shape[1:]):
            raise UsageError(
                f"task.test_path has x {test.x.shape} and y {test.y.shape}, unlike task.path's "
                f"{main.x.shape} and {main.y.shape}. To score another grid, use tdtrain evaluate."
            )
        self.samples = {"train": main, "val": main, "test": test}
        if _trained:
            self.samples["test"], lattice = fitted(test, _trained)
            self.description = replace(_trained, lattice=lattice)
        else:
            self.description = self._describe(names, time, kind)
            self.description.facts["in_memory"] = in_memory
        self.classes = self.description.facts.get("classes")
        if self.classes:
            self.objective = Classification()
        else:
            assert self.description.output_scaling
            self.objective = Regression(self.description.output_scaling, relative=True, loss=loss)
        shape = self.description.lattice.shape
        if "transpose" in symmetries and (len(shape) < 2 or shape[-1] != shape[-2]):
            raise UsageError(f"task.symmetries has transpose, which needs two equal last axes, not {shape}.")

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        return cls(**options, _trained=trained)

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        suffixes = (".npz", ".npy", *[".csv"] * trained.pooled)
        if target.suffix not in suffixes:
            raise UsageError(f"output={target} must end in {' or '.join(suffixes)}.")
        write_predictions(predict(trained, forward, _inputs(source, trained, options)), target)

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """`y` as in training, for `x`, `(x, present)` or a path. A tensor gives a tensor, unless of text."""
        y = predict(trained, forward, _inputs(data, trained, options))["y"]
        x = data[0] if isinstance(data, tuple) else data
        return torch.from_numpy(y) if isinstance(x, Tensor) and y.dtype.kind != "U" else y

    @classmethod
    def data_files(cls, path: Path) -> list[Path]:
        return sorted(path.glob("*.npy")) if path.is_dir() else super().data_files(path)

    def __getstate__(self) -> dict[str, Any]:
        args, options = self.given
        given = tuple(map(portable, args)), {key: portable(value) for key, value in options.items()}
        return vars(self) | {"given": given}

    def size(self, split: Split) -> int:
        return len(self.indices[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        source, rows = self.samples[split], self.indices[split][samples].numpy()
        x, present = inputs_at(source, rows, self.description.lattice)
        y = targets_at(source, rows, self.classes, self.description.pooled)
        return Batch(x, torch.from_numpy(y), present)

    def train_batch(self, draw: Draw) -> Batch:
        batch, lattice = super().train_batch(draw), self.description.lattice
        if not self.symmetries:
            return batch
        if not lattice.is_dense:
            raise UsageError(
                "task.symmetries would move cells out of the fixed mask. Give a mask per sample."
            )
        fields = {"x": batch.x, "y": None if self.description.pooled else batch.y, "present": batch.present}
        fields = {name: field for name, field in fields.items() if field is not None}
        axes = range(1 + lattice.time, 1 + lattice.time + lattice.rank)
        moved = randomly_moved(list(fields.values()), axes, self.symmetries, draw)  # type: ignore[arg-type]
        return batch._replace(**dict(zip(fields, moved, strict=True)))  # type: ignore[arg-type]

    def baselines(self) -> dict[str, Predict]:
        described = self.description
        if self.classes:
            return {"chance": majority_baseline(described.facts["class_counts"])}
        assert described.output_scaling
        baselines = {
            "chance": constant_baseline(torch.tensor(described.output_scaling.mean, dtype=torch.float64))
        }
        field = described.arrays.get("mean_field")
        if field is not None and field.shape[:-1] == self.samples["test"].x.shape[1:-1]:
            baselines["mean_field"] = constant_baseline(torch.from_numpy(field))
        return baselines

    def summary(self) -> dict[str, str]:
        described = self.description
        target = f"{len(self.classes)} classes" if self.classes else f"{described.d_output} channel(s)"
        missing = ", some missing" if described.missing_inputs else ""
        return super().summary() | {
            "input": f"{described.d_input} channel(s){missing}",
            "target": f"{target} for each {'sample' if described.pooled else 'cell'}",
        }

    def _describe(self, names: list[str] | None, time: bool, kind: str) -> Description:
        main, train = self.samples["train"], self.indices["train"].numpy()
        sources = {id(each): each for each in self.samples.values()}.values()
        cells, pooled, y = main.x.shape[1:-1], not main.is_per_cell(), main.y
        assert y is not None
        masks = [np.asarray(each.mask) for each in sources]
        fixed = not time and masks[0].shape == cells and np.array_equal(masks[0], masks[-1])
        lattice = Lattice(cells[time:], names, masks[0].astype(bool) if fixed else None, time)
        missing, occupancy = zip(*(scan_inputs(each) for each in sources), strict=True)
        common: dict[str, Any] = {
            "lattice": lattice,
            "d_input": main.x.shape[-1],
            "pooled": pooled,
            "input_scaling": Scaling.fit(masked(main.x[rows], main, rows) for rows in chunks(main, train)),
            "missing_inputs": any(missing) or "reflect" in self.symmetries,
            "steps": cells[0] if time else 1,
            "occupancy": 1.0 if fixed else occupancy[0],
        }
        one_each = y.size == len(y) if pooled else y.size == main.x[..., 0].size
        if kind == "classification" or (
            kind == "auto" and one_each and y.dtype.kind in ("biuUS" if pooled else "bUS")
        ):
            if not one_each:
                raise UsageError(
                    f"Classes need one label for each sample or cell, and y has shape {y.shape}."
                )
            classes = find_classes(list(sources))
            if kind == "auto" and y.dtype.kind in "iu" and pooled and len(classes) > len(y) / 5:
                note(f"y is read as {len(classes):,} classes. If it is a quantity, set task.kind=regression.")
            labels = (targets_at(main, rows, classes, pooled) for rows in chunks(main, train))
            counts = sum(np.bincount(each[each >= 0], minlength=len(classes)) for each in labels)
            facts: dict[str, Any] = {"classes": classes, "class_counts": np.asarray(counts).tolist()}
            return Description(d_output=len(classes), facts=facts, **common)
        if y.dtype.kind not in "biuf":
            raise UsageError(f"y in {main.source} holds {y.dtype}, and regression needs real numbers.")

        def targets() -> Iterator[np.ndarray]:
            return (targets_at(main, rows, None, pooled) for rows in chunks(main, train))

        scaling, arrays = Scaling.fit(targets()), {}
        sums = (np.stack([np.nansum(each, 0, np.float64), (each == each).sum(0)]) for each in targets())
        total, count = reduce(np.add, sums)
        if not count.any():
            raise UsageError(f"y in {main.source} is NaN throughout the training split.")
        if not pooled:
            arrays["mean_field"] = np.where(count > 0, total / np.maximum(count, 1), scaling.mean)
        facts = {"y_has_channels": y.ndim > (1 if pooled else 1 + len(cells))}
        return Description(
            d_output=len(scaling.mean), output_scaling=scaling, facts=facts, arrays=arrays, **common
        )


def _inputs(data: Any, trained: Description, options: dict[str, Any]) -> Samples:
    rank = len(trained.lattice.axis_names)
    if isinstance(data, str | Path):
        names = _names(options, trained)
        return Samples.from_file(data, "input", names["x"], None, names["present"], rank)
    x, present = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    if not isinstance(x, Array) or not isinstance(present, Array | None):
        raise UsageError(f"Arrays predicts from x, (x, present) or a path, not from a {type(data).__name__}.")
    return Samples.of(x, None, present, rank)


def _names(options: dict[str, Any], trained: Description | None) -> dict[str, Any]:
    """The names to look for in a file. A run on arrays in memory has stored none that mean anything."""
    usual = {"x": "x", "y": "y", "present": None}
    if trained and trained.facts.get("in_memory"):
        options = {
            key: name for key, name in options.items() if isinstance(name, str) and name.isidentifier()
        }
    return usual | {key: options[key] for key in usual if isinstance(options.get(key), str)}
