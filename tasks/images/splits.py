"""The labelled images of training, validation and test."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from tdtrain.data import Description, Split
from tdtrain.errors import UsageError, note

from ..arrays.labels import UNLABELLED
from ..samples.split_names import example_key
from ..samples.splitting import SPLITS
from .pictures import Pictures
from .sources import Found, ImageFinder

Splits = dict[Split, Pictures]
WHOLE_SPLITS = "splits_with_unlabelled"


def training_splits(
    source: ImageFinder, path: str | Path, test_path: str | Path | None, with_unlabelled: bool
) -> tuple[Splits, list[Any], dict[str, Any]]:
    """The splits that the data has, their classes, and the facts that a run keeps of how they were found.

    Images with no class are kept if none has one, and `with_unlabelled` in the training split.
    """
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
        splits["test"] = _tested(found[-1], test_path, needs_labels=bool(classes))
    source.require_keys_used(found, path)
    classes = _classes(splits.values())
    whole = [*SPLITS] if not classes else ["train"] if with_unlabelled else []
    facts |= {WHOLE_SPLITS: whole} if whole else {}
    return _with_training(_labelled_only(splits, classes, whole), main, path), classes, facts


def evaluation_splits(
    trained: Description, source: ImageFinder, path: str | Path, test_path: str | Path | None
) -> Splits:
    """The test split, or if the data has none, those that it is cut from."""
    classes, source = trained.classes or [], _for(test_path or path, source, trained.facts)
    whole = trained.facts.get(WHOLE_SPLITS, ())
    if test_path:
        tested = _tested(source.find(test_path, "task.test_path", classes), test_path, not whole)
        return _labelled_only({"test": tested}, classes, SPLITS if whole else ())
    main = source.find(path, "task.path", classes)
    splits = _labelled_only(main.splits, classes, whole)
    return {"test": splits["test"]} if "test" in splits else _with_training(splits, main, path)


def _for(path: str | Path, source: ImageFinder, facts: dict[str, Any]) -> ImageFinder:
    """Training's hub data set is read at the same commit again. Its keys do not apply to another."""
    kept: dict[str, Any] = {
        key: None for key, asked in facts.get("hub_keys", {}).items() if getattr(source, key) == asked
    }
    if str(path) != facts.get("hub_id"):
        return source._replace(**kept)
    return source._replace(revision=facts["revision"]) if "revision" in kept else source


def _with_training(splits: Splits, main: Found, path: object) -> Splits:
    if "train" not in splits:
        raise UsageError(
            f"task.path={path} has no labelled images to train on. Name the split that holds them, as in "
            f"{example_key(())}. It has: {', '.join(sorted(main.names) or splits) or 'none'}."
        )
    return splits


def _tested(found: Found, path: object, needs_labels: bool) -> Pictures:
    """Of a test set that has splits of its own, the labelled one that is furthest from training."""
    splits = found.splits
    usable = [name for name in reversed(SPLITS) if name in splits]
    usable = [name for name in usable if _classes([splits[name]]) or not needs_labels]
    if not usable:
        raise UsageError(
            f"task.test_path={path} has no labelled images to test. Put each class in a folder of its own, "
            f"or name the split that has them, as in {example_key(found.names)}."
        )
    if unused := sum(len(pictures) for name, pictures in splits.items() if name != usable[0]):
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


def _labelled_only(splits: Splits, classes: Collection[Any], whole: Collection[str]) -> Splits:
    """But for the splits that stay `whole`. One with no label, as a competition's test split, is dropped."""
    kept, known = {}, set(classes)
    for split, pictures in splits.items():
        others = [i for i, label in enumerate(pictures.labels) if label not in known and split not in whole]
        for place in others:
            if (label := pictures.labels[place]) not in (None, *UNLABELLED):
                where = pictures.at([place])[0].where
                raise UsageError(f"The run never saw the class {label!r} of {where}. Relabel or remove it.")
        if others:
            where = pictures.at(others[:1])[0].where
            use = " Only pretrain=masked learns from them." if split == "train" else ""
            note(f"{len(others):,} image(s) have no class and are left out, such as {where}.{use}")
        if len(others) < len(pictures):
            kept[split] = pictures.take(sorted({*range(len(pictures))} - {*others}))
    return kept
