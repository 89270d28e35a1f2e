"""The labelled images of training, validation and test."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from tdtrain.data import Description
from tdtrain.errors import UsageError, note

from ..arrays.labels import UNLABELLED
from ..samples.overlap import SEEN
from ..samples.split_names import example_key
from ..samples.splitting import Shares, shuffled_splits
from .pictures import Pictures
from .sources import Found, Source

Splits = dict[str, Pictures]


def training_splits(
    source: Source, path: str | Path, test_path: str | Path | None, shares: Shares, seed: int
) -> tuple[Splits, dict[str, Any]]:
    """All three splits, and the facts that a run keeps of them."""
    main = source.find(path, "task.path")
    found, splits, facts = [main], dict(main.splits), dict[str, Any]()
    if "revision" in main.keys:
        asked = {"config": source.config, "revision": source.revision}
        facts = {"hub_id": str(path), "hub_keys": asked, "revision": main.revision}
    if test_path:
        classes = _classes(splits.values())
        found.append(_for(test_path, source, facts).find(test_path, "task.test_path", classes))
        if "test" in splits:
            note(f"task.test_path takes the place of the {len(splits['test']):,} test images of {path}.")
        splits["test"] = _tested(found[-1], test_path)
    source.require_keys_used(found, path)
    classes = _classes(splits.values())
    if len(classes) < 2:
        raise UsageError(
            f"{path} has {len(classes)} class(es), and needs two or more. Give the folder that holds a "
            "folder for each class, or name the label column with task.label=."
        )
    return _cut(_labelled_only(splits, classes), main, path, shares, seed), facts | {"classes": classes}


def evaluation_split(
    trained: Description,
    source: Source,
    path: str | Path,
    test_path: str | Path | None,
    shares: Shares,
    seed: int,
) -> tuple[Pictures, bool]:
    """The images to test, and whether they were cut from the training images by a shuffle."""
    classes, source = trained.facts["classes"], _for(test_path or path, source, trained.facts)
    if test_path:
        tested = _tested(source.find(test_path, "task.test_path", classes), test_path)
        return _labelled_only({"test": tested}, classes)["test"], False
    # A run without digests was also trained on the Parquet files that name no split.
    main = source.find(path, "task.path", classes, join_others=SEEN not in trained.arrays)
    splits = _labelled_only(main.splits, classes)
    return _cut(splits, main, path, shares, seed)["test"], "test" not in splits


def _for(path: str | Path, source: Source, facts: dict[str, Any]) -> Source:
    """Training's hub data set is read at the same commit again. Its keys do not apply to another."""
    kept: dict[str, Any] = {
        key: None for key, asked in facts.get("hub_keys", {}).items() if getattr(source, key) == asked
    }
    if str(path) != facts.get("hub_id"):
        return source._replace(**kept)
    return source._replace(revision=facts["revision"]) if "revision" in kept else source


def _cut(splits: Splits, main: Found, path: object, shares: Shares, seed: int) -> Splits:
    """The splits that the data lacks come out of its training images."""
    if "train" not in splits:
        raise UsageError(
            f"task.path={path} has no labelled images to train on. Name the split that holds them, as in "
            f"{example_key(())}. It has: {', '.join(sorted(main.names) or splits) or 'none'}."
        )
    given = {name: len(each) for name, each in splits.items() if name != "train"}
    places = shuffled_splits(len(splits["train"]), shares, seed, given)
    return {name: splits.get(name, splits["train"]).take(each.tolist()) for name, each in places.items()}


def _tested(found: Found, path: object) -> Pictures:
    """Of a test set that has splits of its own, the labelled one that is furthest from training."""
    splits = found.splits
    usable = [name for name in ("test", "val", "train") if name in splits and _classes([splits[name]])]
    if not usable:
        raise UsageError(
            f"task.test_path={path} has no labelled images to test. Put each class in a folder of its own, "
            f"or name the split that has them, as in {example_key(found.names)}."
        )
    if unused := sum(len(each) for name, each in splits.items() if name != usable[0]):
        note(f"The {usable[0]} split of {path} is tested, and its {unused:,} other images are not.")
    return splits[usable[0]]


def _classes(splits: Collection[Pictures]) -> list[Any]:
    """-1 and empty text mean no label, unless they are needed as classes, as in -1 and 1."""
    found = {label for pictures in splits for label in pictures.labels} - {None}
    if len({isinstance(label, str) for label in found}) > 1:
        raise UsageError("Some labels are text and others numbers. Give all splits their labels in one form.")
    others = sorted(found - set(UNLABELLED))
    blanks = len(others) != 1 and (not others or isinstance(others[0], str) or others[0] >= 0)
    return others if blanks else sorted(found)


def _labelled_only(splits: Splits, classes: Collection[Any]) -> Splits:
    """A split with no label at all, as a competition's test images are, is dropped."""
    kept, known = {}, set(classes)
    for split, pictures in splits.items():
        others = [place for place, label in enumerate(pictures.labels) if label not in known]
        for place in others:
            if (label := pictures.labels[place]) not in (None, *UNLABELLED):
                where = pictures.at([place])[0].where
                raise UsageError(f"The run never saw the class {label!r} of {where}. Relabel or remove it.")
        if others:
            where = pictures.at(others[:1])[0].where
            note(f"{len(others):,} image(s) have no class and are left out, such as {where}.")
        if len(others) < len(pictures):
            kept[split] = pictures.take(
                [place for place, label in enumerate(pictures.labels) if label in known]
            )
    return kept
