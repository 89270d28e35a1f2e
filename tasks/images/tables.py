"""Images in Parquet files or on the hub, read through `datasets`."""

import glob
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import datasets
from datasets import ClassLabel, Dataset

from tdtrain.data import Split
from tdtrain.errors import UsageError, note

from ..hub import load_from_hub, without_progress_bars
from ..samples.split_names import (
    SplitNames,
    example_key,
    note_left_out,
    split_named,
    split_within,
    suggested_split,
)


def from_parquet(root: Path, files: list[Path], names: SplitNames) -> dict[Split, Dataset]:
    """By split. Files that name none are for training if no file names that."""
    splits = {file: split_within(file.relative_to(root).as_posix(), names) for file in files}
    others = {file: _set_name(file.relative_to(root)) for file, split in splits.items() if not split}
    unnamed = set(others.values())
    held_out = {name for name in unnamed if suggested_split(name) in ("val", "test")}
    joined = set() if "train" in splits.values() else unnamed - held_out or unnamed
    if len(joined) > 1:
        note(
            f"The Parquet files of {root} ({', '.join(sorted(joined)[:5])}) name no split, and are taken "
            f"as one set. If they are splits, name them, as in {example_key(sorted(joined), names)}."
        )
    by_split, left_out = defaultdict(list), Counter[str]()
    for file, split in splits.items():
        if split or others[file] in joined:
            by_split[split or "train"].append(file)
        else:
            left_out[others[file]] += len(_read_parquet([file], root))
    note_left_out(left_out, root, names)
    return {split: _read_parquet(own, root) for split, own in by_split.items()}


def from_hub(
    source: str, config: str | None, revision: str | None, names: SplitNames
) -> tuple[dict[Split, Dataset], set[str], str | None]:
    """By split, the hub's names of the splits, and the commit that was read."""
    tables, commit = load_from_hub(source, config, revision)
    by_split, left_out = defaultdict(list), {}
    for name, table in tables.items():
        if split := split_named(name, names) or ("train" if len(tables) == 1 else None):
            by_split[split].append(table)
        else:
            left_out[name] = len(table)
    note_left_out(left_out, source, names)
    joined = {split: datasets.concatenate_datasets(own) for split, own in by_split.items()}
    return joined, set(tables), commit


def images_of(table: Dataset, source: str, given: str | None, groups: str | None = None) -> Dataset:
    """The column `image`, and beside it `group`, if the table has the column `groups`."""
    name = _column(table, source, given, "image", datasets.Image)
    columns = {name: "image"} | ({groups: "group"} if groups in table.features else {})
    images = table.select_columns([*columns]).rename_columns(columns)
    try:
        return images.cast_column("image", datasets.Image(decode=False))
    except (TypeError, ValueError, NotImplementedError):
        raise UsageError(f"The column {name} of {source} holds no images. Set task.image.") from None


def labels_of(table: Dataset, source: str, given: str | None) -> list[Any]:
    """None where there is none."""
    if not (name := _column(table, source, given, "label", ClassLabel)):
        return [None] * len(table)
    labels = table.select_columns(name).to_dict()[name]
    if isinstance(feature := table.features[name], ClassLabel):
        return [None if index is None or index < 0 else feature.names[index] for index in labels]
    if not all(isinstance(label, str | int | float | None) for label in labels):
        raise UsageError(f"The column {name} of {source} does not hold one label a row. Set task.label.")
    return [label if label == label else None for label in labels]


def _column(table: Dataset, source: str, given: str | None, key: str, kind: type) -> str | None:
    found = [name for name in table.features if name.strip().lower() == (given or key).lower()]
    if not found and not given:
        found = [name for name, feature in table.features.items() if isinstance(feature, kind)]
    if len(found) != 1 and (given or found or kind is datasets.Image):
        raise UsageError(f"{source} has the columns {', '.join(table.features)}. Name one with task.{key}=.")
    return found[0] if found else None


def _set_name(file: Path) -> str:
    """`extra` for `data/extra-00001-of-00002.parquet`, and for `split=extra/part-0.parquet`."""
    stem = re.sub(r"[\W_]+\d.*|^\d.*", "", file.stem)
    return (file.parent.name.split("=")[-1] if stem in ("", "part", "data") else "") or stem


def _read_parquet(files: list[Path], root: Path) -> Dataset:
    """Unlike `load_dataset`, this sends no download count."""
    try:
        with without_progress_bars():
            return Dataset.from_parquet([glob.escape(str(file)) for file in files])
    except Exception as error:
        raise UsageError(f"Cannot read the Parquet files of {root}: {error.__cause__ or error}") from None
