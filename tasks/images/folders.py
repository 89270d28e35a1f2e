"""Images as `class/image` or `split/class/image`, and telling which."""

from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tdtrain.data import Split
from tdtrain.errors import UsageError, note

from ..samples.split_names import (
    SUGGESTED,
    SplitNames,
    example_key,
    note_left_out,
    split_named,
    suggested_split,
    words,
)
from .pictures import Pictures

Tree = dict[str, set[str]]
"""Each top folder that holds images, with its folders that do."""


def from_folders(
    root: Path, files: list[Path], names: SplitNames, classes: Collection[Any]
) -> tuple[dict[Split, Pictures], set[str]]:
    """By split, and the top folders' names. `classes` are those that training has, if they are known."""
    places = [file.parts[len(root.parts) : -1] for file in files]
    tree: Tree = defaultdict(set)
    for place in filter(None, places):
        tree[place[0]].update(place[1:2])
    divided = _is_divided(root, tree, names, set(map(str, classes)))
    splits = {top: split_named(top, names) if divided else "train" for top in tree}
    if divided and classes and not any(splits.values()):  # a test set needs no names
        splits = dict.fromkeys(tree, "test")
    by_split: dict[Split, Any] = defaultdict(lambda: Pictures(str(root), [], []))
    for file, place in zip(files, places, strict=True):
        if split := splits[place[0]] if place else "train":
            by_split[split].images.append(file)
            by_split[split].labels.append(place[divided] if len(place) > divided else None)
    note_left_out(Counter(place[0] for place in places if place and not splits[place[0]]), root, names)
    return dict(by_split), set(tree) if divided else set()


def _is_divided(root: Path, tree: Tree, names: SplitNames, classes: set[str]) -> bool:
    """Whether the top folders are splits."""
    inner = set().union(*tree.values())
    holds_classes = bool(inner & classes)
    usual = {top: split_named(top, None) for top in tree}
    one_split = len(tree) == 1 and holds_classes and all(usual.values())  # train/bus and train/train
    if tree.keys() <= classes and not one_split:
        return False
    if holds_classes or names:
        return holds_classes or (isinstance(names, dict) and bool(inner))
    suggestive = [top for top in tree if suggested_split(top)]
    if any(usual[top] == "train" and folders for top, folders in tree.items()):
        others = [top for top in tree if top not in suggestive]
        if len(suggestive) == 1 and (len(others) > 1 or any(tree[top] for top in others)):
            raise _ambiguous(root, tree)  # bus, train and tram
        return True
    if inner and all(usual.values()):
        return True
    alike = [top for top in tree if len(tree[top]) > 1 and sum(map(tree[top].__le__, tree.values())) > 1]
    beside_the_split_word = {tuple(word for word in words(top) if word not in SUGGESTED) for top in tree}
    if len(tree) > 1 and len(suggestive) == len(tree) and (inner or len(beside_the_split_word) == 1):
        raise _ambiguous(root, tree)  # seg_train and seg_test
    if alike and (len(suggestive) > 1 or any(top.lower() in SUGGESTED for top in tree)):
        raise _ambiguous(root, tree)
    if alike:
        note(
            f"The top folders of {root} are taken for classes, though the folders "
            f"{', '.join(sorted(tree[alike[0]])[:3])} recur inside them. If they are splits, name them, as "
            f"in {example_key(tree)}. task.split_names=none says that they are classes."
        )
    return False


def _ambiguous(root: Path, tree: Tree) -> UsageError:
    return UsageError(
        f"The folders {', '.join(list(tree)[:6])} of {root} may be classes or splits. If they are classes, "
        "set task.split_names=none. If they are splits, each needs a folder for each class; name them as in "
        f"{example_key(tree)}."
    )
