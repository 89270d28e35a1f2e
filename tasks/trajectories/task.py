"""Learning the next frame of a simulation."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Description, Draw, Findings, Forward, Predict, Split, Task
from tdtrain.data.draws import generator
from tdtrain.errors import UsageError, note
from tdtrain.lattice.geometry import Lattice

from ..samples.catalog import Catalog
from ..samples.keys import SplitKeys
from ..samples.split_names import SplitNames
from ..samples.symmetries import Symmetries
from ..samples.task import SampleTask, all_to_test
from .arrays import example
from .cataloguing import catalog_of
from .features import Features, describe, valid_cells
from .objective import NextFrames
from .prediction import Rollout
from .reading import Trajectory, TrajectoryReader, every_trajectory, is_readable, sources_of
from .rollouts import rollout_findings
from .source import Source
from .turning import Turner

Data = str | Path | np.ndarray | Tensor
BySplit = dict[Split, Sequence[Trajectory]]
EXAMPLE_STEPS = 500


@dataclass(frozen=True)
class TrajectoryKeys(SplitKeys):
    path: Data | None = None
    test_path: Data | None = None
    context: PositiveInt = 4
    unroll: PositiveInt = 1
    rollout: PositiveInt = 12
    start: PositiveInt | None = None
    periodic: list[str] | None = None
    rank: PositiveInt | None = None
    ignore: Sequence[str] = ()
    symmetries: Sequence[str] = ()
    vectors: Sequence[str] = ()
    pseudo: Sequence[str] = ()
    _: KW_ONLY
    split_names: SplitNames = None
    n_val: PositiveInt = 512

    @property
    def reader(self) -> TrajectoryReader:
        return TrajectoryReader(self.rank, self.ignore, self.split_names, self.rules)


class Trajectories(SampleTask[Sequence[Trajectory]], keys=TrajectoryKeys):
    """Step a simulation forward: `Trajectories("folder")`, or an array of `(N, T, *shape[, C])`.

    Args:
        path: a file or folder of The Well's or PDEBench's HDF5, `.npz` or `.npy`. None runs an example.
        test_path: the same, to be the test split.
        context: the frames that the model sees.
        unroll: the steps of its own rollout that the model trains through.
        rollout: the steps that are scored, and that `predict` writes.
        start: a rollout's first frame, counted from 0. By default, scoring starts as early as it can, and
            `predict` goes on after the last frame.
        periodic: the axes that wrap round. By default, those of the file's boundary conditions.
        rank: the number of axes, where an array leaves open whether its last dimension is one.
        ignore: fields and parameters to leave out.
        symmetries: augment with `shift`, `flip` and `transpose`, or along some axes, as in `flip_x`.
        vectors: fields that are vectors, where the file does not say so.
        pseudo: fields that a mirror gives a further change of sign, as it does vorticity.
        split_names: which split a folder of another name is, as `{"eval": "test"}`; or `"none"`.
        n_val: the most frames that a validation scores.
    """

    keys: TrajectoryKeys
    automatic = ("rank", "periodic")
    for_training = ("unroll", "symmetries", "vectors", "pseudo", "n_val")

    def read(self) -> BySplit:
        found = self._narrowed(self._at_path() | self._at_test_path(), check=True)
        if 0 < (count := len(found.get("train", ()))) <= 3 - len(found):
            raise UsageError(
                f"Each split needs whole trajectories of its own, and there are only {count} to share out. "
                "Give more, or cut the frames into stretches."
            )
        return found

    def read_to_evaluate(self) -> BySplit:
        found = self._at_test_path() or self._at_path()
        in_memory = isinstance(self.keys.path, np.ndarray | Tensor)
        return self._narrowed(all_to_test(found) if in_memory else found, check=False)

    def catalog(self, pool: Sequence[Trajectory]) -> Catalog:
        return catalog_of(pool, self.keys.groups)

    def fit(self) -> Description:
        keys, training = self.keys, self._trajectories("train")
        features, first = Features.fit(training, keys.context), training[0].source
        for source in sources_of([trajectory for pool in self.pools.values() for trajectory in pool]):
            features.align(source, first)
            _require_alike(source, first, check_ends=keys.periodic is None)
        lattice = _new_lattice(training[0], keys.periodic)
        self.symmetries = Symmetries(keys.symmetries, lattice, ("flip", "shift", "transpose"))
        self.turner = Turner(features, self.symmetries, keys.vectors, keys.pseudo)
        return describe(features, training, lattice)

    def describe_test(self) -> Description:
        sources = sources_of(self._trajectories("test"))
        for source in sources:
            Features(**self.description.facts["features"]).align(source)
            _require_alike(source, sources[0], check_ends=False)
        return replace(self.description, lattice=_lattice_for(self.description, sources[0]))

    @classmethod
    def fitted_keys(cls, trained: Description) -> dict[str, Any]:
        lattice, context = trained.lattice, trained.facts["features"]["context"]
        return {"context": context, "rank": lattice.rank, "periodic": list(lattice.periodic)}

    def choices(self) -> dict[str, Any]:
        return super().choices() | ({} if self.keys.start else {"start": self.start})

    def load(self) -> None:
        keys, self.features = self.keys, Features(**self.description.facts["features"])
        self.splits = {split: self._trajectories(split) for split in self.rows}
        self.ahead = {"train": keys.unroll, "val": 1, "test": 1}
        self.windows = {split: self._windows(split) for split in self.splits}
        if "val" in self.windows:
            kept = torch.randperm(len(self.windows["val"]), generator=generator("val", keys.seed))[
                : keys.n_val
            ]
            self.windows["val"] = self.windows["val"][kept.sort().values.numpy()]
        self.start, self.rollout = _rollout_span(self.splits["test"], keys.context, keys.start, keys.rollout)
        if mismatch := self.features.other_interval(self.splits["test"][0].source):
            note(mismatch)
        self.objective = NextFrames(self.description)
        self.block = len(self.windows["test"]) // len(self.splits["test"])

    def predict(self, forward: Forward, data: Any) -> Any:
        """The frames that follow: an array for an array, and for a file its datasets by name."""
        arrays = self._rollout(forward, data).arrays()
        if isinstance(data, str | Path) and Path(data).suffix.lower() != ".npy":
            return arrays
        (frames,) = arrays.values()
        return torch.from_numpy(frames) if isinstance(data, Tensor) else frames

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        cls._for_run(trained, options)._rollout(forward, source).write(target)

    @classmethod
    def data_files(cls, path: Path) -> list[Path]:
        return [file for file in Task.data_files(path) if is_readable(file)]

    def size(self, split: Split) -> int:
        return len(self.windows[split])

    @property
    def makes_slabs(self) -> bool:
        return type(self) is Trajectories

    def batch(self, split: Split, samples: Tensor) -> Batch:
        lattice, ahead = self.description.lattice, self.ahead[split]
        pairs = [
            self.features.read(self.splits[split][trajectory], start, ahead, lattice, self.share)
            for trajectory, start in self.windows[split][samples.numpy()].tolist()
        ]
        xs, ys = zip(*pairs, strict=True)
        return self.in_share(Batch(torch.stack(xs), torch.stack(ys)))

    def train_batch(self, draw: Draw) -> Batch:
        if self.share.slab and self.symmetries.moves:  # they cross the slabs
            return self.own_part(self.unshared().train_batch(draw))
        batch = super().train_batch(draw)
        if not self.symmetries.moves:
            return batch
        (x, y), turns = self.symmetries.moved([batch.x, batch.y], draw)
        return self.turner.turned(Batch(x, y), turns)

    def baselines(self) -> dict[str, Predict]:
        return {"persistence": lambda batch: self.features.last_frame(batch.x).clone()}

    def defaults(self) -> dict[str, Any]:
        steps = {"max_steps": EXAMPLE_STEPS, "val_check_interval": EXAMPLE_STEPS // 5}
        return {"trainer": steps} if self.keys.path is None else {}

    def summary(self) -> dict[str, str]:
        features = self.features
        given = [*(name for name, *_ in features.constants), *features.parameters]
        return super().summary() | {
            "trajectories": ", ".join(f"{len(own):,} {split}" for split, own in self.splits.items()),
            "predicted": ", ".join(features.channel_names(self.description.lattice.names)),
            "from": ", ".join([f"{features.context} frame(s)", *given]),
        }

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        lattice, tested = self.description.lattice, self.splits["test"]
        return rollout_findings(
            predict, self.features, lattice, tested, self.start, self.rollout, batch_size, self.share
        )

    def _at_path(self) -> BySplit:
        path = self.keys.path
        return (
            {"train": every_trajectory([example()])}
            if path is None
            else self.keys.reader.by_split(path, "task.path")
        )

    def _at_test_path(self) -> BySplit:
        path = self.keys.test_path
        return {} if path is None else all_to_test(self.keys.reader.by_split(path, "task.test_path"))

    def _narrowed(self, found: BySplit, check: bool) -> BySplit:
        self.keys.reader.narrow(
            sources_of([trajectory for own in found.values() for trajectory in own]), check
        )
        return found

    def _trajectories(self, split: Split) -> list[Trajectory]:
        return [self.pools[split][row] for row in self.rows[split]]

    def _rollout(self, forward: Forward, data: Any) -> Rollout:
        features, source = Features(**self.description.facts["features"]), self.keys.reader.source(data)
        self.keys.reader.narrow([source], check=False)
        features.align(source)
        if mismatch := features.other_interval(source):
            raise UsageError(
                f"{mismatch} The rollout's times would be wrong. Give frames at the run's interval."
            )
        start = self.keys.start or source.length
        if not features.context <= start <= source.length:
            raise UsageError(
                f"The run needs {features.context} frame(s) before a rollout, which here starts at frame "
                f"{start}. {source} has {source.length}. See task.start."
            )
        return Rollout(
            source, features, _lattice_for(self.description, source), forward, start, self.keys.rollout
        )

    def _windows(self, split: Split) -> np.ndarray:
        """A row for each sample: its trajectory, and the first frame that it predicts."""
        context, ahead, rows = self.features.context, self.ahead[split], []
        for index, trajectory in enumerate(self.splits[split]):
            if trajectory.source.length < context + ahead:
                raise UsageError(
                    f"{trajectory.source} has {trajectory.source.length} frame(s), too few to see "
                    f"{context} and predict {ahead}. Lower task.context or task.unroll."
                )
            starts = np.arange(context, trajectory.source.length - ahead + 1)
            rows.append(np.stack([np.full_like(starts, index), starts], 1))
        return np.concatenate(rows)


def _new_lattice(first: Trajectory, periodic: list[str] | None) -> Lattice:
    source = first.source
    if periodic is None and source.periodic is None:
        note(
            f"{source} names no boundary conditions. If axes wrap round, add "
            f"task.periodic=[{','.join(source.axes)}]."
        )
    wrapping = (source.periodic or ()) if periodic is None else periodic
    return Lattice(source.shape, source.axes, valid_cells(first), periodic=wrapping)


def _lattice_for(trained: Description, source: Source) -> Lattice:
    """The run's own, or a finer or coarser grid over the same domain."""
    lattice = trained.lattice
    if source.shape == lattice.shape:
        return lattice
    scales = [new / old for new, old in zip(source.shape, lattice.shape, strict=True)]
    if max(scales) > 1.1 * min(scales) or not lattice.is_dense:
        raise UsageError(
            f"{source} is on {source.shape}, and the run was trained on {lattice}. "
            "Another grid must scale all axes alike, and have no absent cells."
        )
    note(f"{source} is on {source.shape}, which is taken for the same domain as the run's {lattice.shape}.")
    return lattice.resized(source.shape)


def _require_alike(source: Source, first: Source, check_ends: bool) -> None:
    if source.shape != first.shape:
        raise UsageError(
            f"{source} is on {source.shape}, and {first} on {first.shape}. To score another grid, use "
            "tdtrain evaluate."
        )
    if check_ends and (source.periodic or ()) != (first.periodic or ()):
        raise UsageError(f"{source} has other periodic axes than {first}. Choose them with task.periodic.")


def _rollout_span(
    tested: Sequence[Trajectory], context: int, start: int | None, steps: int
) -> tuple[int, int]:
    shortest = min(trajectory.source.length for trajectory in tested)
    if not context <= (start := start or context) < shortest:
        raise UsageError(
            f"task.start={start} must be from {context} to {shortest - 1}, for a test rollout to be scored."
        )
    if start + steps > shortest:
        note(
            f"The test trajectories allow a rollout of {shortest - start} step(s), not task.rollout={steps}."
        )
    return start, min(steps, shortest - start)
