"""Which folder, file or part of a hub data set is which split."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal

from tdtrain.data import Split
from tdtrain.errors import note

SplitNames = dict[str, Split] | Literal["none"] | None
"""The split that each further name stands for, or `none` if no name stands for one."""

OTHERS = "*"  # stands for every name that stands for no split
USUAL: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
SPLIT_OF = {word: split for split, words in USUAL.items() for word in words}
# These suggest a split, but too weakly to be acted on.
SUGGESTED = SPLIT_OF | {
    **dict.fromkeys(
        ["trn", "trainset", "trainval", "learn", "learning", "fit", "extra", "fold", "split"], "train"
    ),
    **dict.fromkeys(["validate", "valset", "validset", "tune", "tuning"], "val"),
    **dict.fromkeys(["tst", "testset", "eval", "evaluation", "holdout", "heldout", "held", "hold"], "test"),
    **dict.fromkeys(["unseen", "unlabeled", "unlabelled", "pred", "predict", "prediction"], "test"),
}


def split_named(name: str, given: SplitNames) -> Split | None:
    """By the whole name."""
    if given == "none":
        return "train"
    named = given or {}
    return named.get(name) or SPLIT_OF.get(name.lower()) or named.get(OTHERS)


def split_within(file: str, given: SplitNames) -> Split | None:
    """By a word of a file's path, as in `data/train-00001.parquet`."""
    if given == "none":
        return "train"
    for name in sorted(given or (), key=len, reverse=True):
        if has_word(file, name):
            return split_named(name, given)
    return next(filter(None, map(SPLIT_OF.get, re.split("[^a-z]+", file.lower()))), split_named("", given))


def has_word(file: str, name: str) -> bool:
    return bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", file))


def words(name: str) -> list[str]:
    """`TrainSet_2017` has train and set."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def suggested_split(name: str) -> str | None:
    return next(filter(None, map(SUGGESTED.get, words(name))), None)


def example_key(names: Iterable[str], given: SplitNames = None) -> str:
    """A `task.split_names` to type: what is `given`, and those of `names` that suggest a split."""
    kept = [f"{name}:{split}" for name, split in given.items()] if isinstance(given, dict) else []
    added = [f"{name}:{split}" for name in names if (split := suggested_split(name))]
    return f"'task.split_names={{{','.join(kept + (added[:4] or ['NAME:train']))}}}'"


def note_left_out(counts: Mapping[str, int], source: object, given: SplitNames) -> None:
    """`counts` are the numbers of images under names that stand for no split."""
    if counts:
        listed = ", ".join(f"{name} ({count:,})" for name, count in list(counts.items())[:5])
        note(
            f"{sum(counts.values()):,} images of {source} are left out, since their split is not known: "
            f"{listed}. To use them, name it as train, val or test, as in {example_key(counts, given)}. "
            "If the names are classes or mean nothing, set task.split_names=none."
        )
