"""The user's own arrays: a value or a class, for each cell or for each sample."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from tdtrain.data import (
    Batch,
    Classification,
    Description,
    Draw,
    Findings,
    Forward,
    Predict,
    Regression,
    Split,
)
from tdtrain.data.baselines import constant_baseline, majority_baseline
from tdtrain.data.task import Inputs
from tdtrain.data.upsampling import Stencil
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

from ..samples.augmentation import augmented, is_pictures, is_series, stretched
from ..samples.catalog import Catalog
from ..samples.class_scores import add_class_scores
from ..samples.defaults import NO_MOVES, harmless_moves, harmless_stretch, sample_defaults
from ..samples.keys import SplitKeys
from ..samples.simple_models import simple_models
from ..samples.summary import channel_summary, chosen_units
from ..samples.symmetries import Symmetries
from ..samples.task import SampleTask
from .coarse import stencil_baseline, with_stencil
from .describing import catalog_of, describe
from .files import portable
from .labels import classes_at
from .prediction import fitted, input_batches, predict, write_predictions
from .samples import Array, ArrayReader, Samples, note_if_channels_seem_first
from .values import check_numbers, inputs_at, numbers_at


@dataclass(frozen=True)
class ArrayKeys(SplitKeys):
    path: str | Path | None = None
    test_path: str | Path | None = None
    x: str | Array = "x"
    y: str | Array | None = "y"
    rank: PositiveInt | None = None
    names: list[str] | None = None
    time: bool = False
    kind: Literal["auto", "regression", "classification"] = "auto"
    loss: Literal["mse", "rel_l2"] = "mse"
    _: KW_ONLY
    same_units: bool | None = None
    symmetries: Sequence[str] = ()
    present: str | Array | None = None
    missing: list[FiniteFloat | str] | None = None  # type: ignore[assignment]  # labels may be text
    channels_first: bool | None = None
    periodic: Sequence[str] = ()
    flip: bool = False
    crop: NonNegativeInt = 0
    stretch: Annotated[float, Field(ge=0, lt=0.5)] = 0.0

    @property
    def in_memory(self) -> bool:
        return any(isinstance(values, Array) for values in (self.x, self.y, self.present))


class Arrays(SampleTask[Samples], keys=ArrayKeys):
    """Learn `y` from `x`: `Arrays(x=x, y=y)` in memory, or `Arrays("data.npz")`. Channels come last.

    Args:
        path: an `.npz` or HDF5 file, or a folder of `.npy` files, which are memory-mapped.
        test_path: the same, to be the test split.
        x: `(N, *shape[, C])`, as an array, a tensor or a name in the file. NaN is a missing input.
        y: `(N, *shape[, K])` for each cell, or `(N[, K])` for each sample. NaN is not scored.
            Its grid may be finer than that of `x` by whole factors.
            `pretrain` needs none, and `null` leaves a file's other arrays unread.
        present: `(N, *shape)` or `shape`, false where a cell is absent. A file's `present` needs no naming.
        channels_first: the channels of `x` and `y` come right after the samples, as in PyTorch.
        rank, names: the number of axes between samples and channels, and their names.
        time: the first of those axes is causal time.
        kind: by default booleans, strings and one integer for each sample are classes.
        loss: `rel_l2` is the mean over samples of ‖error‖/‖y‖.
        same_units: whether several targets are pooled as they are. By default they are if they vary about
            equally; otherwise each is first divided by its standard deviation.
        symmetries: augment with any of `flip`, `reflect`, `transpose` and `shift`, or along one axis, as
            in `flip_row`.
        periodic: the names of the axes that wrap round.
        flip, crop: for pictures with one target each, as in `Images`.
        stretch: for series with one target each, move each end by up to this share of the length.
    """

    keys: ArrayKeys
    automatic = ("kind", "rank")
    for_training = ("symmetries", "flip", "crop", "stretch")

    def read(self) -> dict[Split, Samples]:
        keys = self.keys
        if keys.in_memory and (keys.path or isinstance(keys.present, str)):
            raise UsageError("Give either a path, or x, y and present as arrays.")
        reading = self._reading(rank=keys.rank or (len(keys.names) + keys.time if keys.names else None))
        main = self._samples(
            reading, None if isinstance(keys.y, str) and keys.y == "y" else keys.y is not None
        )
        if main.y is None:
            self.lacks_targets = (
                f"There are no targets in {main.source}. Give x and y as arrays, in one file, or in a folder "
                "that holds x.npy and y.npy."
            )
        main = _with_stand_in(main)
        if reading.channels_first is None and not (reading.rank or keys.time):
            note_if_channels_seem_first(main)
        if not keys.test_path:
            return {"train": main}
        reading = reading._replace(rank=main.x.ndim - 2)
        test = _with_stand_in(reading.file(keys.test_path, "task.test_path", targets=not self.lacks_targets))
        assert main.y is not None and test.y is not None
        if (test.x.shape[1:], test.y.shape[1:]) != (main.x.shape[1:], main.y.shape[1:]):
            raise UsageError(
                f"task.test_path has x {test.x.shape} and y {test.y.shape}, unlike task.path's "
                f"{main.x.shape} and {main.y.shape}. To score another grid, use tdtrain evaluate."
            )
        return {"train": main, "test": test}

    def read_to_evaluate(self) -> dict[Split, Samples]:
        reading, test_path = self._run_reading(), self.keys.test_path
        targets = not self.description.facts.get("lacks_targets")
        samples = (
            reading.file(test_path, "task.test_path", targets=targets)
            if test_path
            else self._samples(reading, targets)
        )
        samples, self._test_lattice = fitted(_with_stand_in(samples), self.description)
        if not self.description.classes:
            check_numbers(samples)
        return {"test" if test_path or self.keys.in_memory else "train": samples}

    def describe_test(self) -> Description:
        return replace(self.description, lattice=self._test_lattice)

    def catalog(self, pool: Samples) -> Catalog:
        return catalog_of(pool, self.keys.kind)

    def fit(self) -> Description:
        keys, main, test = self.keys, self.pools["train"], self.pools["test"]
        described = describe(
            [main] if test is main else [main, test], self.rows["train"], keys.names, keys.time, keys.kind
        )
        found = described.lattice
        lattice = Lattice(found.shape, found.names, found.valid, found.time, keys.periodic)
        self.flip, self.crop, self.symmetries = (
            keys.flip,
            keys.crop,
            _symmetries(keys.symmetries, lattice),
        )
        if (self.flip or self.crop) and not (is_pictures(described) and self.crop <= max(lattice.shape)):
            raise UsageError(
                "task.flip and task.crop are for whole 2-D samples with one target each, and shift by at "
                "most their side. For fields, use task.symmetries."
            )
        self.stretch = keys.stretch
        if self.stretch and not is_series(described):
            raise UsageError("task.stretch is for whole 1-D samples with one target each, and no task.time.")
        if described.upsampling:
            self._require_defaults(("symmetries",), "y is on a finer grid, where places may differ")
            described = with_stencil(replace(described, lattice=lattice), main, self.rows["train"])
        return replace(
            described,
            lattice=lattice,
            missing_inputs=described.missing_inputs or self.symmetries.loses_cells,
            facts=described.facts
            | {"missing": keys.missing, "channels_first": keys.channels_first}
            | ({"lacks_targets": True} if self.lacks_targets else {}),
        )

    @classmethod
    def fitted_keys(cls, trained: Description) -> dict[str, Any]:
        lattice, kind = trained.lattice, "classification" if trained.classes else "regression"
        axes = {"rank": len(lattice.axis_names), "names": list(lattice.names), "time": lattice.time}
        return axes | {"kind": kind, "periodic": list(lattice.periodic)}

    def load(self) -> None:
        keys, scaling, self.classes = self.keys, self.description.output_scaling, self.description.classes
        if scaling:
            self.objective = Regression(scaling, relative=True, loss=keys.loss, same_units=keys.same_units)
        else:
            self._require_defaults(("loss", "same_units"), "y is read as classes (see task.kind)")
            self.objective, self._labels = Classification(), np.array(self.classes)

    def predict(self, forward: Forward, data: Any) -> Any:
        """`y` as in training, for `x`, `(x, present)` or a path. A tensor gives a tensor, unless of text."""
        y = self._predictions(forward, data)["y"]
        x = data[0] if isinstance(data, tuple) else data
        return torch.from_numpy(y) if isinstance(x, Tensor) and y.dtype.kind != "U" else y

    @classmethod
    def inputs_of(cls, trained: Description, options: dict[str, Any], data: Any) -> Iterator[Inputs]:
        return input_batches(*fitted(cls._for_run(trained, options)._given(data), trained))

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        suffixes = (".npz", ".npy", ".csv") if trained.pooled else (".npz", ".npy")
        if target.suffix not in suffixes:
            raise UsageError(f"output={target} must end in {' or '.join(suffixes)}.")
        write_predictions(cls._for_run(trained, options)._predictions(forward, source), target)

    @classmethod
    def data_files(cls, path: Path) -> list[Path]:
        return sorted(path.glob("*.npy")) if path.is_dir() else super().data_files(path)

    def __getstate__(self) -> dict[str, Any]:
        args, options = self.given
        given = tuple(map(portable, args)), {key: portable(value) for key, value in options.items()}
        keys = replace(self.keys, **{key: portable(value) for key, value in vars(self.keys).items()})
        return vars(self) | {"given": given, "keys": keys}

    @property
    def makes_slabs(self) -> bool:
        return type(self) is Arrays and not self.description.upsampling

    def batch(self, split: Split, samples: Tensor) -> Batch:
        source, rows, lattice = self.pools[split], self.rows[split][samples.numpy()], self.description.lattice
        x, present = inputs_at(source, rows, lattice, self.share)
        own = source.within(self.share, lattice.time)
        y = classes_at(own, rows, self._labels) if self.classes else numbers_at(own, rows)
        return self.in_share(Batch(x, torch.from_numpy(y), present))

    def train_batch(self, draw: Draw) -> Batch:
        is_moved = self.flip or self.crop or self.stretch or self.symmetries.moves
        if self.share.slab and is_moved:  # values cross the slabs
            return self.own_part(self.unshared().train_batch(draw))
        batch = super().train_batch(draw)
        if self.flip or self.crop:
            batch = batch._replace(x=augmented(batch.x, draw, self.flip, self.crop, self._background))
        if self.stretch:
            batch = batch._replace(x=stretched(batch.x, self.stretch, draw.uniform(2)))
        if not self.symmetries.moves:
            return batch
        fields = {"x": batch.x, "y": None if self.description.pooled else batch.y, "present": batch.present}
        on_cells = {name: field for name, field in fields.items() if field is not None}
        moved, _ = self.symmetries.moved(list(on_cells.values()), draw)
        return batch._replace(**dict(zip(on_cells, moved, strict=True)))  # type: ignore[arg-type]

    def defaults(self) -> dict[str, Any]:
        if factors := self.description.upsampling:  # a token for each coarse cell
            model = {
                "patch": factors,
                "overlap": max(factors) // 2,
                "d_model": 64,
                "n_layers": 2,
                "position_scale": 0.1,
            }
            return sample_defaults(self) | {"model": model, "optim": {"lr": 0.003, "ema": 0.99}}
        if self.symmetries.moves:
            return sample_defaults(self) | {"task": NO_MOVES}
        moves = harmless_moves(self, self._background) | {"stretch": harmless_stretch(self)}
        return sample_defaults(self) | {"task": moves}

    def choices(self) -> dict[str, Any]:
        return super().choices() | chosen_units(self.objective, self.keys.same_units)

    def baselines(self) -> dict[str, Predict]:
        described, fitted = self.description, simple_models(self) if "train" in self.rows else {}
        if not described.output_scaling:
            return {"chance": majority_baseline(described.facts["class_counts"])} | fitted
        baselines = {
            "chance": constant_baseline(torch.tensor(described.output_scaling.mean, dtype=torch.float64))
        }
        if described.upsampling:
            fitted["stencil"] = partial(stencil_baseline, described, Stencil(described))
        field = described.arrays.get("mean_field")
        if field is not None and field.shape[:-1] == self.pools["test"].target_cells:
            baselines["mean_field"] = constant_baseline(
                torch.tensor(self.share.cut(field, described.lattice.time))
            )
        return baselines | fitted

    def summary(self) -> dict[str, str]:
        return super().summary() | channel_summary(self.description, len(self.classes or ()))

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        findings = super().findings(predict, batch_size)
        if self.classes:
            add_class_scores(findings, self, predict, batch_size, self.classes)
        return findings

    @cached_property
    def _background(self) -> float:
        """What a shift brings into view: the usual value on the first row."""
        x = self.batch("train", torch.arange(min(self.size("train"), 64))).x
        return float(x[:, 0].nanmedian().nan_to_num())

    def _reading(self, **settled: Any) -> ArrayReader:
        given = {key: getattr(self.keys, key, None) for key in ArrayReader._fields} | settled
        for key in ("x", "y", "present", "groups"):  # an array has no name
            given[key] = given[key] if isinstance(given[key], str) else None
        return ArrayReader(**{key: value for key, value in given.items() if value is not None})

    def _run_reading(self) -> ArrayReader:
        """As in training, unless the keys say otherwise."""
        facts = self.description.facts
        return self._reading(
            **{
                key: facts.get(key)
                for key in ("missing", "channels_first")
                if getattr(self.keys, key) is None
            }
        )

    def _samples(self, reading: ArrayReader, targets: bool | None) -> Samples:
        """`targets=None` takes them if there are any."""
        keys = self.keys
        if keys.in_memory:
            y = keys.y if isinstance(keys.y, Array) and targets is not False else None
            if isinstance(keys.x, str) or (targets and y is None):
                raise UsageError("Give either a path, or x, y and present as arrays.")
            return reading.arrays(keys.x, y, None if isinstance(keys.present, str) else keys.present)
        if not keys.path:
            raise UsageError(
                "There is no data. Give a file as task.path=..., or in Python arrays as x and y."
            )
        return reading.file(keys.path, "task.path", targets=targets)

    def _predictions(self, forward: Forward, data: Any) -> dict[str, np.ndarray]:
        return predict(self.description, forward, self._given(data), self._run_reading().channels_first)

    def _given(self, data: Any) -> Samples:
        reading = self._run_reading()
        x, present = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
        if isinstance(data, str | Path):
            return reading.file(data, "input", targets=False)
        if isinstance(x, Array) and isinstance(present, Array | None):
            return reading.arrays(x, None, present)
        raise UsageError(f"Arrays predicts from x, (x, present) or a path, not from a {type(data).__name__}.")


def _with_stand_in(samples: Samples) -> Samples:
    """For the targets, if there are none."""
    return samples._replace(y=np.zeros(len(samples.x), np.float32)) if samples.y is None else samples


def _symmetries(names: Sequence[str], lattice: Lattice) -> Symmetries:
    """`transpose` alone swaps the last two axes."""
    last_two = "_".join(["transpose", *lattice.names[-2:]]) if lattice.rank > 1 else "transpose"
    named = [last_two if name == "transpose" else name for name in names]
    return Symmetries(named, lattice, ("flip", "reflect", "transpose", "shift"))
