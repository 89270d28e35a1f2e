"""The base of the tasks whose data is a set of samples."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from functools import wraps
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from tdtrain.data import Description, Forward, Split, Task
from tdtrain.data.arguments import checked_keys
from tdtrain.data.draws import generator
from tdtrain.errors import UsageError, note

from ..arguments import checked, require_as_trained
from .catalog import Catalog
from .groups import with_groups
from .independence import DIGESTS, INHERITED, OWN_TEST, Seen, independent, joined, seen_in, unseen
from .splitting import SPLITS, Cut, cut_in_order, cut_shuffled, some_of, split_sizes

Pool = TypeVar("Pool")
"""Samples as they were found, from which one or more splits are cut."""
Item = TypeVar("Item")
SPLIT_KEYS = ("split", "seed", "shuffle", "groups")


class SampleTask(Task, Generic[Pool]):
    """A subclass says how to `read`, `catalog`, `fit`, `load` and `predict`. Its `keys` are a dataclass.

    Args:
        split: train, validation and test, as shares or counts, for the splits that the data lacks.
        seed: other values than 0 hold out other samples.
        shuffle: split at random. By default the last samples of each class are held out, and copies,
            overlapping windows and slices of one thing stay together.
        groups: samples that stay in one split: a value for each sample, the name of an array or a column
            that has them, or a regular expression for a part of the files' names.
        allow_copies: samples that look alike are independent, so none is kept together or left out.
    """

    key_class: ClassVar[type]
    automatic: ClassVar[tuple[str, ...]]
    """Those of `fitted_keys` that the data decides, unless they are given."""
    keys: Any
    pools: dict[Split, Pool]
    rows: dict[Split, np.ndarray]
    """Which samples of its pool each split has. A task that only evaluates has just the test split."""

    def __init_subclass__(cls, keys: type | None = None, **options: Any) -> None:
        """The constructor takes the arguments of `keys`."""
        super().__init_subclass__(**options)
        if keys:

            @wraps(keys.__init__)  # type: ignore[misc]
            def construct(self: Any, *args: Any, **given: Any) -> None:
                SampleTask.__init__(self, *args, **given)

            cls.key_class, cls.__init__ = keys, checked(construct)  # type: ignore[method-assign]

    def __init__(self, *args: Any, **given: Any) -> None:
        self.keys = self.key_class(*args, **given)
        found = self.read()
        if "train" not in found:
            raise UsageError(f"There are folders for {' and '.join(found)}, but no train folder.")
        catalogs = self._divide(found)
        if not self.keys.allow_copies:
            self._keep_apart(
                catalogs, [split for split in SPLITS[1:] if split in found or not self.keys.shuffle]
            )
        self.description, self._tested = self.fit(), catalogs["test"]
        self._remember(seen_in(catalogs["train"], catalogs["val"]))
        self.load()

    @abstractmethod
    def read(self) -> dict[Split, Pool]:
        """The samples of each split that the data has. What is not divided is all `train`."""

    @abstractmethod
    def catalog(self, pool: Pool) -> Catalog:
        """What splitting needs to know of the samples."""

    @abstractmethod
    def fit(self) -> Description:
        """Shapes, scaling and classes, from the training split."""

    @abstractmethod
    def load(self) -> None:
        """Get ready to give batches of the splits in `rows`, as `description` has them."""

    @abstractmethod
    def predict(self, forward: Forward, data: Any) -> Any:
        """For `predict_data`. The task has a finished run's keys and description, and no samples."""

    @abstractmethod
    def read_to_evaluate(self) -> dict[Split, Pool]:
        """As `read`, for a finished run. Other data than the run's own is all `test`."""

    @classmethod
    @abstractmethod
    def fitted_keys(cls, trained: Description) -> dict[str, Any]:
        """The keys that `fit` has settled, and that the weights depend on."""

    def describe_test(self) -> Description:
        """A finished run's description, on the lattice of the test split."""
        return self.description

    def cut(self, catalogs: dict[Split, Catalog]) -> tuple[Split, Cut]:
        """The pool from which the splits that the data lacks are cut, and the rows of all splits."""
        keys, given = self.keys, {split: len(own) for split, own in catalogs.items() if split != "train"}
        sizes = split_sizes(keys.split, len(catalogs.get("train", ())), given)
        rows = {split: some_of(n, sizes.pop(split), split, keys.seed) for split, n in given.items()}
        if "train" not in catalogs:
            return "train", Cut(rows, "as given")
        if keys.shuffle:
            cut = cut_shuffled(catalogs["train"], sizes, generator("split", keys.seed))
        else:
            cut = cut_in_order(catalogs["train"], sizes, keys.seed, with_copies=not keys.allow_copies)
        if unused := sum(map(len, catalogs.values())) - sum(map(len, (cut.rows | rows).values())):
            note(f"task.split={[int(share) for share in keys.split]} leaves {unused:,} samples unused.")
        elif len(sizes) == 1 and not keys.allow_copies:
            self._require_defaults(("split", "seed", "shuffle"), "the data has all three splits")
        return "train", Cut(cut.rows | rows, cut.method if len(sizes) > 1 else "as given")

    def size(self, split: Split) -> int:
        return len(self.rows[split])

    def summary(self) -> dict[str, str]:
        return super().summary() | {"split": self._method}

    def choices(self) -> dict[str, Any]:
        fitted = self.fitted_keys(self.description)
        left = (key for key in self.automatic if key in fitted and getattr(self.keys, key) in (None, "auto"))
        return {key: fitted[key] for key in left}

    def starting_from(self, source: Description) -> Self:
        own, theirs = self.description.arrays, joined(source.arrays)
        inherited = {INHERITED: np.setdiff1d(theirs[DIGESTS], own[DIGESTS])}
        task = self._testing_unseen({**source.arrays, **inherited})
        task._remember({**joined(own, theirs), **inherited})
        return task

    def as_trained(self, trained: Description) -> Self:
        return self._testing_unseen(trained.arrays)

    @classmethod
    def evaluation_keys(
        cls, stored: dict[str, Any], changes: dict[str, Any], new_data: Collection[str]
    ) -> dict[str, Any]:
        """All of new data is tested. The run's own data is cut as it was in training."""
        if not new_data:
            for key in SPLIT_KEYS:
                if key in changes and key in stored and np.any(changes[key] != stored[key]):
                    raise UsageError(
                        f"task.{key} would cut the samples anew, and so test on some that were trained on. "
                        "To score other data, give task.test_path."
                    )
            return stored | changes
        kept = {
            key: value
            for key, value in stored.items()
            if key not in (*SPLIT_KEYS, "allow_copies", "test_path")
        }
        moved = {"test_path": changes["path"]} if "path" in new_data else {}
        return kept | moved | {key: value for key, value in changes.items() if value is not None}

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        task = cls._for_run(trained, options)
        found = task.read_to_evaluate()
        task._tested = task._divide({"test": found["test"]} if "test" in found else found)["test"]
        task.pools, task.rows = {"test": task.pools["test"]}, {"test": task.rows["test"]}
        task._drop_seen(trained.arrays)
        task.description = task.describe_test()
        task.load()
        return task

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        return cls._for_run(trained, options).predict(forward, data)

    @classmethod
    def _for_run(cls, trained: Description, options: dict[str, Any]) -> Self:
        required = {key.name: None for key in fields(cls.key_class) if key.default is MISSING}
        options, fitted = checked_keys(cls, options), cls.fitted_keys(trained)
        require_as_trained(options, fitted)
        task = cls.__new__(cls, **options)
        task.keys, task.description = cls.key_class(**required | options | fitted), trained
        return task

    def _require_defaults(self, keys: Collection[str], reason: str) -> None:
        for key in keys:
            if not np.array_equal(given := getattr(self.keys, key), getattr(self.key_class, key)):
                raise UsageError(f"task.{key}={given} has no effect, since {reason}. Leave it out.")

    def _divide(self, found: dict[Split, Pool]) -> dict[Split, Catalog]:
        """Sets the pools and rows, and returns the catalog of each split."""
        catalogs = with_groups({split: self.catalog(pool) for split, pool in found.items()}, self.keys.groups)
        source, (self.rows, self._method) = self.cut(catalogs)
        homes = {split: split if split in found else source for split in self.rows}
        self.pools = {split: found[home] for split, home in homes.items()}
        return {split: catalogs[home].take(self.rows[split]) for split, home in homes.items()}

    def _keep_apart(self, catalogs: dict[Split, Catalog], held_out: list[Split]) -> None:
        """A test sample that is a copy goes. For other likenesses the training sample goes instead."""

        def keep(split: Split, kept: np.ndarray) -> None:
            self.rows[split], catalogs[split] = self.rows[split][kept], catalogs[split].take(kept)

        keep(
            "test",
            unseen(
                catalogs["test"], {DIGESTS: np.append(catalogs["train"].digests, catalogs["val"].digests)}
            ),
        )
        keep("train", independent(catalogs["train"], {split: catalogs[split] for split in held_out}))

    def _remember(self, seen: Seen) -> None:
        arrays = {**self.description.arrays, **seen, OWN_TEST: self._tested.digests}
        self.description = replace(self.description, arrays=arrays)

    def _drop_seen(self, seen: Seen) -> None:
        kept = unseen(self._tested, {DIGESTS: seen.get(INHERITED, ())} if self.keys.allow_copies else seen)
        self.rows, self._tested = self.rows | {"test": self.rows["test"][kept]}, self._tested.take(kept)

    def _testing_unseen(self, seen: Seen) -> Self:
        task = object.__new__(type(self))  # `copy` would go through a subclass's form for pickling
        vars(task).update(vars(self))
        task._drop_seen(seen)
        if len(task._tested) < len(self._tested):
            task.load()
        return task


def all_to_test(found: Mapping[Split, Sequence[Item]]) -> dict[Split, Sequence[Item]]:
    """Of the data at `test_path`: that of its test folder, or else all."""
    return {"test": found.get("test") or [item for items in found.values() for item in items]}
