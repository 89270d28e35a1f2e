"""Finding labelled images, and decoding them to one size and colour mode."""

import glob
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tdtrain.errors import UsageError

if TYPE_CHECKING:
    from datasets import Dataset

SPLIT_NAMES = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test|testing"}
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")


class Pictures(NamedTuple):
    source: str
    images: "Dataset"
    """One column, `image`, not yet decoded."""
    labels: list[Any] | None
    """As the user wrote them; None for an image that has none."""

    def open(self, rows: list[int]) -> list[Image.Image]:
        return [self._open(row, entry) for row, entry in zip(rows, self.images[rows]["image"], strict=True)]

    def pixels(self, rows: list[int], shape: tuple[int, ...], channels: int, resample: int) -> np.ndarray:
        """`(rows, height, width, channels)` bytes."""
        pixels = np.empty((len(rows), *shape, channels), np.uint8)
        for at, (row, image) in enumerate(zip(rows, self.open(rows), strict=True)):
            try:
                plain = _eight_bit(ImageOps.exif_transpose(image)).convert("L" if channels == 1 else "RGB")
            except OSError as error:
                raise self._unreadable(row, error) from None
            pixels[at] = np.asarray(plain.resize((shape[1], shape[0]), resample)).reshape(*shape, channels)
        return pixels

    def name(self, row: int) -> str:
        return self.images[row]["image"]["path"] or str(row)

    def _open(self, row: int, entry: dict[str, Any] | None) -> Image.Image:
        try:
            if entry is None:
                raise OSError("it is empty")
            return Image.open(io.BytesIO(entry["bytes"] or Path(entry["path"]).read_bytes()))
        except (OSError, Image.DecompressionBombError) as error:
            raise self._unreadable(row, error) from None

    def _unreadable(self, row: int, error: Exception) -> UsageError:
        entry = self.images[row]["image"] or {}
        reason = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error)
        return UsageError(
            f"Cannot read {entry.get('path') or f'row {row} of {self.source}'}: {reason}. Mend or remove it."
        )


def find_pictures(source: str, key: str, image: str | None, label: str | None) -> dict[str, Pictures]:
    """By split. What is not divided into splits is all `train`."""
    import datasets

    datasets.disable_progress_bars()
    path = Path(source).expanduser()
    if not path.exists():
        tables = _from_hub(source, key)
    elif parquet := [path] if path.suffix == ".parquet" and path.is_file() else _files(path, {".parquet"}):
        by_split: dict[str, list[str]] = {}
        for file in parquet:
            split = _split_in(file.relative_to(path).as_posix()) or "train"
            by_split.setdefault(split, []).append(glob.escape(str(file)))
        tables = {split: _from_parquet(files, source) for split, files in by_split.items()}
    else:
        return _from_folders(path)
    return {split: _from_table(table, source, image, label) for split, table in tables.items()}


def pictures_in_memory(data: Any) -> Pictures:
    """From a list of PIL images or paths, or an array of images."""
    from datasets import Dataset
    from datasets import Image as ImageFeature

    if hasattr(data, "shape"):
        pixels = np.asarray(data)
        pixels = (pixels * 255).round().astype(np.uint8) if pixels.dtype.kind == "f" else pixels
        data = [Image.fromarray(each[..., 0] if each.shape[2:] == (1,) else each) for each in pixels]
    entries = [ImageFeature().encode_example(str(each) if isinstance(each, Path) else each) for each in data]
    return Pictures("the given images", Dataset.from_dict({"image": entries}), None)


def _from_hub(source: str, key: str) -> dict[str, "Dataset"]:
    from datasets import load_dataset

    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or Path(source).parent.exists():
        raise UsageError(f"{key}={source}: there is no such file or folder. A hub id is written owner/name.")
    try:
        tables = load_dataset(source)
    except Exception as error:
        raise UsageError(f"{key}={source} is no folder, and the hub does not give it: {error}") from None
    return {split: tables[name] for name in tables if (split := _split_named(name))}


def _from_parquet(files: list[str], source: str) -> "Dataset":
    from datasets import Dataset

    try:
        return Dataset.from_parquet(files)
    except Exception as error:
        raise UsageError(f"Cannot read the Parquet files of {source}: {error.__cause__ or error}") from None


def _from_table(table: "Dataset", source: str, image: str | None, label: str | None) -> Pictures:
    from datasets import ClassLabel
    from datasets import Image as ImageFeature

    def column(given: str | None, usual: str, kind: type, key: str) -> str | None:
        found = [name for name in table.features if name.strip().lower() == (given or usual).lower()]
        if not found and not given:
            found = [name for name, feature in table.features.items() if isinstance(feature, kind)]
        if len(found) != 1 and (given or found or kind is ImageFeature):
            raise UsageError(f"{source} has the columns {', '.join(table.features)}. Name one with {key}=.")
        return found[0] if found else None

    image, label = (
        column(image, "image", ImageFeature, "task.image"),
        column(label, "label", ClassLabel, "task.label"),
    )
    labels = table.select_columns(label).to_dict()[label] if label else None
    if labels and isinstance(feature := table.features[label], ClassLabel):
        labels = [None if index is None or index < 0 else feature.names[index] for index in labels]
    images = table.select_columns(image)
    images = images if image == "image" else images.rename_column(image, "image")
    return Pictures(source, images.cast_column("image", ImageFeature(decode=False)), labels)


def _from_folders(root: Path) -> dict[str, Pictures]:
    """`root/class/image` or `root/split/class/image`. A folder is a split only if its whole name says so."""
    from datasets import Dataset

    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files = [root] if root.is_file() else _files(root, suffixes - {".h5", ".hdf"})
    if not files:
        raise UsageError(f"{root} holds no images and no Parquet files.")
    places = [file.relative_to(root).parts[:-1] for file in files]
    divided = any(len(place) > 1 and _split_named(place[0]) == "train" for place in places)
    by_split: dict[str, list[tuple[Path, str | None]]] = {}
    for file, place in zip(files, places, strict=True):
        if split := (place and _split_named(place[0])) if divided else "train":
            by_split.setdefault(split, []).append((file, place[divided] if len(place) > divided else None))
    return {
        split: Pictures(
            str(root),
            Dataset.from_dict({"image": [{"bytes": None, "path": str(file)} for file, _ in found]}),
            [label for _, label in found],
        )
        for split, found in by_split.items()
    }


def _files(root: Path, suffixes: set[str]) -> list[Path]:
    """Hidden files are skipped, and so are runs that were written beside the data."""
    found = []
    for child in sorted(root.iterdir()) if root.is_dir() and not (root / "run.json").exists() else ():
        if not child.name.startswith((".", "__MACOSX")):
            found += (
                _files(child, suffixes) if child.is_dir() else [child] * (child.suffix.lower() in suffixes)
            )
    return found


def _split_named(name: str) -> str | None:
    return next((split for split, names in SPLIT_NAMES.items() if re.fullmatch(names, name.lower())), None)


def _split_in(file: str) -> str | None:
    return next(filter(None, map(_split_named, re.split(r"[^A-Za-z]+", file))), None)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit values, and shows the colour under a transparent pixel."""
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.mode == "F":
        raise OSError("it holds floats, which have no fixed range; use task=arrays")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
