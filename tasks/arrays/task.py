"""The user's own arrays: a value or a class, for each cell or for each sample."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import FiniteFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Classification, Description, Regression, Task
from tdtrain.data.baselines import constant_baseline, majority_baseline
from tdtrain.data.draws import Draw
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

from ..arguments import checked, require_as_trained
from ..samples.augmentation import augmented, is_pictures
from ..samples.class_scores import class_scores
from ..samples.defaults import sample_defaults
from ..samples.overlap import array_digests, check_unseen, is_own_test, remember
from ..samples.simple_models import simple_models
from ..samples.splitting import Shares, shuffled_splits
from ..samples.symmetries import Symmetry, check_symmetries, randomly_moved
from .describing import describe
from .files import portable
from .labels import classes_at
from .prediction import fitted, predict, write_predictions
from .samples import IN_MEMORY, Array, Reading, Samples, note_if_channels_seem_first
from .values import check_numbers, chunks, inputs_at, numbers_at, observed_inputs


class Arrays(Task):
    """Learn `y` from `x`: `Arrays(x=x, y=y)` in memory, or `Arrays("data.npz")`. Channels come last.

    Args:
        path: an `.npz` file, or a folder of `.npy` files, which are memory-mapped.
        test_path: the same, to be the test split.
        x: `(N, *shape[, C])`, as an array, a tensor or a name in the file. NaN is a missing input.
        y: `(N, *shape[, K])` for each cell, or `(N[, K])` for each sample. NaN is not scored.
        present: `(N, *shape)` or `shape`, false where a cell is absent. A file's `present` needs no naming.
        missing: codes such as -9999 that stand for NaN. `[]` says that every value is real.
        channels_first: the channels of `x` and `y` come right after the samples, as in PyTorch.
        rank, names: the number of axes between samples and channels, and their names.
        time: the first of those axes is causal time.
        kind: by default booleans, strings and one integer for each sample are classes.
        loss: `rel_l2` is the mean over samples of ‖error‖/‖y‖.
        split: train, validation and test, as shares or counts, after a shuffle.
        seed: of that shuffle.
        symmetries: augment with any of `flip`, `reflect`, `transpose` and `shift`.
        periodic: the names of the axes that wrap round.
        flip, crop: for pictures with one target each, as in `Images`.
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
        missing: list[FiniteFloat | str] | None = None,
        channels_first: bool | None = None,
        periodic: Sequence[str] = (),
        flip: bool = False,
        crop: NonNegativeInt = 0,
        _trained: Description | None = None,
    ) -> None:
        self.symmetries, self.flip, self.crop = symmetries, flip, crop
        keys = {"x": x, "y": y, "present": present, "missing": missing, "channels_first": channels_first}
        reading = _reading(keys | {"rank": rank or (len(names) + time if names else None)}, _trained)
        in_memory = any(isinstance(each, Array) for each in (x, y, present))
        if in_memory:
            names_a_file = not _trained and (path or isinstance(present, str))
            if isinstance(x, str) or isinstance(y, str) or names_a_file:
                raise UsageError("Give either a path, or x, y and present as arrays.")
            main = reading.arrays(x, y, None if isinstance(present, str) else present)
        elif _trained and test_path:
            main = reading.file(test_path, "task.test_path")
        elif path:
            main = reading.file(path, "task.path")
        else:
            raise UsageError(
                "There is no data. Give a file as task.path=..., or in Python arrays as x and y."
            )

        if _trained:
            self._set_up_test(_trained, main, split, seed, whole=bool(test_path) or in_memory)
        else:
            if (channels_first, rank, names, time) == (None, None, None, False):
                note_if_channels_seem_first(main)
            test = (
                reading._replace(rank=main.x.ndim - 2).file(test_path, "task.test_path")
                if test_path
                else None
            )
            self._set_up_splits(main, test, split, seed)
            sources = [main, test] if test else [main]
            described = describe(sources, self.indices["train"].numpy(), names, time, kind)
            found = described.lattice
            lattice = Lattice(found.shape, found.names, found.valid, found.time, periodic)
            check_symmetries(symmetries, lattice)
            if (flip or crop) and not (is_pictures(described) and crop <= max(described.lattice.shape)):
                raise UsageError(
                    "task.flip and task.crop are for whole 2-D samples with one target each, and shift by at "
                    "most their side. For fields, use task.symmetries."
                )
            if loss != "mse" and "classes" in described.facts:
                raise UsageError(f"task.loss={loss} is for numbers, and y is read as classes. Set task.kind.")
            facts: dict[str, Any] = {
                "in_memory": in_memory,
                "missing": missing,
                "channels_first": channels_first,
            }
            facts["n_samples"] = None if test else len(main.x)
            self.description = replace(
                described,
                lattice=lattice,
                missing_inputs=described.missing_inputs
                or ("reflect" in symmetries and not all(lattice.wraps)),
                facts=described.facts | facts,
                arrays=described.arrays | self._remember_samples(),
            )
        self.classes = self.description.facts.get("classes")
        if self.classes:
            self.objective, self._labels = Classification(), np.array(self.classes)
        else:
            assert self.description.output_scaling
            self.objective = Regression(self.description.output_scaling, relative=True, loss=loss)

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        """Tests all of `test_path`, or all of `x` and `y` in memory unless they are the run's own."""
        _require_same_model(trained, options)
        return cls(**options, _trained=trained)

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        suffixes = (".npz", ".npy", *[".csv"] * trained.pooled)
        if target.suffix not in suffixes:
            raise UsageError(f"output={target} must end in {' or '.join(suffixes)}.")
        write_predictions(_predict(trained, options, forward, source), target)

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """`y` as in training, for `x`, `(x, present)` or a path. A tensor gives a tensor, unless of text."""
        y = _predict(trained, options, forward, data)["y"]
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
        y = classes_at(source, rows, self._labels) if self.classes else numbers_at(source, rows)
        return Batch(x, torch.from_numpy(y), present)

    def train_batch(self, draw: Draw) -> Batch:
        batch, lattice = super().train_batch(draw), self.description.lattice
        if self.flip or self.crop:
            batch = batch._replace(x=augmented(batch.x, draw, self.flip, self.crop, self._background))
        if not self.symmetries:
            return batch
        fields = {"x": batch.x, "y": None if self.description.pooled else batch.y, "present": batch.present}
        fields = {name: field for name, field in fields.items() if field is not None}
        moved = randomly_moved(list(fields.values()), lattice, self.symmetries, draw)  # type: ignore[arg-type]
        return batch._replace(**dict(zip(fields, moved, strict=True)))  # type: ignore[arg-type]

    def defaults(self) -> dict[str, Any]:
        moves = is_pictures(self.description) and not self.symmetries
        return sample_defaults(self, self._background if moves else None)

    def baselines(self) -> dict[str, Predict]:
        described, fitted = self.description, simple_models(self) if "train" in self.indices else {}
        if self.classes:
            return {"chance": majority_baseline(described.facts["class_counts"])} | fitted
        assert described.output_scaling
        baselines = {
            "chance": constant_baseline(torch.tensor(described.output_scaling.mean, dtype=torch.float64))
        }
        field = described.arrays.get("mean_field")
        if field is not None and field.shape[:-1] == self.samples["test"].x.shape[1:-1]:
            baselines["mean_field"] = constant_baseline(torch.from_numpy(field))
        return baselines | fitted

    def summary(self) -> dict[str, str]:
        described = self.description
        target = f"{len(self.classes)} classes" if self.classes else f"{described.d_output} channel(s)"
        missing = ", some missing" if described.missing_inputs else ""
        return super().summary() | {
            "input": f"{described.d_input} channel(s){missing}",
            "target": f"{target} for each {'sample' if described.pooled else 'cell'}",
        }

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        findings = super().findings(predict, batch_size)
        if self.classes:
            findings.tables["classes"] = class_scores(self, predict, batch_size, self.classes)
        return findings

    @cached_property
    def _background(self) -> float:
        """What a shift brings into view: the usual value on the first row."""
        x = self.batch("train", torch.arange(min(self.size("train"), 64))).x
        return float(x[:, 0].nanmedian().nan_to_num())

    def _set_up_splits(self, main: Samples, test: Samples | None, split: Shares, seed: int) -> None:
        self.indices = shuffled_splits(len(main.x), split, seed, {"test": len(test.x)} if test else {})
        test = test or main
        assert main.y is not None and test.y is not None
        if (test.x.shape[1:], test.y.shape[1:]) != (main.x.shape[1:], main.y.shape[1:]):
            raise UsageError(
                f"task.test_path has x {test.x.shape} and y {test.y.shape}, unlike task.path's "
                f"{main.x.shape} and {main.y.shape}. To score another grid, use tdtrain evaluate."
            )
        self.samples = {"train": main, "val": main, "test": test}

    def _set_up_test(
        self, trained: Description, test: Samples, split: Shares, seed: int, whole: bool
    ) -> None:
        test, lattice = fitted(test, trained)
        self.description, self.samples = replace(trained, lattice=lattice), {"test": test}
        if "classes" not in trained.facts:
            check_numbers(test)
        rows, digests = torch.arange(len(test.x)), _digests(test)
        if not whole or (test.source == IN_MEMORY and len(rows) == trained.facts.get("n_samples")):
            own = shuffled_splits(len(rows), split, seed, {})["test"]
            rows = own if not whole or is_own_test(trained.arrays, digests[own.numpy()]) else rows
        self.indices = {"test": rows}
        check_unseen(trained.arrays, digests[rows.numpy()], test.source, cut=not whole)

    def _remember_samples(self) -> dict[str, np.ndarray]:
        train, val, test = (
            _digests(self.samples[split], self.indices[split].numpy()) for split in ("train", "val", "test")
        )
        kept = remember(np.concatenate([train, val]), test)
        check_unseen(kept, test, self.samples["test"].source)
        return kept


def _digests(samples: Samples, rows: np.ndarray | None = None) -> np.ndarray:
    return array_digests(observed_inputs(samples, part) for part in chunks(samples, rows))


def _predict(
    trained: Description, options: dict[str, Any], forward: Forward, data: Any
) -> dict[str, np.ndarray]:
    _require_same_model(trained, options)
    reading = _reading(options, trained)
    x, present = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    if isinstance(data, str | Path):
        samples = reading.file(data, "input", targets=False)
    elif isinstance(x, Array) and isinstance(present, Array | None):
        samples = reading.arrays(x, None, present)
    else:
        raise UsageError(f"Arrays predicts from x, (x, present) or a path, not from a {type(data).__name__}.")
    return predict(trained, forward, samples, reading.channels_first)


def _reading(options: dict[str, Any], trained: Description | None) -> Reading:
    """A run fixes the rank, and reads as it did in training unless `options` say otherwise."""
    facts = trained.facts if trained else {}
    keys = {key: options.get(key) for key in Reading._fields}
    for key in ("x", "y", "present"):  # an array has no name, and a run stores a placeholder for it
        if not isinstance(name := keys[key], str) or (facts.get("in_memory") and not name.isidentifier()):
            keys[key] = None
    stored = {key: facts[key] for key in ("missing", "channels_first") if key in facts}
    reading = Reading(**stored | {key: value for key, value in keys.items() if value is not None})
    return reading._replace(rank=len(trained.lattice.axis_names)) if trained else reading


def _require_same_model(trained: Description, options: dict[str, Any]) -> None:
    lattice, kind = trained.lattice, "classification" if "classes" in trained.facts else "regression"
    fixed = {
        "rank": len(lattice.axis_names),
        "names": list(lattice.names),
        "time": lattice.time,
        "kind": kind,
        "periodic": sorted(lattice.periodic),
    }
    options = options | {"periodic": sorted(options.get("periodic", ())) or None}
    require_as_trained(
        {key: value for key, value in options.items() if key != "kind" or value != "auto"}, fixed
    )
