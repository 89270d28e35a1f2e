"""The user's own arrays: a value or a class, for each cell or for each sample."""

from collections.abc import Iterator, Sequence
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

from ..splitting import Shares, shuffled_splits
from .files import ArrayFile, Samples, guess_rank
from .prediction import check_fit, predict_arrays
from .symmetries import Symmetry, randomly_moved
from .values import chunks, find_classes, inputs_at, masked, scan_inputs, targets_at


class Arrays(Task):
    def __init__(
        self,
        path: str,
        test_path: str | None = None,
        x: str = "x",
        y: str = "y",
        rank: PositiveInt | None = None,
        names: list[str] | None = None,
        time: bool = False,
        kind: Literal["auto", "regression", "classification"] = "auto",
        loss: Literal["mse", "rel_l2"] = "mse",
        split: Shares = (0.8, 0.1, 0.1),  # type: ignore[assignment]
        symmetries: Sequence[Symmetry] = (),
        seed: int = 0,
        _trained: Description | None = None,
    ) -> None:
        self.symmetries = symmetries
        if _trained:
            rank = len(_trained.lattice.axis_names)
        main = _read(
            test_path if _trained and test_path else path,
            "task.path",
            x,
            y,
            rank or (names and len(names) + time),
        )
        test = (
            _read(test_path, "task.test_path", x, y, main.x.ndim - 2) if test_path and not _trained else main
        )
        self.samples = {"train": main, "val": main, "test": test}
        if _trained and test_path:
            self.indices = {"test": torch.arange(len(test.x))}
        else:
            self.indices = shuffled_splits(
                len(main.x), split, seed, {"test": len(test.x)} if test_path else {}
            )
        if not _trained and (test.x.shape[1:], test.y.shape[1:]) != (main.x.shape[1:], main.y.shape[1:]):
            raise UsageError(
                f"task.test_path has x {test.x.shape} and y {test.y.shape}, unlike task.path's "
                f"{main.x.shape} and {main.y.shape}. To score another grid, use tdtrain evaluate."
            )
        self.description = check_fit(main, _trained) if _trained else self._describe(names, time, kind)
        if main.present is None and not (lattice := self.description.lattice).is_dense:
            self.samples["test"] = main._replace(
                present=np.broadcast_to(lattice.mask.numpy(), main.x.shape[:-1])
            )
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
        predict_arrays(trained, forward, ArrayFile(source, "input"), options["x"], target)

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
        fixed = all(each.present is not None and not each.present.strides[0] for each in sources) and not time
        fixed = fixed and np.array_equal(main.present[0], self.samples["test"].present[0])
        lattice = Lattice(cells[time:], names, main.present[0].astype(bool) if fixed else None, time)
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


def _read(path: str, key: str, x_name: str, y_name: str, rank: Any) -> Any:
    file = ArrayFile(path, key)
    x, y = file.find(x_name, "task.x"), file.find(y_name, "task.y")
    return Samples.read(file, x, y, rank or guess_rank(x, y))
