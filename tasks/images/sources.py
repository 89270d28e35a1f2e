"""From a path or a hub id to images, by split."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tdtrain.data import Split
from tdtrain.errors import UsageError

from ..samples.split_names import OTHERS, SplitNames, has_word
from .folders import from_folders
from .listing import is_parquet, readable_files
from .pictures import Pictures

TABLE_KEYS, HUB_KEYS = ("image", "label"), ("config", "revision")


class Found(NamedTuple):
    splits: dict[Split, Pictures]
    """What is not divided into splits is all `train`."""
    names: set[str]
    """Those that `split_names` can map."""
    keys: tuple[str, ...] = ()
    """The keys that only this kind of source uses."""
    revision: str | None = None


class ImageFinder(NamedTuple):
    """The keys that say how images are found."""

    image: str | None
    label: str | None
    config: str | None
    revision: str | None
    split_names: SplitNames
    groups: str | None

    def find(self, path: str | Path, key: str, classes: Collection[Any] = ()) -> Found:
        """`classes` are those of training, if known."""
        root, source = Path(path).expanduser(), str(path)
        if not root.exists() and (not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or root.parent.exists()):
            raise UsageError(
                f"{key}={path}: there is no such file or folder. A hub id is written owner/name."
            )
        files = readable_files(root) if root.exists() else []
        if files and not is_parquet(files[0]):
            return Found(*from_folders(root, files, self.split_names, classes))
        from .tables import from_hub, from_parquet, images_of, labels_of  # a slow import

        if files:
            tables, revision = from_parquet(root, files, self.split_names), None
            paths = "/".join(file.relative_to(root).as_posix() for file in files)
            names = {name for name in self._given_names() if has_word(paths, name)}
        else:
            tables, names, revision = from_hub(source, self.config, self.revision, self.split_names)
        splits = {
            split: Pictures(
                source,
                images_of(table, source, self.image, self.groups),
                labels_of(table, source, self.label),
            )
            for split, table in tables.items()
        }
        return Found(splits, names, TABLE_KEYS + (() if files else HUB_KEYS), revision)

    def require_keys_used(self, found: list[Found], path: object) -> None:
        if lacking := sorted(self._given_names().difference(*(own.names for own in found))):
            raise UsageError(f"task.split_names has {', '.join(lacking)}, which {path} does not have.")
        for key in TABLE_KEYS + HUB_KEYS:
            if getattr(self, key) and not any(key in own.keys for own in found):
                kinds = "Parquet files and hub data sets" if key in TABLE_KEYS else "hub data sets"
                raise UsageError(f"task.{key} is only for {kinds}, and has no meaning for {path}.")

    def _given_names(self) -> set[str]:
        return set(self.split_names if isinstance(self.split_names, dict) else ()) - {OTHERS}


def files_of(pictures: Pictures) -> list[Any]:
    """Their paths below the data's folder. The rows of a table have none."""
    listed = pictures.at(range(len(pictures))) if isinstance(pictures.images, list) else []
    root = Path(pictures.source)
    return [Path(picture.name).relative_to(root).as_posix() for picture in listed]


def groups_of(pictures: Pictures) -> Any:
    """The column that `task.groups` names, if their table has it."""
    if isinstance(table := pictures.images, list) or "group" not in table.features:
        return None
    groups = table.select_columns("group").to_dict()["group"]
    return [groups[row] for row in pictures.rows or range(len(groups))]


def every_image(root: Path, column: str | None) -> list[Pictures]:
    """Without labels, whatever folder or split each lies in."""
    files = readable_files(root)
    if not is_parquet(files[0]):
        return [Pictures(str(root), [*files], [None] * len(files))]
    from .tables import from_parquet, images_of

    tables = from_parquet(root, files, {OTHERS: "train"}).values()
    return [Pictures(str(root), images_of(table, str(root), column), [None] * len(table)) for table in tables]
