"""The base of the tasks whose data is a set of samples."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from functools import partial, wraps
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from tdtrain.data import Description, Forward, Split, Task
from tdtrain.data.arguments import checked_keys
from tdtrain.data.draws import generator
from tdtrain.errors import UsageError, note

from ..arguments import checked, require_as_trained
from .catalog import Catalog
from .defaults import sample_pretraining_defaults
from .groups import with_groups
from .independence import (
    DIGESTS,
    OWN_TEST,
    Seen,
    copies_of,
    independent,
    is_own_test,
    joined,
    seen_in,
    unseen,
)
from .splitting import SPLITS, Cut, cut_in_order, cut_shuffled, some_of, split_sizes, traded

Pool = TypeVar("Pool")
"""Samples as they were found, from which one or more splits are cut."""
Item = TypeVar("Item")
SPLIT_KEYS = {"split", "seed", "shuffle", "groups"}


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
        missing: codes such as -9999 that stand for NaN. `[]` says that every value is real.
        not_missing: real values that look like such codes. `spikes` says so of all but the usual codes.
        mask_and_scale: obey a masked array's mask, and a file's tags for no data and for packed values.
    """

    cuts_samples = True
    keys_of_its_data = ("shuffle", "allow_copies")
    key_class: ClassVar[type]
    automatic: ClassVar[tuple[str, ...]]
    """Those of `fitted_keys` that the data decides, unless they are given."""
    for_training: ClassVar[tuple[str, ...]] = ()
    """Keys that cannot change a score."""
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
        self._fit(self._divide(found))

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
        keys = self.keys
        given: dict[Split, int] = {split: len(own) for split, own in catalogs.items() if split != "train"}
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

    def pretraining_defaults(self) -> dict[str, Any]:
        return sample_pretraining_defaults(self)

    def starting_from(self, source: Description) -> Self:
        task = self._testing(lambda catalog: ~copies_of(source.arrays, catalog), source.arrays)
        task._remember(joined(task.description.arrays, source.arrays))
        return task

    def unseen_by(self, sources: Sequence[Description]) -> Self:
        seen = [source.arrays for source in sources]
        return self._testing(lambda catalog: ~np.any([copies_of(own, catalog) for own in seen], 0), *seen)

    def as_trained(self, trained: Description) -> Self:
        return self._testing(partial(is_own_test, trained.arrays), trained.arrays)

    def resuming(self, stored: Description) -> Self:
        task = self.as_trained(stored)
        task.description = stored
        task.load()
        return task

    @classmethod
    def evaluation_keys(
        cls, stored: dict[str, Any], changes: dict[str, Any], origins: dict[str, str | None]
    ) -> dict[str, Any]:
        """The run's own data is cut as it was in training. Other data is all tested."""
        if origins.get("test_path") == "path" and not changes.get("allow_copies"):
            raise UsageError(
                f"task.test_path={changes['test_path']} is the data that the run was trained on. Leave it "
                "out to score the run's own test split, or set task.allow_copies=true to score all of it."
            )
        changed = {
            key
            for key in changes.keys() - origins.keys()
            if changes[key] != stored.get(key, getattr(cls.key_class, key, None))
        }
        if not origins and (idle := changed & {*cls.for_training}):
            raise UsageError(
                f"task.{min(idle)} acts only in training, so it cannot change a score. Leave it out."
            )
        if all(key == origin for key, origin in origins.items()):
            if recut := changed & SPLIT_KEYS:
                raise UsageError(
                    f"task.{min(recut)} would cut the samples anew, and so test on some that were trained "
                    "on. To score other data, give task.test_path."
                )
            return stored | changes
        own = {
            key: value
            for key, value in stored.items()
            if key not in (*SPLIT_KEYS, "allow_copies", "test_path")
        }
        is_new_path = origins.get("path", "path") != "path" and changes.get("test_path") is None
        return own | changes | ({"test_path": changes.get("path", own.get("path"))} if is_new_path else {})

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        task = cls._for_run(trained, options)
        found = task.read_to_evaluate()
        catalogs = task._divide({"test": found["test"]} if "test" in found else found)
        task._trade(catalogs, partial(is_own_test, trained.arrays))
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
                raise UsageError(f"task.{key}={given} has no effect, since {reason}. Give it its default.")

    def _catalogs(self, found: dict[Split, Pool]) -> dict[Split, Catalog]:
        return with_groups({split: self.catalog(pool) for split, pool in found.items()}, self.keys.groups)

    def _divide(self, found: dict[Split, Pool]) -> dict[Split, Catalog]:
        """Sets the pools and rows, and returns the catalog of each split's pool."""
        catalogs = self._catalogs(found)
        source, (self.rows, self._method) = self.cut(catalogs)
        self._homes = {split: split if split in found else source for split in self.rows}
        self.pools = {split: found[home] for split, home in self._homes.items()}
        return {split: catalogs[home] for split, home in self._homes.items()}

    def _fit(self, catalogs: dict[Split, Catalog]) -> None:
        """A test sample that is a copy goes. For other likenesses the training sample goes instead."""
        train, val, self._tested = (catalogs[split].take(self.rows[split]) for split in SPLITS)
        self._drop_seen({DIGESTS: np.append(train.digests, val.digests)})
        if not self.keys.allow_copies:
            held_out: dict[Split, Catalog] = {"val": val, "test": self._tested}
            if self.keys.shuffle:  # which says that the samples of one pool are independent
                held_out = {split: own for split, own in held_out.items() if self._homes[split] != "train"}
            kept = independent(train, held_out)
            self.rows, train = self.rows | {"train": self.rows["train"][kept]}, train.take(kept)
        self.description = self.fit()
        self._remember(seen_in(train, val))
        self.load()

    def _testing(self, is_fair: Callable[[Catalog], np.ndarray], *seen: Seen) -> Self:
        """A copy with only such test samples. Where the data has others, they take the place of the rest."""
        task = self._shallow_copy()
        if not is_fair(self._tested).all():
            found = self._catalogs({home: self.pools[split] for split, home in self._homes.items()})
            catalogs = {split: found[home] for split, home in self._homes.items()}
            task._trade(catalogs, is_fair)
            for by_one in seen:
                task._drop_seen(by_one)
            task._fit(catalogs)
        return task

    def _trade(self, catalogs: dict[Split, Catalog], is_fair: Callable[[Catalog], np.ndarray]) -> None:
        sharing = {
            split: rows for split, rows in self.rows.items() if self._homes[split] == self._homes["test"]
        }
        if len(sharing) > 1:
            self.rows = self.rows | traded(sharing, is_fair(catalogs["test"]))
        self._tested = catalogs["test"].take(self.rows["test"])

    def _drop_seen(self, seen: Seen) -> None:
        if not self.keys.allow_copies:
            kept = unseen(self._tested, seen)
            self.rows, self._tested = self.rows | {"test": self.rows["test"][kept]}, self._tested.take(kept)

    def _remember(self, seen: Seen) -> None:
        arrays = {**self.description.arrays, **seen, OWN_TEST: self._tested.digests}
        self.description = replace(self.description, arrays=arrays)


def all_to_test(found: Mapping[Split, Sequence[Item]]) -> dict[Split, Sequence[Item]]:
    """Of the data at `test_path`: that of its test folder, or else all."""
    return {"test": found.get("test") or [item for items in found.values() for item in items]}
