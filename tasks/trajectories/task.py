"""Learning the next frame of a simulation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Description, Task
from tdtrain.data.draws import Draw, generator
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError, note
from tdtrain.lattice.geometry import Lattice

from ..arguments import checked, require_as_trained
from ..samples.overlap import array_digests, check_unseen, remember
from ..samples.splitting import Shares, split_groups
from .arrays import example
from .features import Features, describe, valid_cells
from .objective import NextFrames
from .prediction import Rollout
from .reading import Reader, Trajectory, every_trajectory, is_readable, sources_of
from .rollouts import rollout_findings
from .source import Source
from .symmetries import Symmetries

Data = str | Path | np.ndarray | Tensor
ROLLOUT = 12
EXAMPLE_STEPS = 500


class Trajectories(Task):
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
        split: train, validation and test trajectories, as shares or counts after a shuffle, where no
            folders say.
        seed: of that shuffle, and of the example.
        n_val: the most frames that a validation scores.
    """

    @checked
    def __init__(
        self,
        path: Data | None = None,
        test_path: Data | None = None,
        context: PositiveInt = 4,
        unroll: PositiveInt = 1,
        rollout: PositiveInt = ROLLOUT,
        start: PositiveInt | None = None,
        periodic: list[str] | None = None,
        rank: PositiveInt | None = None,
        ignore: Sequence[str] = (),
        symmetries: Sequence[str] = (),
        vectors: Sequence[str] = (),
        pseudo: Sequence[str] = (),
        split: Shares = (0.8, 0.1, 0.1),
        n_val: PositiveInt = 512,
        seed: int = 0,
        _trained: Description | None = None,
    ) -> None:
        self.is_example, reader = path is None, Reader(_trained.lattice.rank if _trained else rank, ignore)
        is_other_data = bool(_trained) and (test_path is not None or isinstance(path, np.ndarray | Tensor))
        if is_other_data:
            self.splits = {"test": reader.tested(path if test_path is None else test_path, "task.test_path")}
        else:
            groups = (
                {"train": every_trajectory([example()])} if path is None else reader.groups(path, "task.path")
            )
            if test_path is not None:
                groups["test"] = reader.tested(test_path, "task.test_path")
            self.splits = split_groups(groups, split, seed)
        sources = sources_of([each for group in self.splits.values() for each in group])
        reader.narrow(sources, check=not _trained)

        if _trained:
            self.features = Features(**_trained.facts["features"])
            sources = sources_of(self.splits["test"])
            self.splits = {"test": self.splits["test"]}
        else:
            self.features = Features.fit(self.splits["train"], context)
        for source in sources:
            self.features.align(source, None if _trained else sources[0])
            _require_alike(source, sources[0], check_ends=periodic is None and not _trained)
        self.ahead = {"train": unroll, "val": 1, "test": 1}
        self.windows = {name: self._windows(name) for name in self.splits}
        self.start, self.rollout = _rollout_span(self.splits["test"], context, start, rollout)

        self.features.note_other_interval(self.splits["test"][0].source)
        tested = _digests(self.splits["test"])
        if _trained:
            self.description = replace(_trained, lattice=_lattice_for(_trained, sources[0]))
        else:
            kept = torch.randperm(len(self.windows["val"]), generator=generator("val", seed))[:n_val]
            self.windows["val"] = self.windows["val"][kept.sort().values.numpy()]
            lattice = _new_lattice(self.splits["train"][0], periodic)
            seen = remember(_digests(self.splits["train"] + self.splits["val"]), tested)
            self.description = replace(describe(self.features, self.splits["train"], lattice), arrays=seen)
            self.symmetries = Symmetries(symmetries, lattice, self.features, vectors, pseudo)
        check_unseen(
            self.description.arrays, tested, str(self.splits["test"][0].source), cut=not is_other_data
        )
        self.objective = NextFrames(self.description)
        self.block = len(self.windows["test"]) // len(self.splits["test"])

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        _require_same_model(trained, options)
        return cls(**options | {"context": trained.facts["features"]["context"]}, _trained=trained)

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        _rollout(trained, options, forward, source).write(target)

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """The frames that follow: an array for an array, and for a file its datasets by name."""
        arrays = _rollout(trained, options, forward, data).arrays()
        if isinstance(data, str | Path) and Path(data).suffix.lower() != ".npy":
            return arrays
        (frames,) = arrays.values()
        return torch.from_numpy(frames) if isinstance(data, Tensor) else frames

    @classmethod
    def data_files(cls, path: Path) -> list[Path]:
        return [file for file in Task.data_files(path) if is_readable(file)]

    def size(self, split: Split) -> int:
        return len(self.windows[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        pairs = [
            self.features.read(
                self.splits[split][trajectory], start, self.ahead[split], self.description.lattice
            )
            for trajectory, start in self.windows[split][samples.numpy()].tolist()
        ]
        xs, ys = zip(*pairs, strict=True)
        return Batch(torch.stack(xs), torch.stack(ys))

    def train_batch(self, draw: Draw) -> Batch:
        return self.symmetries.moved(super().train_batch(draw), draw)

    def baselines(self) -> dict[str, Predict]:
        return {"persistence": lambda batch: self.features.last_frame(batch.x)}

    def defaults(self) -> dict[str, Any]:
        steps = {"max_steps": EXAMPLE_STEPS, "val_check_interval": EXAMPLE_STEPS // 5}
        return {"trainer": steps} if self.is_example else {}

    def summary(self) -> dict[str, str]:
        features = self.features
        given = [*(name for name, *_ in features.constants), *features.parameters]
        return super().summary() | {
            "trajectories": ", ".join(f"{len(each):,} {split}" for split, each in self.splits.items()),
            "predicted": ", ".join(features.channel_names(self.description.lattice.names)),
            "from": ", ".join([f"{features.context} frame(s)", *given]),
        }

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        lattice, tested = self.description.lattice, self.splits["test"]
        return rollout_findings(predict, self.features, lattice, tested, self.start, self.rollout, batch_size)

    def _windows(self, split: str) -> np.ndarray:
        """A row for each sample: its trajectory, and the first frame that it predicts."""
        context, ahead, rows = self.features.context, self.ahead[split], []
        for index, each in enumerate(self.splits[split]):
            if each.source.length < context + ahead:
                raise UsageError(
                    f"{each.source} has {each.source.length} frame(s), too few to see {context} and predict "
                    f"{ahead}. Lower task.context or task.unroll."
                )
            starts = np.arange(context, each.source.length - ahead + 1)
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
    shortest = min(each.source.length for each in tested)
    if not context <= (start := start or context) < shortest:
        raise UsageError(
            f"task.start={start} must be from {context} to {shortest - 1}, for a test rollout to be scored."
        )
    if start + steps > shortest:
        note(
            f"The test trajectories allow a rollout of {shortest - start} step(s), not task.rollout={steps}."
        )
    return start, min(steps, shortest - start)


def _digests(trajectories: Sequence[Trajectory]) -> np.ndarray:
    """Of the last frames, since trajectories with different parameters often share their first."""
    ends = ((each, each.source.length) for each in trajectories)
    return array_digests(each.source.read(each.number, end - 1, end).frames for each, end in ends)


def _require_same_model(trained: Description, options: dict[str, Any]) -> None:
    lattice, context = trained.lattice, trained.facts["features"]["context"]
    in_order = {"periodic": sorted(options["periodic"])} if options.get("periodic") else {}
    fixed = {"context": context, "rank": lattice.rank, "periodic": sorted(lattice.periodic)}
    require_as_trained(options | in_order, fixed)


def _rollout(trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Rollout:
    _require_same_model(trained, options)
    features, reader = (
        Features(**trained.facts["features"]),
        Reader(trained.lattice.rank, options.get("ignore", ())),
    )
    source = reader.source(data)
    reader.narrow([source], check=False)
    features.align(source)
    features.note_other_interval(source)
    start = options.get("start") or source.length
    if not features.context <= start <= source.length:
        raise UsageError(
            f"The run needs {features.context} frame(s) before a rollout, which here starts at frame "
            f"{start}. {source} has {source.length}. See task.start."
        )
    return Rollout(
        source, features, _lattice_for(trained, source), forward, start, options.get("rollout", ROLLOUT)
    )
