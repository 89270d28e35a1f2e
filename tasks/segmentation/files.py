"""Finding images, and pairing them with their masks by name."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tdtrain.data import Split
from tdtrain.data.listing import visible
from tdtrain.errors import UsageError, note

from ..samples.split_names import split_named

NIFTI = (".nii.gz", ".nii")
SUFFIXES = (*NIFTI, ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm", ".pbm")
IMAGE_FOLDERS = ("images", "image", "imgs", "img")
MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "annotation", "segmentations", "gt")
LAYOUTS = (("images", "masks"), ("imagesTr", "labelsTr"), *product(IMAGE_FOLDERS, MASK_FOLDERS))
MASK_ENDING = re.compile(r"[_-](mask|seg|label|gt)$", re.IGNORECASE)
CHANNEL_ENDING = re.compile(r"_00\d\d$")  # nnU-Net keeps each channel in a file of its own
CLUTTER = ("thumbs.db", "desktop.ini")
NAMED = 3


class Case(NamedTuple):
    name: str
    images: tuple[Path, ...]
    """One file, or one for each channel."""
    mask: Path | None = None


def suffix_of(file: Path) -> str:
    """As it is written, or empty if it is not that of an image."""
    return next((file.name[-len(suffix) :] for suffix in SUFFIXES if file.name.lower().endswith(suffix)), "")


def stem_of(file: Path) -> str:
    return file.name.removesuffix(suffix_of(file))


def is_nifti(file: Path) -> bool:
    return suffix_of(file).lower() in NIFTI


def labelled_cases(root: Path, key: str) -> dict[Split, list[Case]]:
    """By the split whose folder they lie in. Without such folders, all are under `train`."""
    if not root.is_dir():
        raise UsageError(f"{key}={root}: there is no such folder.")
    if not (pairs := folder_pairs(root)):
        raise UsageError(f"{key}={root} needs the folders images/ and masks/, or imagesTr/ and labelsTr/.")
    used = {
        root / part
        for pair in pairs.values()
        for folder in pair
        for part in folder.relative_to(root).parts[:1]
    }
    if others := [
        child.name for child in _visible(root) if child not in used and child.name != "dataset.json"
    ]:
        note(f"Not read in {root}: {_some(others)}.")
    return {split: _paired(*pair) for split, pair in pairs.items()}


def folder_pairs(root: Path) -> dict[Split, tuple[Path, Path]]:
    """Each split's folders of images and of masks."""
    if pair := _pair_in(root, LAYOUTS):
        inner = {split: (folder, pair[1] / folder.name) for split, folder in _split_folders(pair[0]).items()}
        tested = _pair_in(root, [("imagesTs", "labelsTs")])
        return (inner or {"train": pair}) | ({"test": tested} if tested else {})
    return {
        split: pair for split, folder in _split_folders(root).items() if (pair := _pair_in(folder, LAYOUTS))
    }


def unlabelled_cases(source: Path) -> list[Case]:
    """One for each file: of a file, a folder of images, or a data set's folder."""
    if not source.exists():
        raise UsageError(f"input={source}: there is no such file or folder.")
    if source.is_file() and not suffix_of(source):
        raise UsageError(f"input={source} is not an image. It must end in one of {', '.join(SUFFIXES)}.")
    if source.is_dir() and not any(map(suffix_of, _visible(source))):
        folders = {child.name.lower(): child for child in _visible(source)}
        source = next(
            (folders[name] for name in (*IMAGE_FOLDERS, "imagests", "imagestr") if name in folders), source
        )
    files = [source] if source.is_file() else _images_in(source)
    return [Case(stem_of(file), (file,)) for file in files]


def joined_channels(cases: list[Case]) -> list[Case]:
    """Those whose names differ only in a channel's ending, as one."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    for case in cases:
        by_name[CHANNEL_ENDING.sub("", case.name)].extend(case.images)
    return [Case(name, tuple(files)) for name, files in by_name.items()]


def class_names(root: Path) -> dict[int, str]:
    """From the `dataset.json` of the Medical Segmentation Decathlon or of nnU-Net, if there is one."""
    if not (file := root / "dataset.json").is_file():
        return {}
    try:
        labels = json.loads(file.read_bytes()).get("labels", {}).items()
        pairs = [(key, value) if isinstance(value, str) else (value, key) for key, value in labels]
        return {int(label): name for label, name in pairs if not isinstance(label, list)}
    except (ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"Cannot read the labels in {file}: {error}. Mend or remove it.") from None


def _paired(images: Path, masks: Path) -> list[Case]:
    pictures, labels = (_by_stem(_images_in(folder)) for folder in (images, masks))
    labels = _by_stem(
        list(labels.values()), lambda stem: stem if stem in pictures else MASK_ENDING.sub("", stem)
    )
    channels = defaultdict(list)
    for stem, file in pictures.items():
        channels[stem if stem in labels else CHANNEL_ENDING.sub("", stem)].append(file)
    if lone := [files[0].name for name, files in channels.items() if name not in labels]:
        raise UsageError(f"{masks} has no mask for {_some(lone)}. Files are paired by name.")
    if lone := [file.name for name, file in labels.items() if name not in channels]:
        raise UsageError(f"{images} has no image for {_some(lone)}. Files are paired by name.")
    return with_every_channel([Case(name, tuple(channels[name]), labels[name]) for name in sorted(labels)])


def with_every_channel(cases: list[Case]) -> list[Case]:
    """A case that lacked a file would have its other channels in the wrong places."""
    endings = [{stem_of(file).removeprefix(case.name) for file in case.images} - {""} for case in cases]
    needed = set().union(*endings)
    for case, own in zip(cases, endings, strict=True):
        if own and (lacking := sorted(needed - own)):
            raise UsageError(
                f"{case.images[0].parent / case.name} lacks the channel {_some(lacking)}, which other cases "
                "have. Add its file, or remove the case."
            )
    return cases


def _by_stem(files: list[Path], rename: Callable[[str], str] = str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        if (other := found.setdefault(rename(stem_of(file)), file)) != file:
            raise UsageError(
                f"{other} and {file.name} have the same name, so they cannot be paired. Keep one."
            )
    return found


def _images_in(folder: Path) -> list[Path]:
    found = _visible(folder)
    if not (images := [child for child in found if suffix_of(child) and not child.is_dir()]):
        raise UsageError(f"{folder} holds no image. Names must end in one of {', '.join(SUFFIXES)}.")
    if others := sorted(child.name for child in set(found) - set(images)):
        note(f"{len(others):,} item(s) in {folder} are not images, and are not read: {_some(others)}.")
    return images


def _visible(folder: Path) -> list[Path]:
    return [child for child in visible(folder) if child.name.lower() not in CLUTTER]


def _split_folders(root: Path) -> dict[Split, Path]:
    folders = (child for child in _visible(root) if child.is_dir())
    return {split: folder for folder in folders if (split := split_named(folder.name, None))}


def _pair_in(root: Path, layouts: Sequence[tuple[str, str]]) -> tuple[Path, Path] | None:
    folders = {child.name.lower(): child for child in _visible(root) if child.is_dir()}
    pairs = ((folders.get(images.lower()), folders.get(masks.lower())) for images, masks in layouts)
    return next(((images, masks) for images, masks in pairs if images and masks), None)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return ", ".join(names[:NAMED]) + more
